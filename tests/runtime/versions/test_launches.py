"""Kill and resume under a real launcher, on one rank and on two."""

import json
from pathlib import Path

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.adapters import test_changed_ranks
from tests.runtime.runs import ENGINES, make_spec, resumed_steps, weights

pytestmark = [pytest.mark.training, pytest.mark.full]

LIGHTNING = str(Path(__file__).parents[1] / "adapters/lightning/script.py")
LOOP = """
    from accelerate import Accelerator
    from hostprep_loop import Loop
    accelerator, model = Accelerator(gradient_accumulation_steps=2), Line(width=64)
    model.bias.requires_grad_(False)  # ZeRO cannot load a group that is too small for each rank to get some
    optimizer = torch.optim.Adam([model.weight])
    loader = torch.utils.data.DataLoader(rows_of(range(32)), batch_size=2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with Loop(accelerator, steps=14, save_steps=5) as loop:
        for batch in loop.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(batch["x"] + torch.rand(2), batch["labels"])["loss"])
                optimizer.step(), optimizer.zero_grad()
            loop.advance(loss)
            if loop.step == {} and accelerator.is_main_process and once("kill"):
                wait_for_seals(OUT)
                kill()
    if accelerator.is_main_process:
        Path("weights.log").write_text(json.dumps(["a", accelerator.unwrap_model(model).weight.tolist()]))
"""


@pytest.fixture
def starter(tmp_path, supervisors, interpreter):
    def start(name, deepspeed, faults="", **settings):
        spec = make_spec(tmp_path / name, deepspeed, {"FAULTS": faults}, python=interpreter, **settings)
        return supervisors.start(spec)

    return start


@pytest.mark.parametrize(
    ("deepspeed", "processes"), [(None, 1), (None, 2), ("zero2", 1), ("zero2", 2), ("zero3", 2)]
)
def test_a_trainer_through_a_kill_in_a_save_and_a_stop(starter, tmp_path, deepspeed, processes):
    calm = starter("calm", deepspeed, processes=processes, retries=0).wait()
    first = starter("job", deepspeed, "kill-in-save:8 hold:10", processes=processes, retries=1)
    first.wait_for_output("holding until a stop").stop()
    last = starter("job", deepspeed, processes=processes, retries=0).wait()

    assert (resumed_steps(first), resumed_steps(last), weights(last)) == ([4], [10], weights(calm))
    assert "killed" in [each["cause"] for each in first.state.history]
    assert steps_in(tmp_path / "job/out") == [12, 16, 18]
    assert "hostprep: WARNING" not in last.output
    if deepspeed or processes > 1:
        assert f"{ENGINES[deepspeed]}, {processes} ranks" in last.output


@pytest.mark.parametrize("deepspeed", [None, "zero2"])
def test_a_trainer_on_two_nodes_that_share_no_folder(starter, deepspeed):
    calm, port = starter("calm", deepspeed, retries=0).wait(), free_port()
    nodes = [
        starter(str(node), deepspeed, faults, processes=1, node=node, port=port, retries=1)
        for node, faults in enumerate(["", "kill:10"])
    ]
    assert [resumed_steps(node.wait()) for node in nodes] == [[8], [8]]
    assert weights(nodes[0]) == weights(calm)
    assert "may not resume here" not in nodes[1].output


@pytest.mark.parametrize(("deepspeed", "processes"), [(None, 1), (None, 2), ("zero2", 2)])
def test_a_loop(toy, calm, deepspeed, processes):
    calm.finish(LOOP.format(None), **calm.on_ranks(processes, deepspeed))
    toy.finish(LOOP.format(12), retries=1, **toy.on_ranks(processes, deepspeed))
    assert (resumed_steps(toy), toy.weights["a"]) == ([10], calm.weights["a"])


def test_zero2_goes_on_with_another_number_of_ranks(toy):
    test_changed_ranks.test_each_row_is_seen_once_in_the_epoch_in_which_the_ranks_change(toy, "zero2", 1, 2)


@pytest.mark.parametrize("is_read_ahead", [True, False])
def test_ranks_meet_under_an_accelerate_file_of_the_users_own(
    tmp_path, supervisors, interpreter, is_read_ahead
):
    """hostprep cannot read one that only `setup` brings."""
    own = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU", "main_process_port": 1}
    own["num_processes"] = 8
    (work := tmp_path / "work").mkdir()
    (work / "own.json").write_text(json.dumps(own))
    (work / "meet.py").write_text(
        "import torch.distributed as ranks\nranks.init_process_group('gloo')\nranks.barrier()\n"
        "print(f'one of {ranks.get_world_size()}')\nranks.destroy_process_group()\n"
    )
    entry = {"script": None, "module": "meet", "args": [], "accelerate": "own.json", "retries": 0}
    spec = make_spec(
        tmp_path, None, accelerate_config=own if is_read_ahead else None, python=interpreter, **entry
    )
    assert supervisors.start(spec).wait().output.count("one of 2") == 2


@pytest.mark.parametrize("processes", [1, 2])
def test_lightning(tmp_path, supervisors, interpreter, processes):
    def run(name, kills):
        entry = {"script": LIGHTNING, "args": ["--devices", str(processes)], "retries": 1}
        spec = make_spec(tmp_path / name, None, processes=processes, python=interpreter, **entry)
        return supervisors.start(spec, env={"KILL_DURING_SAVE": kills}).wait()

    calm, killed = run("calm", ""), run("job", "8")
    assert (len(resumed_steps(killed)), weights(killed)) == (1, weights(calm))
