"""What the supervisor costs and buys a training run, beside `accelerate launch` in a restart loop.

Arguments choose among `step`, `pause`, `relaunch`, `kills` and `freeze`. The job has one CPU rank, which
leaves a core for what hostprep does in the background, as a GPU node would.
"""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from operator import truediv
from pathlib import Path

import psutil

from benchmarks.figures import HOSTPREP, medians, report

SCRIPT = str(Path(__file__).with_name("timed_train.py"))
KILL_EVERY_SECONDS, KILLS, TURN_SECONDS = 60, 5, 3
STEPS_TO_A_SAVE = 50
Event = namedtuple("Event", "kind step time pid")


class Run:
    def __init__(self, folder, process):
        self.folder, self.process, self.suspended_for = folder, process, 0

    def clock(self):
        return time.time() - self.suspended_for

    @contextmanager
    def suspended(self):
        began, stopped = time.time(), list(suspend_tree(self.process))
        yield
        for process in reversed(stopped):
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self.suspended_for += time.time() - began

    def events(self):
        lines = (
            (self.folder / "events").read_text().split("\n")[:-1] if (self.folder / "events").exists() else []
        )
        return [Event(kind, int(step), float(at), int(pid)) for kind, step, at, pid in map(str.split, lines)]

    def wait_for(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not (found := next(filter(condition, self.events()), None)) and time.monotonic() < deadline:
            time.sleep(0.1)
        return found


def suspend_tree(process):
    with suppress(psutil.NoSuchProcess):
        process.suspend()
        yield process
        for child in process.children():
            yield from suspend_tree(child)


@contextmanager
def running(is_supervised, steps, save_steps, size="small"):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder, arguments = Path(scratch), [str(steps), str(save_steps), size]
        job = {
            "name": "timed",
            "script": SCRIPT,
            "args": arguments,
            "python": sys.executable,
            "output_dir": "out",
        }
        (folder / "job.yaml").write_text(json.dumps(job))
        bare = [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            "--cpu",
            "--num_processes=1",
            SCRIPT,
            *arguments,
        ]
        loop = ["sh", "-c", 'until "$@"; do :; done', "loop", *bare]
        process = psutil.Popen(
            [*HOSTPREP, "job", "run", "job.yaml"] if is_supervised else loop,
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "XDG_STATE_HOME": scratch, "CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            yield Run(folder, process)
        finally:
            for each in list(suspend_tree(process)):
                each.kill()
            process.wait()


def in_turns(measure, rounds):
    """The medians of hostprep's figures and the peer's. Each goes first as often as the other."""
    taken = {True: [], False: []}
    for is_supervised in (True, False, False, True) * rounds:
        taken[is_supervised] += measure(is_supervised)
    return map(statistics.median, taken.values())


def times_of(run, kind):
    return {event.step: event.time for event in run.events() if event.kind == kind}


def step():
    def steps(is_supervised):
        with running(is_supervised, 500, STEPS_TO_A_SAVE) as run:
            run.wait_for(lambda event: event.step == 450)
            begun = times_of(run, "begin")
        # From one step's beginning to the next one's, so that all of hostprep's callbacks count.
        return [begun[at + 1] - begun[at] for at in range(20, 440) if (at + 1) % STEPS_TO_A_SAVE]

    ours, bare = in_turns(steps, 2)
    report("a step", f"{ours:.4g} s and bare {bare:.4g} s, {ours / bare - 1:+.1%}", "2%", ours <= bare * 1.02)


def pause():
    def pauses(is_supervised):
        with running(is_supervised, 100, 12, "gigabyte") as run:
            run.wait_for(lambda event: event.step == 49)
            begun, ended = times_of(run, "begin"), times_of(run, "end")
            size = sum(file.stat().st_size for file in (run.folder / "out/checkpoint-36").iterdir())
        assert 1e9 < size < 1.05e9, size
        found = [begun[at] - ended[at] for at in range(12, 49, 12)]
        print("hostprep" if is_supervised else "bare", *(f"{each:.2f}" for each in found), file=sys.stderr)
        return found

    times_as_fast("the pause for a save of 1 GB", *in_turns(pauses, 1), 4)


def relaunch():
    def seconds(is_supervised):
        with running(is_supervised, 10_000, 20) as run:
            first = run.wait_for(lambda event: event.step == 350)
            killed = time.time()
            os.kill(first.pid, signal.SIGKILL)
            resumed = run.wait_for(lambda event: event.kind == "end" and event.pid != first.pid)
            assert resumed.step > 340, "it began again"
            return resumed.time - killed

    took = medians(3, ours=partial(seconds, True), bare=partial(seconds, False))
    times_as_fast("from a kill to the first resumed step", took["ours"], took["bare"], 3)


def times_as_fast(work, ours, bare, factor):
    report(
        work, f"{ours:.3g} s and bare {bare:.3g} s, {bare / ours:.1f}x", f"{factor}x", ours * factor <= bare
    )


def take_turns(is_supervised, is_killed, periods):
    """Yields with the run suspended. `periods` gets the steps and seconds between kills, midway to a save."""
    with running(is_supervised, 100_000, STEPS_TO_A_SAVE) as run:
        last = run.wait_for(lambda event: event.step == 7.5 * STEPS_TO_A_SAVE)
        began = since = last.time
        for number in range(1, KILLS + 1):
            with run.suspended():
                yield
            if is_killed:
                os.kill(last.pid, signal.SIGKILL)
            while (left := began + number * KILL_EVERY_SECONDS - 1.5 - run.clock()) > 0:
                time.sleep(min(left, TURN_SECONDS))
                with run.suspended():
                    yield
            step = run.events()[-1].step
            goal = (step // STEPS_TO_A_SAVE + 0.5) * STEPS_TO_A_SAVE
            goal += STEPS_TO_A_SAVE * (goal <= step)
            first, last = last, run.wait_for(lambda event, goal=goal: event.step == goal)
            periods.append((last.step - first.step, last.time - run.suspended_for - since))
            since += periods[-1][1]


def kills():
    """The runs take turns on the machine, whose speed drifts by more than the kills cost."""
    periods = {"calm": [], "hostprep": [], "loop": []}
    with ExitStack() as stack:
        runs = [take_turns(name == "hostprep", name != "calm", found) for name, found in periods.items()]
        for _ in itertools.zip_longest(*(stack.enter_context(closing(run)) for run in runs)):
            pass
    for name, found in periods.items():
        print(name, *(f"{steps / seconds:.2f}" for steps, seconds in found), "steps/s", file=sys.stderr)
    calm, ours, loop = (truediv(*map(sum, zip(*found, strict=True))) for found in periods.values())
    figures = f"{ours / calm:.1%}, and the restart loop {loop / calm:.1%}"
    report("steps gained with a kill every minute", figures, "94%", ours >= 0.94 * calm)


def freeze():
    with running(True, 100_000, STEPS_TO_A_SAVE, "slower") as run:
        first = run.wait_for(lambda event: event.step == 175)
        os.kill(first.pid, signal.SIGSTOP)
        frozen, ended = time.time(), times_of(run, "end")
        resumed = run.wait_for(lambda event: event.kind == "end" and event.pid != first.pid, 600)
    seconds, each = resumed.time - frozen, (ended[170] - ended[160]) / 10
    report(
        f"a frozen rank, with steps of {each:.2f} s",
        f"trains again after {seconds:.0f} s",
        "300 s",
        seconds <= 300,
    )


if __name__ == "__main__":
    measures = {each.__name__: each for each in (step, pause, relaunch, kills, freeze)}
    for name in sys.argv[1:] or measures:
        measures[name]()
