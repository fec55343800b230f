import pytest

from hostprep.jobs.control import split_jobs


@pytest.mark.parametrize(
    ("other", "is_split"), [("running", False), ("finished", False), ("stopped", True), ("failed", True)]
)
def test_a_job_that_waits_for_a_node_where_it_does_not_run_is_split(other, is_split):
    statuses = {
        host: {"demo": {"state": state, "hosts": ["a", "b"]}}
        for host, state in (("a", "running"), ("b", other))
    }
    assert bool(split_jobs(statuses)) is is_split
