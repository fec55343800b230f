import json

import pytest

from hostprep.errors import RefusalError
from hostprep.runtime.recipe.deepspeed_values import with_values_of

pytestmark = pytest.mark.training

FIXED = {"gradient_clipping": 0.5, "optimizer": {"params": {"lr": 1e-5, "betas": [0.8, 0.9], "eps": "auto"}}}


@pytest.fixture
def agreed(tmp_path):
    def run(config, **chosen):
        (tmp_path / "own.json").write_text(json.dumps(config))
        return with_values_of(str(tmp_path / "own.json"), chosen)

    return run


def test_the_trainer_takes_the_values_that_the_file_fixes(agreed):
    assert agreed(FIXED, seed=1) == {
        "seed": 1,
        "max_grad_norm": 0.5,
        "learning_rate": 1e-5,
        "adam_beta1": 0.8,
        "adam_beta2": 0.9,
    }


def test_what_would_fail_once_the_model_has_loaded_is_refused(agreed):
    with pytest.raises(RefusalError, match=r"params\.lr is 1e-05, and the job's learning_rate is 0\.1"):
        agreed(FIXED, learning_rate=0.1)
    with pytest.raises(RefusalError, match="overlap_com: Extra inputs"):
        agreed({"zero_optimization": {"stage": 2, "overlap_com": True}})
