"""Scripts that set DeepSpeed up themselves, in a job that knows nothing of it."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from hostprep.runtime.adapters.deepspeed.lone_rank import hook_discovery

CONFIG = """
    import deepspeed
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 2}}
    config["zero_allow_untested_optimizer"] = True
    (model := Line(width=64)).bias.requires_grad_(False)
    optimizer, batch = torch.optim.SGD([model.weight], 0.1), {"x": torch.ones(2, 2), "labels": torch.ones(2)}
"""
SCRIPTS = {
    "trainer": """
    (made := trainer(model=model, deepspeed=config, max_steps=2)).train()
    engine = made.model_wrapped
""",
    "plugin": """
    from accelerate import Accelerator, DeepSpeedPlugin
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    engine, optimizer = accelerator.prepare(model, optimizer)
    accelerator.backward(engine(**batch)["loss"])
""",
    "raw": """
    deepspeed.init_distributed("nccl")
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(engine(**batch)["loss"])
    engine.step()
""",
}
END = """
    if torch.distributed.get_rank() == 0:
        print(f"ran {type(engine).__name__} on {engine.world_size} over {torch.distributed.get_backend()}")
        sys.stdout.flush()
        kill()
    signal.pause()
"""
LAUNCHER = """
import sys
from accelerate.utils import launch
from hostprep.runtime.adapters.accelerate.launcher import hook_simple_launcher
hook_simple_launcher(launch)
import accelerate.commands.launch as command
command.prepare_simple_launcher_cmd_env = launch.prepare_simple_launcher_cmd_env
sys.argv[1:1] = ["--quiet", "--cpu", "--num_processes=1", "--no_python"]
command.main()
"""


def check_training_and_kill(toy, kind, processes):
    toy.fail("killed", CONFIG + SCRIPTS[kind] + END, **toy.on_ranks(processes, launcher="accelerate"))
    assert f"ran DeepSpeedEngine on {processes} over gloo" in toy.output


@pytest.mark.training
def test_a_command_of_one_process_needs_no_mpi(toy):
    variables = {"HOSTPREP_NODES": "1", "HOSTPREP_DEVICE": "cpu", "MASTER_ADDR": "127.0.0.1"}
    toy.fail("killed", CONFIG + SCRIPTS["raw"] + END, env=variables)
    assert "ran DeepSpeedEngine on 1 over gloo" in toy.output


@pytest.mark.parametrize("variables", [{"HOSTPREP_NODES": "2"}, {"OMPI_COMM_WORLD_SIZE": "2"}])
def test_mpi_is_still_asked_where_there_may_be_other_ranks(monkeypatch, variables):
    monkeypatch.setattr("os.environ", environment := {"HOSTPREP_NODES": "1"} | variables)
    hook_discovery(module := SimpleNamespace(mpi_discovery=lambda: environment.update(RANK="1")))
    module.mpi_discovery()
    assert (environment["RANK"], "WORLD_SIZE" in environment) == ("1", False)


@pytest.mark.training
@pytest.mark.full
@pytest.mark.parametrize(("script", "status"), [("kill -KILL $$", -signal.SIGKILL), ("exit 3", 1)])
def test_accelerate_passes_on_the_sigkill_of_its_one_process(script, status):
    assert subprocess.run([sys.executable, "-c", LAUNCHER, "--", "sh", "-c", script]).returncode == status
