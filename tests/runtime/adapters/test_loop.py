"""The example of a loop of one's own, which is also the test of its API."""

import re
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.channel import Channel
from hostprep.protocol.checkpoint_folder import steps_in
from tests.node.supervisor.harness import wait_for
from tests.runtime.runs import make_spec, resumed_steps, slow, weights

pytestmark = pytest.mark.training

EXAMPLE = str(Path(__file__).parents[3] / "examples/custom-loop/train.py")


def example(root, deepspeed, pause=0, **settings):
    arguments = ["--steps", "45", "--pause", str(pause)]
    spec = make_spec(root, deepspeed, script=EXAMPLE, args=arguments, launcher="torchrun", **settings)
    # The preset sizes these by a transformers model's configuration.
    sizes = r'("(?:reduce_bucket|stage3_p)\w+": )"auto"'
    return replace(spec, files={name: re.sub(sizes, r"\g<1>10", text) for name, text in spec.files.items()})


def wait_for_step(run, step):
    channel = Channel(Path(run.spec.state_dir))
    wait_for(
        lambda: ((heartbeat := channel.receive()) and (heartbeat.step or 0) >= step) or run.process.poll(),
        200,
    )
    assert run.process.poll() is None, run.output
    return channel


@pytest.mark.parametrize(
    ("deepspeed", "processes"), [(None, 1), slow(None, 2), slow("zero2", 2), slow("zero3", 2)]
)
def test_a_stop_and_a_kill_change_nothing(tmp_path, supervisors, deepspeed, processes):
    calm = supervisors.start(example(tmp_path / "calm", deepspeed, processes=processes)).wait()
    spec = example(tmp_path, deepspeed, pause=0.06, processes=processes)
    stopped = supervisors.start(spec)
    wait_for_step(stopped, 2)
    step = int(re.search(r"saved at step (\d+)", stopped.stop().state.reason)[1])

    run = supervisors.start(spec)
    psutil.Process(max(wait_for_step(run, step + 14).ranks())).kill()
    run.wait()

    assert resumed_steps(run)[0] == step
    assert resumed_steps(run)[1] > step
    assert (steps_in(tmp_path / "out"), weights(run)) == ([30, 40, 45], weights(calm))


@pytest.mark.full
@pytest.mark.parametrize("deepspeed", [None, "zero2"])
def test_two_nodes_without_a_shared_folder(tmp_path, supervisors, deepspeed):
    calm = supervisors.start(example(tmp_path / "calm", deepspeed)).wait()
    port = free_port()
    first, second = (
        supervisors.start(example(tmp_path / str(node), deepspeed, 0.06, processes=1, node=node, port=port))
        for node in (0, 1)
    )
    psutil.Process(max(wait_for_step(second, 14).ranks())).kill()
    assert resumed_steps(first.wait()) == resumed_steps(second.wait())
    assert resumed_steps(first)
    assert weights(first) == weights(calm)
