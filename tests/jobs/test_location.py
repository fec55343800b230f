"""What the hosts' answers say of where a job is."""

import pytest

from hostprep.jobs.control import split_jobs, without_leftovers
from hostprep.jobs.location import HostRecord, JobLocation


def job(state, hosts, rank, deployed_by):
    return {"state": state, "hosts": list(hosts), "rank": rank, "deployed_by": deployed_by, "place": None}


def installed(host, *description):
    return HostRecord.of_installed(host, job(*description))


def gone(host, hosts, rank, deployed_by):
    return HostRecord(host, list(hosts), rank, deployed_by, place=None, has_finished=False)


@pytest.mark.parametrize(
    ("records", "suspects"),
    [
        pytest.param([], ["b", "c"], id="nobody knows it"),
        pytest.param([installed("a", "stopped", "a", 0, "1")], [], id="it is all here"),
        pytest.param([installed("a", "running", "ab", 0, "1")], ["b"], id="a peer"),
        pytest.param([gone("a", "c", None, "2")], ["c"], id="it has moved there"),
        pytest.param([gone("a", "ab", 0, "1")], ["b"], id="a removal has missed one"),
        pytest.param(
            [installed("a", "failed", "ab", 0, "1"), installed("d", "stopped", "dc", 0, "2")],
            ["c"],
            id="the later deployment counts",
        ),
    ],
)
def test_a_silent_host_may_run_a_job_unless_an_answer_rules_it_out(records, suspects):
    assert JobLocation(records, silent="bc").may_run_on == suspects


def test_a_host_that_the_inventory_has_renamed_keeps_its_rank_and_is_no_leftover():
    found = JobLocation([installed("x", "running", "ab", 1, "1"), installed("a", "running", "ab", 0, "2")])
    assert (found.hosts, found.leftovers) == (["a", "x"], [])


def test_removing_the_later_of_two_copies_leaves_the_earlier_as_the_job():
    found = JobLocation([installed("a", "running", "a", 0, "1"), gone("b", "b", 0, "2")])
    assert (found.hosts, found.leftovers) == (["a"], [])


@pytest.mark.parametrize(("state", "is_shown"), [("failed", False), ("finished", False), ("waiting", True)])
def test_the_copy_on_a_node_that_a_job_has_dropped_shows_only_while_it_runs(state, is_shown):
    statuses = {"a": {"demo": job("stopped", "a", 0, "2")}, "b": {"demo": job(state, "ab", 1, "1")}}
    assert bool(without_leftovers(statuses, but_busy=True)["b"]) is is_shown
    assert without_leftovers(statuses, but_busy=False) == {"a": statuses["a"], "b": {}}
    assert split_jobs(statuses) == {}
