"""Marks the weights that from_pretrained() has loaded, as transformers itself does from 5.0 on."""

import functools
from typing import Any

import transformers

from hostprep.runtime.versions import release_of


def hook_from_pretrained(module: Any) -> None:
    if release_of(transformers.__version__) >= (5, 0):
        return
    original = vars(module.PreTrainedModel)["from_pretrained"].__func__

    def load(model_class: type, /, *positional: Any, output_loading_info: bool = False, **named: Any) -> Any:
        model, info = original(model_class, *positional, output_loading_info=True, **named)
        keys = [key for kind in ("missing_keys", "mismatched_keys") for key in (info or {}).get(kind, ())]
        drawn = {key if isinstance(key, str) else key[0] for key in keys}
        for name, weight in model.named_parameters():
            if name not in drawn:
                weight._is_hf_initialized = True
        return (model, info) if output_loading_info else model

    functools.update_wrapper(load, original)
    module.PreTrainedModel.from_pretrained = classmethod(load)
