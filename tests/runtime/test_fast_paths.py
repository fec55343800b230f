"""Background saves and standby ranks change nothing: each run ends with the weights of a plain one."""

import re
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.runtime.runs import ARGS, SCRIPT, make_spec, resumed_steps, slow, weights

pytestmark = pytest.mark.training

LIGHTNING = str(Path(__file__).parent / "adapters/lightning/script.py")
WARM, COLD = {"AWAIT_STANDBY": "1"}, {}


def with_write_faults(folder, library):
    """A script that begins with its library, as users' do."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("write_faults.py"), folder)
    (folder / "faulty.py").write_text(f"{library}\nimport write_faults\nwrite_faults.run()\n")
    return "faulty.py"


def run_on(supervisors, root, kind, faults=None, python=sys.executable, **settings):
    is_lightning = kind == "lightning"
    script, args = (LIGHTNING, ["--width", "4096"]) if is_lightning else (SCRIPT, ARGS)
    settings |= {"script": script, "target": script, "args": args, "python": python, "retries": 1}
    if faults:
        library = "import lightning.pytorch" if is_lightning else "from transformers import Trainer"
        settings["script"] = with_write_faults(root / "work", library)
    spec = make_spec(root, kind if kind.startswith("zero") else None, faults, **settings)
    return supervisors.start(spec).wait()


def plain_run(supervisors, root, kind, **settings):
    return run_on(supervisors, root, kind, checkpoints={"background": False}, standby=False, **settings)


def loaded_without_hostprep(kind, out):
    """The weights of step 16, through the framework's own loader."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
    from transformers import LlamaForCausalLM

    from tests.runtime.adapters.lightning.script import Regression

    if kind == "lightning":
        (own,) = out.glob("lightning_logs/*/checkpoints/*step=16.ckpt")
        assert own.samefile(out / "checkpoint-16/model.ckpt")
        return Regression.load_from_checkpoint(own).state_dict(), torch.load(own)["optimizer_states"][0][
            "state"
        ]
    checkpoint = out / "checkpoint-16"
    if kind == "ddp":
        return LlamaForCausalLM.from_pretrained(checkpoint).state_dict(), torch.load(
            checkpoint / "optimizer.pt"
        )["state"]
    return load_file(checkpoint / "model.safetensors"), dict(
        get_fp32_state_dict_from_zero_checkpoint(checkpoint)
    )


@pytest.mark.parametrize(
    ("kind", "restarts"),
    [("ddp", [WARM]), *(slow(kind, [WARM, COLD]) for kind in ("ddp", "zero2", "zero3", "lightning"))],
)
def test_a_kill_during_a_background_write_and_weights_that_change_before_it(
    tmp_path, supervisors, kind, restarts
):
    plain = plain_run(supervisors, tmp_path / "plain", kind)
    for restart in restarts:
        root = tmp_path / ("warm" if restart else "cold")
        run = run_on(supervisors, root, kind, {"KILL_IN_WRITE": "12", **restart}, standby=bool(restart))
        assert (resumed_steps(run), weights(run)) == ([8], weights(plain))
        assert ("hostprep: warm start, with torch" in run.output) == bool(restart)
        assert {"4", "8", "12", "16"} == set(re.findall(r"of step (\d+) after the next step", run.output))
        loaded = (loaded_without_hostprep(kind, folder / "out") for folder in (root, tmp_path / "plain"))
        torch.testing.assert_close(*loaded, rtol=0, atol=0)
        state = run.state
        assert (
            min(state.step_seconds, state.repeated_seconds, state.saving_seconds, state.starting_seconds) > 0
        )


@pytest.mark.full
@pytest.mark.parametrize("kind", ["ddp", "zero2", "zero3", "lightning"])
def test_a_warm_restart_from_a_blocking_save(tmp_path, supervisors, kind):
    plain = plain_run(supervisors, tmp_path / "plain", kind)
    faults = {"KILL_AFTER_SEAL": "8", **WARM}
    run = run_on(supervisors, tmp_path / "warm", kind, faults, checkpoints={"background": False})
    assert "hostprep: warm start" in run.output
    assert "after the next step" not in run.output
    assert (resumed_steps(run), weights(run)) == ([8], weights(plain))
