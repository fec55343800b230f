"""A stop, in each phase of a job."""

import pytest

from hostprep.protocol.heartbeat import Heartbeat
from tests.node.supervisor.simulated.launcher import PID, exits, fails, idles, saves_on_request
from tests.node.supervisor.simulated.test_retries import SICK


def ignores_sigterm(process):
    process.heeds_sigterm = False
    yield from idles(process)


def assert_stops_at_once(node):
    launches, asked = len(node.launches), node.clock.monotonic()
    state = node.ask_to_stop().wait()
    assert (state.phase, state.reason, len(node.launches)) == ("stopped", "asked to stop", launches)
    assert node.clock.monotonic() - asked < 3


def test_during_preflight(alone):
    node = alone(exits())
    node.faults.append(SICK)
    assert_stops_at_once(node.run_for(20))


def test_during_setup(alone):
    assert_stops_at_once(alone(idles, setup=["set-up"]).until_launched())


def test_while_it_waits_for_a_peer(members):
    assert_stops_at_once(members([exits()], [exits()])[0].start().run_for(20))


def test_before_training(alone):
    node = alone(idles).until_launched()
    assert_stops_at_once(node)
    assert node.launches[0].got_sigterm


def test_in_the_pause_before_a_retry(alone):
    assert_stops_at_once(alone(fails(), retries=9).until_launched(6).run_for(1))


def test_while_it_waits_for_a_repair(alone):
    assert_stops_at_once(alone(fails("GPU is lost"), repairs=1).run_for(5))


def test_while_it_waits_for_the_others_to_finish(started):
    assert_stops_at_once(started([exits()], [idles])[0].run_for(20))


def test_during_training_the_ranks_are_asked_and_get_no_signal(alone):
    node = alone(saves_on_request).run_for(5)
    assert node.ask_to_stop().wait().reason == "asked to stop; saved at step 7"
    assert (node.launches[0].got_sigterm, node.webhook) == (False, [])


def test_a_job_that_ignores_it_is_killed_at_the_timeout(alone):
    node = alone(ignores_sigterm, stop_timeout=30).run_for(5)
    asked = node.clock.monotonic()
    assert node.ask_to_stop().wait().phase == "stopped"
    assert (int(node.launches[0].ended - asked), "did not stop in time" in node.output) == (30, True)


@pytest.mark.parametrize(("first", "phase"), [(False, "stopped"), (True, "interrupted")])
def test_whether_it_is_a_shutdown_is_settled_when_the_request_comes(alone, first, phase):
    node = alone(saves_on_request).run_for(5)
    node.shuts_down = first
    node.ask_to_stop().run_for(1).shuts_down = not first
    assert node.wait().phase == phase


@pytest.mark.parametrize(
    ("seconds", "ended"), [(1, "finished: "), (600, "stopped: asked to stop; steps 5 to 9 were not saved")]
)
def test_a_script_may_finish_whose_last_steps_are_in_no_checkpoint(alone, seconds, ended):
    def script(process):
        process.seal(4)
        process.channel.sign_in(PID, "outside")
        yield 3
        process.channel.send(Heartbeat("trained", step=9))
        yield 1 + seconds

    state = alone(script, stop_timeout=3).run_for(4).ask_to_stop().wait()
    assert f"{state.phase}: {state.reason}" == ended
