"""Jobs that the previous release deployed, under today's code."""

import pytest

from tests import released
from tests.e2e.jobs import has_unit, open_to_others, supervisor_of, wait_for_phase, wait_for_starts, write_job
from tests.e2e.operator import Operator
from tests.lab import Lab

pytestmark = pytest.mark.lab


@pytest.fixture(scope="module")
def old_program(tmp_path_factory):
    return released.unpack(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def nodes(old_program):
    with Lab() as lab:
        yield [lab.container(name, preinstalled=True) for name in ("node1", "node2")]


@pytest.fixture
def operators(nodes, old_program, tmp_path):
    return Operator(nodes[0].lab, tmp_path, old_program), Operator(nodes[0].lab, tmp_path)


def write_old_job(operator, name, more=""):
    path = write_job(operator, name, more)
    path.write_text(path.read_text().replace("resume: self\n", ""))


def test_its_job_runs_on_through_an_apply_and_is_then_stopped_and_restarted(operators, nodes):
    (old, new), node = operators, nodes[0]
    folders = ["/srv/ml/jobs/demo", "/srv/ml/runs/demo", "/var/lib/hostprep/jobs/demo"]
    old.manage(node)
    old.configure("training: {root: /srv/ml}\njobs: [demo/job.yaml]")
    write_old_job(old, "demo")
    old.run("apply --only training,job")
    wait_for_starts(node, "/srv/ml/runs/demo", 1)
    processes = supervisor_of(node, "demo"), node.run("pgrep -u trainer sleep").stdout
    assert open_to_others(node, *folders) == folders

    applied = new.hosts("apply")["node1"]

    assert (supervisor_of(node, "demo"), node.run("pgrep -u trainer sleep").stdout) == processes
    assert [change for change in applied["changes"] if change["topic"] == "job"] == []
    (job,) = new.hosts("job status")["node1"]["jobs"]
    assert (job["name"], job["state"], job["restarts"]) == ("demo", "running", 0)

    assert new.hosts("job stop demo")["node1"]["jobs"][0]["state"] == "stopped"
    new.configure("")
    write_job(new, "demo")
    assert "it keeps its working folder" in " ".join(new.run("job restart demo/job.yaml").said.split())
    wait_for_starts(node, "/srv/ml/runs/demo", 2)
    assert open_to_others(node, *folders) == []


def test_the_copy_that_it_left_on_a_dropped_node_is_passed_over_and_then_cleared(operators, nodes):
    (old, new), (first, second) = operators, nodes
    old.manage(first, second)
    write_old_job(old, "moved", "hosts: node2")
    old.run("job start moved/job.yaml")
    wait_for_starts(second, "/data/runs/moved", 1)
    second.run("touch /data/runs/moved/stale && systemctl stop hostprep-job@moved")
    wait_for_phase(second, "moved", "stopped")
    write_old_job(old, "moved", "hosts: node1")
    old.run("job start moved/job.yaml")
    wait_for_starts(first, "/data/runs/moved", 1)
    assert has_unit(second, "moved")

    assert list(new.hosts("job status moved")) == ["node1"]
    assert list(new.hosts("job fetch moved results")) == ["node1"]
    assert not (new.folder / "results/stale").exists()

    new.run("job start moved/job.yaml")
    assert not has_unit(second, "moved")
    assert second.host.file("/data/runs/moved/stale").exists
