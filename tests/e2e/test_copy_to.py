"""`checkpoints.copy_to` under systemd, on lab nodes."""

import pytest

from tests.e2e.jobs import wait_for_phase, write_job

pytestmark = [pytest.mark.lab, pytest.mark.full]

SAVES = "echo weights > $HOSTPREP_OUTPUT_DIR/model-$HOSTPREP_NODE_RANK.pt"


def test_folders_that_are_no_backup_are_refused(lab, operator):
    nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    operator.run("apply --only training")

    write_job(operator, "sft", "nodes: 2\ncheckpoints: {copy_to: /mnt/backup}", SAVES)
    assert "are on the same file system" in operator.run("job start sft/job.yaml", status=1).stdout

    for node in nodes:
        node.run("mkdir -p /mnt/backup && mount -t tmpfs -o mode=777 own /mnt/backup")
    operator.run("job start sft/job.yaml", status=None)
    for node in nodes:
        assert (
            "does not see what node1 writes to /mnt/backup" in wait_for_phase(node, "sft", "failed")["reason"]
        )
        assert not node.host.file("/data/runs/sft/starts").exists


def test_a_job_waits_for_its_copy_and_a_new_supervisor_makes_it(node, operator):
    node.run("mkdir /mnt/backup && mount -t tmpfs -o mode=777 own /mnt/backup")
    blocks = "mkdir -p /mnt/backup/solo; touch /mnt/backup/solo/_outputs"
    write_job(operator, "solo", "checkpoints: {copy_to: /mnt/backup}", f"{SAVES}; {blocks}")
    operator.run("job start solo/job.yaml")
    assert wait_for_phase(node, "solo", "waiting")["cause"] == "copy-unreachable"
    node.run("systemctl kill --signal=KILL hostprep-job@solo; rm /mnt/backup/solo/_outputs")
    wait_for_phase(node, "solo", "finished")
    assert (
        node.run("cat /mnt/backup/solo/_outputs/model-0.pt /data/runs/solo/starts").stdout == "weights\n0\n"
    )
    (job,) = operator.hosts("job status solo")["node1"]["jobs"]
    assert (job["results_copied"], job["copy_problem"], "in memory" in job["copy_warning"]) == (
        True,
        None,
        True,
    )
    assert "the results, but it may be no backup" in operator.run("job status solo").stdout
