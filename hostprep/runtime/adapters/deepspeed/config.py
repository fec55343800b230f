"""Older releases of transformers and accelerate turn an `auto` into a fraction, which DeepSpeed refuses."""

from typing import Any

from hostprep.runtime.adapters.patching import patch

_KEY = "stage3_prefetch_bucket_size"


def hook_zero_config(module: Any) -> None:
    @patch(module, "get_zero_config")
    def read(original: Any, param_dict: dict[str, Any]) -> Any:
        zero = param_dict.get("zero_optimization")
        if isinstance(zero, dict) and isinstance(zero.get(_KEY), float):
            zero[_KEY] = int(zero[_KEY])
        return original(param_dict)
