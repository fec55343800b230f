import pytest

from hostprep.protocol.heartbeat import Heartbeat
from tests.node.supervisor.simulated.launcher import PID, exits, idles

DEADLINES = {"start": 20, "step": 10, "save": None}


def stuck_in(activity):
    def command(process):
        process.channel.send(Heartbeat("training", activity=activity))
        yield from idles(process)

    return command


def stuck_while_loading(process):
    process.channel.sign_in(PID, "outside")
    yield from idles(process)


@pytest.mark.parametrize(
    ("command", "seconds", "reason"),
    [
        (stuck_in("step"), 10, "in a step for 10 s (deadlines.step)"),
        (stuck_in("save"), 15, "in a save for 15 s (deadlines.save)"),
        (stuck_while_loading, 20, "while loading or evaluating for 20 s (deadlines.start)"),
        (idles, 25, "without any output for 25 s (deadlines.start)"),
    ],
)
def test_each_activity_has_its_own_deadline(alone, command, seconds, reason):
    node = alone(command, deadlines=DEADLINES | {"save": 15, "silence": 25}, retries=0)
    assert (node.wait().cause, node.state.reason) == ("hang", f"it hung {reason}")
    assert int(node.launches[0].ended - node.launches[0].began) == seconds
    assert "the ranks' stacks" in node.output


@pytest.mark.parametrize(
    ("activity", "sign", "is_life"),
    [("step", "batch", True), ("step", "output", False), ("start", "output", True), ("save", None, True)],
)
def test_what_counts_as_life(alone, activity, sign, is_life):
    def command(process):
        for count in range(6):
            process.channel.send(
                Heartbeat("training", activity=activity, beats=count if sign == "batch" else 0)
            )
            process.say("chatter" if sign == "output" else "")
            yield 5

    node = alone(command, deadlines=DEADLINES, retries=0)
    assert node.wait().phase == ("finished" if is_life else "failed")
    assert ("it hung" in node.output) is not is_life


def test_a_job_without_heartbeats_is_never_taken_for_hung(alone):
    assert alone(exits(after=30), deadlines=DEADLINES).wait().phase == "finished"


def test_a_hang_on_one_node_has_all_dump_their_stacks_before_any_is_killed(started):
    first, second = started([stuck_in("save")], [stuck_in("step")], deadlines=DEADLINES, retries=0)
    first.until(lambda: "the ranks' stacks" in first.output)
    assert second.launches[0].status is None
    assert [node.wait().cause for node in (first, second)] == ["hang", "hang"]
    assert first.state.reason == "on b, it hung in a step for 10 s (deadlines.step)"


@pytest.mark.parametrize("hung", [0, 1])
def test_a_hang_ends_one_attempt_on_each_node_and_not_the_next_too(started, hung):
    commands = [[stuck_in("step" if rank == hung else "save"), exits(after=5)] for rank in (0, 1)]
    nodes = started(*commands, deadlines=DEADLINES, retries=1)
    assert [(node.wait().phase, node.causes) for node in nodes] == [("finished", ["hang"])] * 2
