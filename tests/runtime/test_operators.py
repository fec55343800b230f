import pytest

from hostprep.jobs.launch.deepspeed_presets import builders, preset


@pytest.mark.parametrize(
    ("optimizer", "strategy", "on_gpus", "needed"),
    [
        ("Lion", "zero2", True, ["FusedLionBuilder"]),
        ("Lion", "zero2", False, []),
        ("Lion", "zero2-offload", True, ["CPULionBuilder"]),
        ("Lamb", "zero1", True, ["FusedLambBuilder"]),
        ("Adagrad", "zero2", True, []),
        ("Adagrad", "zero3-offload", True, ["CPUAdagradBuilder"]),
        ("SGD", "zero2-offload", True, []),
    ],
)
def test_deepspeeds_other_optimizers_are_built_beforehand_too(optimizer, strategy, on_gpus, needed):
    assert builders(preset(strategy) | {"optimizer": {"type": optimizer}}, on_gpus) == needed
