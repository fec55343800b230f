"""Several nodes, each with its own state and retries."""

import signal

import pytest

from hostprep.protocol.heartbeat import Heartbeat
from tests.node.supervisor.simulated.launcher import exits, fails, idles
from tests.node.supervisor.simulated.test_retries import SICK

TIMES_OUT = fails("Watchdog caught collective operation timeout", after=1)


def launches(nodes):
    return [len(node.launches) for node in nodes]


def test_all_launch_together_once_the_last_is_ready(members):
    first, second, third = nodes = members([exits()], [exits()], [exits()])
    second.faults.append(SICK)
    first.start(), second.start()
    assert first.until_waiting().reason == (
        "waiting for b, which is not ready (a GPU has errors (gpu.ecc)); c, which is silent"
    )
    third.start().run_for(10)
    assert launches(nodes) == [0, 0, 0]
    second.faults.clear()
    assert [(node.wait().phase, node.state.restarts) for node in nodes] == [("finished", 0)] * 3
    began = [node.launches[0].began for node in nodes]
    assert max(began) - min(began) < 1


def test_the_webhook_hears_of_a_missing_node_after_two_minutes(members):
    first = members([exits()], [exits()])[0].start()
    assert first.run_for(119).webhook == []
    assert first.run_for(10).webhook == [("waiting", "peer")]


def test_one_nodes_stop_stops_all_with_its_cause(started):
    nodes = started([TIMES_OUT], [fails("CUDA out of memory", after=3)], [idles], retries=0)
    states = [node.wait() for node in nodes]
    assert [(state.phase, state.cause) for state in states] == [("failed", "gpu-out-of-memory")] * 3
    assert states[0].reason == states[2].reason == f"on b, {states[1].reason}"
    assert launches(nodes) == [1, 1, 1]
    assert [node.webhook for node in nodes] == [[], [("failed", "gpu-out-of-memory")], []]


def test_all_restart_together_and_only_the_node_at_fault_pays(started):
    nodes = started([TIMES_OUT, idles], [exits(-signal.SIGKILL), idles], [exits(), idles])
    assert [node.until_launched(2).causes for node in nodes] == [["killed"]] * 3
    assert [node.state.failures_in_a_row for node in nodes] == [0, 1, 0]


def test_a_timeout_that_no_node_can_explain_spends_retries(started):
    for node in started([TIMES_OUT], [TIMES_OUT]):
        assert (node.wait().phase, node.state.cause, len(node.launches)) == (
            "failed",
            "collective-timeout",
            2,
        )


@pytest.mark.parametrize("silent", [0, 1])
def test_a_silent_node_is_waited_for_at_no_cost(started, silent):
    nodes = started([idles, exits()], [idles, exits()], retries=0, deadlines={"peer": 20})
    nodes[silent].run_for(5).clock.is_frozen = True
    state = nodes[1 - silent].until_waiting()
    assert (state.cause, f"waiting for {'ab'[silent]}" in state.reason) == ("peer", True)
    nodes[silent].clock.is_frozen = False
    assert [(node.wait().phase, node.state.restarts) for node in nodes] == [("finished", 1)] * 2


def test_steps_that_go_on_prove_more_than_a_peers_silence(started):
    def trains(process):
        for count in range(100):
            process.channel.send(Heartbeat("training", activity="step", beats=count))
            yield 1

    first, second = started([trains], [idles], deadlines={"peer": 10})
    second.run_for(5).clock.is_frozen = True
    assert first.run_for(30).launches[0].status is None


def test_a_node_has_not_finished_until_all_have(started):
    first, second = nodes = started([idles, exits()], [exits()])
    assert second.run_for(20).state.phase == "running"
    first.ask_to_stop().wait()
    second.until(lambda: "attempt failed" in second.output)
    assert first.start().wait().phase == second.wait().phase == "finished"
    assert launches(nodes) == [2, 2]
    assert (first.webhook, second.webhook) == ([("finished", "")], [])


def test_a_node_that_goes_down_after_its_part_is_not_left_alone(started):
    first, second = started([exits(after=15), exits()], [exits()])
    second.run_for(5).kill()
    first.until_waiting()
    assert second.start().wait().phase == first.wait().phase == "finished"
