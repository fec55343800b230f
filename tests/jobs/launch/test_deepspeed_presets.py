import pytest

from hostprep.jobs.launch.deepspeed_presets import preset
from hostprep.models.strategies import PRESETS


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_the_stage_and_offload_that_its_name_says(name):
    zero = preset(name)["zero_optimization"]
    assert zero["stage"] == int(name[len("zero")])
    assert ("offload_optimizer" in zero) is name.endswith("-offload")
    assert ("offload_param" in zero) is (name == "zero3-offload")
    assert zero.get("stage3_gather_16bit_weights_on_model_save", False) is name.startswith("zero3")


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_leaves_batch_size_precision_and_optimizer_to_the_script(name):
    config = preset(name)
    assert config["train_micro_batch_size_per_gpu"] == config["gradient_accumulation_steps"] == "auto"
    assert config["train_batch_size"] == config["gradient_clipping"] == "auto"
    assert config["bf16"] == config["fp16"] == {"enabled": "auto"}
    assert not {"optimizer", "scheduler"} & set(config)
