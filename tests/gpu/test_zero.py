import pytest

from tests.runtime.runs import ARGS, FAULTY, SCRIPT, resumed_steps, weights

pytestmark = pytest.mark.gpu


def test_a_trainer_under_zero_resumes_after_a_kill(new_job, device):
    settings = {"script": "faulty.py", "args": ["train.py", *ARGS], "deepspeed": "zero3"}
    calm = new_job(SCRIPT, FAULTY).run(**settings, env={"FAULTS": ""}, retries=0).wait()
    killed = new_job(SCRIPT, FAULTY).run(**settings, env={"FAULTS": "kill:7"}, retries=1).wait()
    assert "DeepSpeedEngine, stage 3" in killed.output
    assert f"runs 1 rank on {device}" in killed.output
    assert (resumed_steps(killed), weights(killed)) == ([4], weights(calm))
