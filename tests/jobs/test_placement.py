"""Which hosts a job starts on, through the in-process transport."""

import pytest

from hostprep.errors import InputError
from hostprep.protocol.paths import JobPaths
from tests.stand_ins.fleet import reasons, statuses

KEY = JobPaths("demo").peer_key


def test_it_takes_the_first_hosts_or_those_that_it_names_in_their_order(fleet):
    fleet.write_job("nodes: 2")
    fleet.start()
    fleet.write_job("nodes: 2\nhosts: [node3, node1]", name="other")
    fleet.start()
    assert fleet.states() == {"node1": "running", "node2": "running"}
    assert [fleet[host].spec("other")["rank"] for host in ("node3", "node1")] == [0, 1]
    assert fleet["node1"].spec("other")["env"]["MASTER_ADDR"] == "10.0.0.3"


@pytest.mark.parametrize(
    ("text", "limit", "said"),
    [
        ("nodes: 4", None, "the job needs 4 nodes, and has 3 to choose from"),
        ("hosts: [nod1]", None, "'nod1' is not among the hosts"),
        ("", ["node2"], "runs on node1, which --limit leaves out"),
    ],
)
def test_hosts_that_cannot_be_had_are_refused_before_any_change(fleet, text, limit, said):
    fleet.write_job(text)
    with pytest.raises(InputError, match=said):
        fleet.start(limit=limit)
    assert fleet.transport.puts == []


def test_it_stays_where_it_is_when_the_inventory_is_put_in_another_order(fleet):
    fleet.write_job()
    fleet.start()
    fleet.listed.reverse()
    fleet.start("restart")
    assert fleet.states() == {"node1": "running"}
    assert fleet["node1"].events == ["start demo", "stop demo", "start demo"]


def test_it_is_not_started_elsewhere_while_its_host_is_silent(fleet):
    fleet.write_job()
    fleet.start()
    fleet["node1"].is_up = False
    fleet.write_job("hosts: [node2]")
    assert reasons(fleet.start()["node2"], "error") == ["node1 did not answer, and may be running it"]
    assert fleet.states() == {}


def test_a_new_node_takes_the_rank_of_the_one_that_has_gone(fleet):
    fleet.write_job("nodes: 2")
    fleet.start()
    old_key = fleet["node2"].text(KEY)
    fleet.listed.remove("node1")
    assert statuses(fleet.start()) == {"node3": "changed", "node2": "changed"}
    assert [fleet[host].spec("demo")["rank"] for host in ("node3", "node2")] == [0, 1]
    assert fleet["node3"].text(KEY) == fleet["node2"].text(KEY) != old_key


def test_a_job_that_shrinks_is_taken_off_the_node_that_it_leaves(fleet):
    fleet.write_job("nodes: 2")
    fleet.start()
    fleet.write_job()
    report = fleet.start("restart")["node1"]
    assert fleet.states() == {"node1": "running"}
    assert not fleet["node2"].exists(JobPaths("demo").unit_file)
    assert "it has left node2; what it wrote there stays on that disk" in reasons(report, "warning")


def test_it_keeps_its_folders_under_another_configuration_and_on_a_node_that_joins(fleet):
    fleet.write_job()
    fleet.start()
    fleet.configure(training="root: /elsewhere")
    fleet.write_job("nodes: 2")
    fleet.start("restart")
    assert [fleet[host].spec("demo")["output_dir"] for host in ("node1", "node2")] == ["/data/runs/demo"] * 2


def test_a_finished_job_that_was_removed_runs_again_only_as_a_new_run(fleet):
    fleet.write_job()
    fleet.start()
    fleet["node1"].set_state("demo", "finished")
    fleet.stop(remove=True)
    assert reasons(fleet.start()["node1"], "held") == ["it has finished on node1, and was removed"]
    assert fleet.states() == {}

    fleet.start("restart", from_step=0)
    assert fleet.states() == {"node1": "running"}
