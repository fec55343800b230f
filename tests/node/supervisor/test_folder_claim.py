import pytest

from hostprep.node.supervisor.folder_claim import FolderClaim

REPLACED = [{"time": 1, "old": "a", "new": "b", "rank": 0, "reason": "it was asked for"}]


@pytest.mark.parametrize(
    ("own", "is_lost"),
    [
        ({"hosts": ["a"], "deployment": "1"}, True),
        ({"hosts": ["a"], "deployment": "3"}, False),
        ({"hosts": ["a"], "deployment": "1", "name": "other"}, False),
        ({"hosts": ["c"], "deployment": "1"}, False),
        ({"hosts": ["a"]}, False),
    ],
)
def test_only_a_later_deployment_of_the_same_job_without_this_host_ends_a_launch(job, tmp_path, own, is_lost):
    later = job(hosts=["b"], spares=["c"], deployment="2", replacements=REPLACED, state_dir=str(tmp_path))
    FolderClaim(later).make("token")
    assert bool(FolderClaim(job(**own)).loss_to_successor()) is is_lost
