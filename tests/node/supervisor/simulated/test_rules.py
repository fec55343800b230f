"""The table of phases, the table of members, and the blame rule."""

import itertools
from pathlib import Path

import pytest

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure, blame
from hostprep.node.supervisor.rendezvous import MemberState, MemberTable
from hostprep.node.supervisor.state_store import StateStore
from hostprep.protocol.job_state import ACTIVE, ENDED, FILE_NAME, JobState
from tests.node.supervisor.simulated.clock import FakeClock, Timeline
from tests.node.supervisor.simulated.launcher import exits

PHASES = (*ACTIVE, *ENDED)


@pytest.mark.parametrize(("old", "new"), list(itertools.product(PHASES, PHASES)))
def test_a_job_that_has_ended_can_only_run_again(tmp_path, job, old, new):
    store = StateStore(job(state_dir=str(tmp_path)), Clock())
    store.state.phase = old
    if old in ACTIVE or new == "running":
        store.enter(new)
        assert JobState.loads((tmp_path / FILE_NAME).read_bytes(), "").phase == new
    else:
        with pytest.raises(AssertionError, match=f"from {old} to {new}"):
            store.enter(new)
        assert store.state.phase == old


@pytest.mark.parametrize("phase", [*PHASES, "of a later release"])
@pytest.mark.parametrize("token", ["first", "second"])
@pytest.mark.parametrize("boot", ["boot", "an earlier boot"])
def test_a_supervisor_starts_from_any_stored_state(members, phase, token, boot):
    (node,) = members([exits()])
    Path(node.spec.state_dir, FILE_NAME).write_text(JobState(phase, "first", boot, 0).dumps())
    stays = token == "first" and (phase == "finished" or (phase in ("stopped", "failed") and boot != "boot"))
    assert (node.start(token).wait().phase, len(node.launches)) == ((phase, 0) if stays else ("finished", 1))


@pytest.mark.parametrize(
    ("failures", "culprit"),
    [
        ([Failure.of("peer-lost"), Failure.of("gpu-lost")], 1),
        ([Failure.of("peer-lost"), Failure("unknown", "the command exited with status 3")], 1),
        ([Failure.of("killed"), Failure.of("gpu-lost")], 0),
        ([Failure.of("peer"), Failure.of("collective-timeout")], 1),
        ([Failure("hang", "on b, it hung", origin="b"), Failure.of("hang")], 1),
        ([Failure("gpu-lost", "on c, it is lost", origin="c"), Failure.of("hang")], 0),
        ([Failure("refused", "on the whole, no"), Failure.of("refused")], 0),
    ],
)
def test_blame(failures, culprit):
    assert blame(dict(enumerate(failures))) == culprit


def test_a_member_that_fails_before_its_peer_has_heard_of_the_launch_waits_for_the_next():
    table = MemberTable(2, FakeClock(Timeline()))

    def launch_after(rank, attempt_id):
        return table.exchange(rank, MemberState(attempt_id, "ready")).launch

    assert launch_after(0, "a1") == []
    assert launch_after(1, "b1") == ["a1", "b1"]
    assert launch_after(1, "b2") == ["a1", "b1"]
    assert launch_after(0, "a1") == ["a1", "b1"]
    assert launch_after(0, "a2") == ["a2", "b2"]


def test_a_member_that_was_ready_long_ago_is_not_launched_with():
    table = MemberTable(2, FakeClock(timeline := Timeline()))
    table.exchange(0, MemberState("a", "ready"))
    timeline.sleep(6)
    assert table.exchange(1, MemberState("b", "ready")).launch == []
