"""Background saves and standby ranks on the card."""

from pathlib import Path

import pytest

from tests.gpu.test_resume import LIGHTNING, saved_from
from tests.runtime.runs import ARGS, FAULTY, SCRIPT, resumed_steps, weights

pytestmark = pytest.mark.gpu

SCRIPTS = {
    "trainer": ("from transformers import Trainer", Path(SCRIPT), ARGS, "optimizer.pt"),
    "lightning": ("import lightning.pytorch", LIGHTNING, ["--width", "4096"], "model.ckpt"),
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_a_warm_restart_after_a_kill_during_a_background_write(new_job, device, kind):
    library, script, args, file = SCRIPTS[kind]
    calm = new_job(script).start(script.name, *args)
    job = new_job(script, Path(FAULTY).with_name("write_faults.py"))
    (job.folder / "faulty.py").write_text(f"{library}\nimport write_faults\nwrite_faults.run()\n")
    faults = {"KILL_IN_WRITE": "12", "AWAIT_STANDBY": "1"}

    run = job.run(script="faulty.py", args=[script.name, *args], env=faults, retries=1).wait()

    assert "standbys have started CUDA: False" in run.output
    assert "hostprep: warm start, with torch" in run.output
    assert "of step 16 after the next step" in run.output
    assert saved_from(job.out / "checkpoint-16" / file) == device
    assert (resumed_steps(run), weights(run)) == ([8], weights(calm.wait()))
