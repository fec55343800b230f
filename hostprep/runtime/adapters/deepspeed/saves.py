"""A DeepSpeed loop's own steps and saves."""

from typing import Any

from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.adapters.torch.saves import as_one_save
from hostprep.runtime.adapters.torch.steps import step_counter, without_counting


def hook_engine(module: Any) -> None:
    patch(module.DeepSpeedEngine, "save_checkpoint")(as_one_save)
    patch(module.DeepSpeedEngine, "_configure_optimizer")(without_counting)

    # The pipeline engine calls it too, and never calls step().
    @patch(module.DeepSpeedEngine, "_take_model_step")
    def take_step(original: Any, engine: Any, *positional: Any, **named: Any) -> Any:
        """ZeRO steps its optimizer once for each part of the weights."""
        result = without_counting(original, engine, *positional, **named)
        step_counter().see(id(engine), engine.optimizer, lambda: engine.global_steps)
        return result
