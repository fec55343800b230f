"""The automatic deadline, on a clock that the test turns."""

from dataclasses import replace

import pynvml
import pytest

from hostprep.jobs.file.schema import Deadlines
from hostprep.jobs.launch.spec import _deadlines
from hostprep.node.supervisor.devices import Gpu
from hostprep.node.supervisor.hangs import HangWatch
from hostprep.node.supervisor.rank_states import RankView, decoded, encoded, who_stopped
from hostprep.node.supervisor.stragglers import slow_ranks, throttling_text
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_state import JobState
from tests.stand_ins.archive import nvml_library


def ranks(*places, collectives=(7, 7, 7)):
    pairs = enumerate(zip(places, collectives, strict=False))
    return [RankView(rank, 3, "abc"[rank], place, {"0": number}) for rank, (place, number) in pairs]


STUCK, FROZEN = ranks("backward", "step", "backward"), ranks("backward", "frozen", "backward")


class Launch:
    def __init__(self, job, state=None, actions=None, **deadlines):
        self.now, self.step = 0.0, 0
        self.state = state or JobState("running", "", "", 0, resume="hostprep")
        spec = job(deadlines=_deadlines(Deadlines(**deadlines)), actions=actions or {})
        self._watch = HangWatch(spec, self.state, self)

    def monotonic(self):
        return self.now

    def steps(self, count, seconds=1, views=()):
        for _ in range(count):
            assert self.killed_after(list(views), seconds) is None
            self.step += 1
        return self

    def killed_after(self, views, most=10**5, activity="step"):
        began, heartbeat = self.now, Heartbeat("training", step=self.step, beats=self.step, activity=activity)
        while self.now - began < most:
            if self._watch.overdue(heartbeat, True, 0, views):
                self.was_a_guess = self._watch.was_a_guess(views)
                return round(self.now - began, -1)
            self.now += 1
        return None


@pytest.mark.parametrize(
    ("views", "seconds", "is_guess"),
    [
        (FROZEN, 180, False),
        (ranks("callback", "frozen", "collective"), 180, False),
        (STUCK, 180, True),
        (ranks("collective", "data", "silent"), 180, True),
        *(
            (ranks("collective", place, "collective"), 1800, False)
            for place in ("callback", "compiling", "new epoch", "script", "moving", "busy", "")
        ),
        (STUCK[:2], 1800, False),
        ([], 1800, False),
    ],
)
def test_only_ranks_that_show_a_hang_get_the_short_deadline(job, views, seconds, is_guess):
    launch = Launch(job).steps(10)
    assert (launch.killed_after(views), launch.was_a_guess) == (seconds, is_guess)


@pytest.mark.parametrize(("step_seconds", "seconds"), [(10, 180), (40, 400), (600, 6000)])
def test_it_follows_the_steps(job, step_seconds, seconds):
    assert Launch(job).steps(10, step_seconds).killed_after(STUCK) == seconds


def test_it_makes_room_for_the_longest_step_but_not_for_a_callback(job):
    assert Launch(job).steps(9).steps(1, 150, STUCK).steps(5).killed_after(STUCK) == 450
    assert Launch(job).steps(9).steps(1, 900, ranks("callback")).steps(5).killed_after(STUCK) == 180


@pytest.mark.parametrize("seconds", [60, 1800, 7200])
def test_a_deadline_that_the_user_set_holds(job, seconds):
    for views in (FROZEN, STUCK, ranks("callback")):
        launch = Launch(job, step=seconds).steps(10)
        assert (launch.killed_after(views), launch.was_a_guess) == (seconds, False)
    assert Launch(job, step="off").steps(10).killed_after(FROZEN) is None


def test_after_a_guess_the_same_step_gets_the_long_deadline_and_later_ones_twice_the_short(job):
    state = (first := Launch(job).steps(10)).state
    assert first.killed_after(STUCK) == 180
    assert Launch(job, state).steps(10).killed_after(STUCK, 1700) is None
    assert Launch(job, state).steps(20).killed_after(FROZEN) == 180
    later = [Launch(job, state).steps(count) for count in (20, 30, 40, 50, 60)]
    assert [(each.killed_after(STUCK), each.was_a_guess) for each in later] == [
        *((360, True), (720, True), (1440, True), (1800, False), (1800, False))
    ]


def test_no_guess_is_made_where_a_wrong_one_would_end_the_job(job):
    unresumable = JobState("running", "", "", 0, resume="no")
    for launch in (Launch(job, unresumable), Launch(job, actions={"hang": "stop"})):
        assert launch.steps(10).killed_after(STUCK) == 1800


def test_a_frozen_rank_is_found_in_an_evaluation_and_in_a_save(job):
    for activity, usual in (("start", 7200), ("save", 3600)):
        found = [Launch(job).steps(5).killed_after(views, activity=activity) for views in (FROZEN, STUCK)]
        assert found == [180, usual]


@pytest.mark.parametrize(
    ("views", "told"),
    [
        (FROZEN, "rank 1 on b was frozen"),
        (
            ranks("backward", "backward", "data", collectives=(8, 8, 7)),
            "rank 2 on c stopped after collective 7, and others had reached 8",
        ),
        (
            ranks("collective", "step", "collective", collectives=(7, 7, 8)),
            "rank 1 on b stopped after collective 7, and others had reached 8",
        ),
        (ranks("collective", "collective", "collective"), "all ranks wait in the same collective"),
        (ranks("callback", "callback", "callback"), ""),
        (ranks("backward", "step", collectives=(8, 7)), ""),
    ],
)
def test_the_rank_that_stopped_is_named_only_where_the_reports_show_it(views, told):
    assert who_stopped(decoded([encoded(views[:1]), "", encoded(views[1:])])).partition(", so")[0] == told


@pytest.mark.parametrize(
    ("shares", "slow"),
    [
        ([[0.3] * 3, [0.5] * 3, [0.3] * 3], [1]),
        ([[0.3] * 3, [0.9, 0.35, 0.9], [0.3] * 3], []),
        ([[0.02] * 3, [0.1] * 3, [0.02] * 3], []),
        ([[0.3] * 3, [0.6] * 3, [0.6] * 3], []),
        ([[0.3] * 3, [0.9] * 3, []], []),
    ],
)
def test_a_slow_rank_is_one_that_steadily_takes_far_longer_than_most(shares, slow):
    views = [replace(view, work_shares=own) for view, own in zip(STUCK, shares, strict=True)]
    assert list(slow_ranks(views)) == slow


def test_a_slow_ranks_gpu_is_asked_why(tmp_path, monkeypatch):
    (library := tmp_path / "libnvidia-ml.so.1").write_bytes(nvml_library())
    monkeypatch.setattr(pynvml, "CDLL", lambda _, load=pynvml.CDLL: load(str(library)))
    monkeypatch.setenv("STAND_IN_NVML", "brake")
    told = [
        throttling_text(Gpu(str(at), address))
        for at, address in enumerate(["0000:01:00.0", "0000:02:00.0", None])
    ]
    assert told == [
        "GPU 0 is throttled (power cap)",
        "GPU 1 is throttled (power brake)",
        "whether GPU 2 is throttled is not known",
    ]
