import pytest

from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.time_spent import time_spent
from tests.node.supervisor.simulated.launcher import idles


def trains(resumed, last, status=1, hangs=False):
    """After 20 s of loading, steps of 10 s. Each fourth is saved in 5 s, and evaluated in 3."""

    def command(process):
        beat = Heartbeat("training", step=resumed, activity="start")

        def tell(activity, sealed=None):
            if sealed:
                process.seal(sealed)
                beat.checkpoint, beat.sealed_seconds = (
                    f"{process.spec.output_dir}/checkpoint-{sealed}",
                    beat.step_seconds,
                )
            beat.activity, beat.beats = activity, beat.beats + 1
            process.channel.send(beat)

        tell("start", resumed)
        yield 20
        tell("step")
        while beat.step < last:
            yield 10
            beat.step, beat.step_seconds = beat.step + 1, beat.step_seconds + 10
            if beat.step % 4 == 0:
                yield 8
                beat.saving_seconds += 5
            tell("step", beat.step if beat.step % 4 == 0 else None)
        yield from idles(process) if hangs else [0.2]
        return status

    return command


def spent(node, within=2):
    state = node.wait()
    found = time_spent(state, 0)
    assert sum(found.values()) == pytest.approx(state.wall_seconds)
    return pytest.approx(list(found.values()), abs=within)


def test_the_time_of_a_run_with_a_crash_and_a_hang_is_split(alone):
    node = alone(trains(0, 6), trains(4, 9, hangs=True), trains(8, 12, 0), deadlines={"step": 100}, retries=3)
    assert spent(node) == [120, 30, 15, 60, 100, 9]


def test_going_back_to_an_older_checkpoint_repeats_the_steps_since_that(alone):
    assert spent(alone(trains(0, 9), trains(4, 8, 0))) == [80, 50, 15, 40, 0, 9]


def test_a_dead_supervisor_counts_as_waiting_and_a_stop_not_at_all(alone):
    node = alone(trains(0, 4, hangs=True), trains(4, 8, hangs=True), trains(8, 12, 0), stop_timeout=1)
    epoch = node.clock._epoch
    node.until(lambda: node.state.step == 4).kill().run_for(500).start().clock._epoch = epoch
    node.until(lambda: node.state.step == 8).ask_to_stop().wait()
    node.run_for(900).start("second").clock._epoch = epoch
    assert spent(node, within=7) == [120, 0, 15, 60, 500, 9]
