"""A job under the real systemd, whose volume is missing, comes back empty, or is slow to mount."""

import pytest

from tests.e2e.jobs import state_of, wait_for_starts, write_job
from tests.lab import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.full]

OUTPUT = "/data/runs/demo"
JOB = "retries: 0\nrepairs: 0\nignore_checks: [all]\nsetup: [touch downloaded]\n"
ONESHOT = "[Service]\nType=oneshot\nRemainAfterExit=yes\n"
SLOW = ONESHOT + "ExecStart=sh -c 'until test -e /run/up; do sleep 0.2; done'\n"
FLAKY = ONESHOT + "ExecStart=test -L /srv/late\n"


def declare(node, line):
    node.run(f"sed -i '/ \\/data /d' /etc/fstab && echo '{line}' >> /etc/fstab && systemctl daemon-reload")


def wait_for_reason(node, reason):
    wait_until(lambda: reason in state_of(node, "demo")["reason"], 120, reason)
    assert state_of(node, "demo")["phase"] == "waiting"


def start_on_a_volume(operator, node):
    operator.run("apply --only training")
    # The same folders lie on the root disk below it, so only the wait keeps the job from writing there.
    node.run("install -d -o trainer /data/jobs/demo && cp -a /data /srv/disk")
    declare(node, "/srv/disk /data none bind,nofail")
    node.run("mount /data")
    write_job(operator, "demo", JOB)
    operator.run("job start demo/job.yaml")
    wait_for_starts(node, OUTPUT, 1)


def test_it_waits_for_a_missing_disk_and_goes_on_with_a_new_volume(operator, node):
    start_on_a_volume(operator, node)
    declare(node, "UUID=0b5e-55ed /data xfs nofail")
    node.reboot()
    reason = "/data is not mounted, since its disk UUID=0b5e-55ed is missing"
    wait_for_reason(node, reason)
    (job,) = operator.hosts("job status demo")["node1"]["jobs"]
    assert (job["state"], job["cause"], job["reason"]) == ("waiting", "volume", reason)
    assert "hostprep apply --format" in job["remedy"]
    assert "where nothing is mounted" in operator.run("job start demo/job.yaml --force", status=1).said
    assert "/data is not mounted" in operator.run("job checkpoints demo", status=1).said
    assert node.run(f"find /data -type f -o -path {OUTPUT}").stdout == ""

    declare(node, "tmpfs /data tmpfs nofail,mode=755")
    node.run("mount /data")
    wait_for_reason(node, "its folder /data/jobs/demo is gone")
    operator.run("job start demo/job.yaml")
    wait_for_starts(node, OUTPUT, 1)
    assert node.run("ls /data/jobs/demo").stdout.split() == ["downloaded", "job.yaml"]
    assert state_of(node, "demo")["failures_in_a_row"] == 0


def test_a_mount_that_stays_pending_does_not_keep_the_supervisor_from_saying_so(operator, node):
    start_on_a_volume(operator, node)
    operator.run("job stop demo")
    node.run("cat > /etc/systemd/system/slow.service && umount /data", input=SLOW)
    declare(node, "/srv/disk /data none bind,nofail,x-systemd.requires=slow.service")
    node.run("systemctl start --no-block data.mount && systemctl start hostprep-job@demo")
    wait_for_reason(node, "/data is not mounted")
    assert "data.mount" in node.run("systemctl list-jobs").stdout
    node.run("touch /run/up")
    wait_for_starts(node, OUTPUT, 2)

    # What is unmounted on purpose stays so, and the ranks are ended.
    node.run("umount --lazy /data")
    wait_for_reason(node, "/data is not mounted")
    wait_until(lambda: node.run("pgrep -u trainer sleep", check=False).returncode, 60, "the ranks to end")
    node.run("mount /data")
    wait_for_starts(node, OUTPUT, 3)

    # A mount that fails at first is tried again.
    node.run("systemctl stop hostprep-job@demo && umount /data")
    declare(node, "/srv/late /data none bind,nofail,x-systemd.requires=flaky.service")
    node.run("cat > /etc/systemd/system/flaky.service && systemctl daemon-reload", input=FLAKY)
    node.run("systemctl start hostprep-job@demo")
    wait_until(lambda: node.run("systemctl is-failed flaky", check=False).returncode == 0, 60, "a first try")
    node.run("ln -s disk /srv/late")
    wait_for_starts(node, OUTPUT, 4)

    operator.run("job remove demo")
    assert node.run("systemctl is-active hostprep-volumes@demo", check=False).stdout.strip() == "inactive"
    assert node.run("find /etc/systemd/system -name '*demo*'").stdout == ""
