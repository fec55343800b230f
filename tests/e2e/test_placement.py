"""Where a job lives and runs, through changes of configuration, inventory and size. All share two nodes."""

import json
import re
from pathlib import Path

import pytest

from hostprep.bundle import node_program
from tests.e2e.jobs import (
    has_unit,
    open_to_others,
    peer_key,
    supervisor_of,
    wait_for_phase,
    wait_for_starts,
    write_job,
)
from tests.e2e.operator import Operator, findings
from tests.lab import Lab

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def nodes():
    with Lab() as lab:
        yield [lab.container(name, preinstalled=True) for name in ("node1", "node2")]


@pytest.fixture
def operator(nodes, tmp_path):
    operator = Operator(nodes[0].lab, tmp_path)
    operator.manage(*nodes)
    yield operator
    for node in nodes:
        node.run("systemctl stop 'hostprep-job@*'")


def silence(operator, node):
    """Its job goes on, and the controller's connections are refused."""
    inventory = operator.folder / "hosts.ini"
    inventory.write_text(re.sub(rf"(?m)^({node.name} .*ansible_port=)22", r"\g<1>1", inventory.read_text()))


def words(done):
    return " ".join(done.said.split())


def test_a_job_keeps_its_place_under_another_configuration_and_on_a_node_that_joins(operator, nodes):
    operator.write("prod.yaml", "training: {root: /srv/ml, user: ml}\n")
    write_job(operator, "kept")
    operator.run("job start kept/job.yaml --config prod.yaml")
    wait_for_starts(nodes[0], "/srv/ml/runs/kept", 1)

    write_job(operator, "kept", "nodes: 2")
    said = words(operator.run("job restart kept/job.yaml"))

    assert "output folder /srv/ml/runs/kept (not /data/runs/kept), user ml (not trainer)" in said
    for node, starts in zip(nodes, (2, 1), strict=True):
        wait_for_starts(node, "/srv/ml/runs/kept", starts)
        assert node.host.file("/srv/ml/runs/kept/starts").user == "ml"
        assert not node.host.file("/data/jobs/kept").exists

    write_job(operator, "kept", "nodes: 2\noutput_dir: /srv/moved")
    operator.run("job restart kept/job.yaml")
    wait_for_starts(nodes[1], "/srv/moved", 1)


def test_a_job_is_not_started_again_while_its_host_is_silent(operator, nodes):
    first, second = nodes
    write_job(operator, "once")
    operator.run("job start once/job.yaml")
    operator.manage(second, first)
    silence(operator, first)
    operator.configure("jobs: [once/job.yaml]\nnetwork: {cluster: false}")

    for more, command in (
        ("", "apply --only job --limit node2"),
        ("hosts: node2", "job start once/job.yaml"),
    ):
        write_job(operator, "once", more)
        said = words(operator.run(command, status=1))
        assert "node1 did not answer, and may be running it" in said
        assert "take it out of the inventory" in said
        assert not has_unit(second, "once")

    operator.manage(second)
    operator.run("job start once/job.yaml")
    operator.manage(first, second)
    assert "still runs on node1" in words(operator.run("job status once"))


@pytest.mark.full
def test_a_job_shrinks_and_grows_with_one_key_for_each_start(operator, nodes):
    first, second = nodes
    write_job(operator, "pair", "nodes: 2")
    said = operator.run("job start pair/job.yaml --json").said
    wait_for_starts(second, "/data/runs/pair", 1)
    key, supervisor = peer_key(first, "pair"), supervisor_of(first, "pair")
    assert len(key) == 64
    assert peer_key(second, "pair") == key
    controller = "".join(path.read_text() for path in operator.folder.glob(".state/**/*") if path.is_file())
    assert key not in said + controller + first.run("journalctl --all").stdout
    (holder,) = first.run("grep -rlf - /etc /var/lib/hostprep /home /root /tmp", input=key).stdout.split()
    assert (first.host.file(holder).user, first.host.file(holder).mode) == ("trainer", 0o400)

    write_job(operator, "pair")
    silence(operator, second)
    assert "node2 did not answer" in words(operator.run("job restart pair/job.yaml", status=1))
    assert supervisor_of(first, "pair") == supervisor

    operator.manage(first, second)
    assert "it has left node2" in words(operator.run("job restart pair/job.yaml"))
    assert list(operator.hosts("job status pair")) == ["node1"]
    assert not has_unit(second, "pair")
    wait_for_starts(second, "/data/runs/pair", 1)

    write_job(operator, "pair", "nodes: 2")
    operator.configure("jobs: [pair/job.yaml]")
    assert "apply never restarts a job" in words(operator.run("apply --only job"))
    assert not has_unit(second, "pair")
    operator.run("job start pair/job.yaml")
    wait_for_starts(second, "/data/runs/pair", 2)
    assert peer_key(first, "pair") == peer_key(second, "pair") != key


def test_a_saved_plan_gives_one_key_to_all_and_a_node_that_comes_back_gets_it(operator, nodes):
    first, second = nodes
    write_job(operator, "late", "nodes: 2")
    operator.configure("jobs: [late/job.yaml]")
    operator.run("plan --only job --out saved")
    playbook = [Path(operator.program).with_name("ansible-playbook"), "-i", "hosts.ini", "saved/apply.yml"]
    operator.lab.run(playbook, cwd=operator.folder, env=operator.env, check=True)
    wait_for_starts(second, "/data/runs/late", 1)
    key, supervisor = peer_key(first, "late"), supervisor_of(first, "late")
    assert peer_key(second, "late") == key
    assert not any(
        key.encode() in path.read_bytes() for path in operator.folder.glob("saved/**/*") if path.is_file()
    )

    second.run("systemctl kill --signal=KILL hostprep-job@late; systemctl disable --now hostprep-job@late")
    second.run("rm -r /var/lib/hostprep/jobs/late")
    said = operator.run("apply --only job --json").said

    assert (peer_key(second, "late"), supervisor_of(first, "late")) == (key, supervisor)
    assert key not in said + "".join(log.read_text() for log in operator.folder.rglob("ansible.log"))


def test_a_finished_job_that_was_removed_does_not_run_again_unasked(operator, nodes):
    first, second = nodes
    write_job(operator, "done", script="true")
    operator.configure("jobs: [done/job.yaml]")
    operator.run("apply --only job")
    wait_for_phase(first, "done", "finished")
    first.run("mv /data/runs/done/starts /data/runs/starts")
    operator.run("job fetch done results", status=1)

    operator.run("job remove done")
    kept = first.run("cd /var/lib/hostprep/jobs/done && find . -type f | sort").stdout.split()
    assert kept == ["./removed.json", "./state/state.json"]
    operator.manage(second, first)
    for command in ("apply --only job", "job start done/job.yaml"):
        assert "hostprep job restart JOBFILE --from-step 0" in words(operator.run(command))
        assert not any(has_unit(node, "done") for node in nodes)

    first.run("chown -R admin: /data/jobs/done /data/runs/done")
    write_job(operator, "done", "user: admin", script="true")
    operator.run("job restart done/job.yaml --from-step 0")
    wait_for_starts(first, "/data/runs/done", 1)
    assert first.host.file("/data/runs/done/starts").user == "admin"


def test_other_users_see_nothing_of_a_job_but_that_it_runs(operator, nodes):
    node = nodes[0]
    write_job(operator, "shy", "env: {HUSH: hush-hush}")
    operator.run("job start shy/job.yaml")
    wait_for_starts(node, "/data/runs/shy", 1)

    assert open_to_others(node, "/data/jobs/shy", "/data/runs/shy", "/var/lib/hostprep/jobs/shy") == []
    assert "hush" not in node.run("systemctl cat hostprep-job@shy").stdout
    assert operator.hosts("job fetch shy results")["node1"]["files"] == ["starts"]

    (node.root / "opt/node.pyz").write_bytes(node_program())
    look = (
        "import json, sys; sys.path.insert(0, '/opt/node.pyz')\n"
        "from hostprep.node.jobs import status; from hostprep.node.system import machine\n"
        "print(json.dumps(status.statuses(machine.Machine())['shy']['state']))"
    )
    assert json.loads(node.run("runuser -u nobody -- python3 -I", input=look).stdout) == "running"
    node.run("systemctl stop hostprep-job@shy")
    assert json.loads(node.run("runuser -u nobody -- python3 -I", input=look).stdout) == "unknown"


@pytest.mark.full
def test_a_job_keeps_its_place_with_local_and_doctor_needs_no_root(lab, wheelhouse):
    node = lab.container("alone", preinstalled=True, binds={wheelhouse: "/opt/wheels"})
    node.run(
        "python3 -m venv /opt/hp && /opt/hp/bin/pip install --no-index --find-links /opt/wheels hostprep"
    )
    node.run("echo 'training: {root: /srv/ml}' > /root/prod.yaml && mkdir /root/job")
    job = "name: here\npython: /usr/bin/python3\nresume: self\ncommand: [sleep, '3000']"
    node.run("cat > /root/job/job.yaml", input=job)
    node.run("cd /root && /opt/hp/bin/hostprep job start job/job.yaml --local --config prod.yaml")

    node.run("cd /root && /opt/hp/bin/hostprep job restart job/job.yaml --local")

    assert wait_for_phase(node, "here", "running")["output_dir"] == "/srv/ml/runs/here"
    (host,) = json.loads(node.ssh("/opt/hp/bin/hostprep doctor --json").stdout)["hosts"]
    assert findings(host)["jobs.failed"]["evidence"] == ["here: running"]
