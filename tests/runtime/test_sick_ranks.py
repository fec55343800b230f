"""Three real ranks, of which one freezes, hangs or is slow. The shortest deadline is cut to seconds."""

import re
from dataclasses import replace

import pytest

from hostprep.node.supervisor.workspace import free_port
from tests.runtime import toy_job
from tests.runtime.runs import make_spec, slow
from tests.runtime.toy_job import ToyJob

pytestmark = pytest.mark.training

SHORTEST = 12
PRELUDE = """
import time
RANK = int(os.environ["RANK"])
def on(rank, action):
    return lambda: RANK == rank and action()
def pause():
    time.sleep(22)
def in_forward(step, action):
    model, calls = Line(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1) or (len(calls) == step and action() or None))
    return model
PACED = {step: lambda: time.sleep(0.6) for step in range(1, 6)}
"""


def on_three_ranks(toy, code, deepspeed=None, **changes):
    launch = toy.on_ranks(3, deepspeed)
    deadlines = {"step": 1800, "shortest_step": SHORTEST}
    return toy.finish(PRELUDE + code, **launch, deadlines=deadlines, standby=False, **changes)


def test_a_frozen_rank_is_named(toy):
    freeze = "on(1, lambda: os.kill(os.getpid(), signal.SIGSTOP))"
    state = on_three_ranks(toy, f"train(at=PACED | {{7: {freeze}}})", retries=1).state
    assert [each["reason"] for each in state.history] == [
        "it hung in a step for 12 s (deadlines.step): rank 1 on a was frozen"
    ]
    assert (state.step_deadline, state.waiting_seconds >= SHORTEST) == (0, True)
    assert "is slower" not in toy.output


@pytest.mark.full
def test_a_rank_that_is_stuck_is_named_and_a_wrong_guess_is_made_once(toy):
    code = """
resumed = 6 if os.path.exists(f"{OUT}/checkpoint-6") else 0
train(model=in_forward(8 - resumed, on(2, pause)), at=PACED)
"""
    state = on_three_ranks(toy, code, retries=0).state
    (restart,) = state.history
    found = re.search(
        r"\): rank 2 on a stopped after collective (\d+), and others had reached (\d+)$", restart["reason"]
    )
    assert int(found[1]) < int(found[2])
    assert state.step_deadline > 2 * SHORTEST


@pytest.mark.full
@pytest.mark.parametrize(
    "code",
    [
        "train(at=PACED | {7: on(0, pause)})",
        """
class Epochs(torch.utils.data.IterableDataset):
    def __iter__(self):
        self.count = getattr(self, "count", 0) + 1
        self.count == 2 and RANK == 0 and pause()
        return iter(rows_of(range(42)))
train(rows=Epochs(), at=PACED)
""",
        """
compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: pause() or graph)
train(model=in_forward(8, on(1, lambda: compiled(torch.ones(1)) is None)), at=PACED)
""",
        """
more = {"eval_dataset": rows_of(range(6)), "compute_metrics": lambda _: pause() or {}}
train(at=PACED, eval_strategy="steps", eval_steps=7, more=more)
""",
    ],
    ids=["a callback", "a new epoch's data", "compilation", "an evaluation"],
)
def test_a_slow_but_healthy_phase_is_not_killed(toy, code):
    state = on_three_ranks(toy, code, retries=0).state
    assert (state.restarts, state.step_deadline, state.wall_seconds > 22) == (0, 0, True)


UNTIL_JUDGED = """
from _hostprep_runtime.ranks import sum_over_ranks
from _hostprep_runtime.reporter import this_rank
class Ends(TrainerCallback):
    began = None
    def on_step_end(self, args, state, control, **_):
        reports = this_rank().channel.reports().values()
        if len(reports) == 3 and all(report.work_shares for report in reports):
            self.began = self.began or state.global_step
        has_ended = bool(self.began) and state.global_step > self.began + 40
        control.should_training_stop = bool(sum_over_ranks([has_ended], "cpu")[0])
model = Line()
model.register_forward_pre_hook(lambda *_: time.sleep(0.1 if RANK != SLOW else 0.2))
train(model=model, max_steps=10_000, save_steps=50, more={"callbacks": [Ends()]})
"""


@pytest.mark.parametrize(("rank", "deepspeed"), [slow(1, None), slow(2, "zero3"), slow(None, None)])
def test_a_slowed_rank_is_named_and_no_other(toy, rank, deepspeed):
    on_three_ranks(toy, f"SLOW = {rank}\n{UNTIL_JUDGED}", deepspeed)
    assert re.findall(r"WARNING: rank (\d) on a is slower than the rest", toy.output) == (
        [str(rank)] if rank else []
    )


@pytest.mark.full
def test_a_slow_callback_on_one_node_spares_the_other_and_both_name_a_frozen_rank(tmp_path, supervisors):
    port, runs = free_port() - 1000, []
    code = "train(at=PACED | {6: on(0, pause), 8: on(1, lambda: os.kill(os.getpid(), signal.SIGSTOP))})"
    for node in (0, 1):
        job = ToyJob(tmp_path / str(node), supervisors, None)
        (job.work / "train.py").write_text(f"{toy_job.PRELUDE}{PRELUDE}{code}")
        spec = make_spec(
            job.root, None, processes=1, node=node, port=port, script="train.py", args=[], retries=1
        )
        runs.append(supervisors.start(replace(spec, deadlines=spec.deadlines | {"shortest_step": SHORTEST})))
    for run in runs:
        (restart,) = run.wait().state.history
        assert restart["reason"].endswith("(deadlines.step): rank 1 on b was frozen")


def test_the_forward_pass_is_timed_without_the_backward_pass(toy):
    """On a GPU the events are CUDA's. These tell the time by a clock that only the passes turn."""
    toy.finish("""
        from _hostprep_runtime import forward_timer, rank_watch
        clock = [0]
        class Event:
            def __init__(self):
                self.at, self.query = clock[0], lambda: True
            def elapsed_time(self, end):
                return end.at - self.at
        def init(timer, *_, original=forward_timer.ForwardTimer.__init__):
            original(timer, torch.device("cuda"), 2)
        forward_timer._recorded_event, forward_timer.ForwardTimer.__init__ = Event, init
        model = Line()
        model.register_forward_pre_hook(lambda *_: clock.insert(0, clock[0] + 100))
        model.weight.register_hook(lambda _: clock.insert(0, clock[0] + 7000))
        train(model=model)
        print(f"forward passes took {rank_watch.rank_watch().forward_seconds:.1f} s")
    """)
    assert "forward passes took 1.0 s" in toy.output
