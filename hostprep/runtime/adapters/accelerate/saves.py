"""An accelerate loop's own saves."""

from typing import Any

from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.adapters.torch.saves import as_one_save


def hook_save_state(module: Any) -> None:
    for name in ("save_state", "save_model"):
        patch(module.Accelerator, name)(as_one_save)
