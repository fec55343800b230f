"""The kinds of module in a transformers model that training treats specially."""

import re
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from hostprep.runtime.recipe.targets import NOT_TEXT


def linear_layers(model: Any) -> dict[str, Any]:
    """Those that text passes through, without the head."""
    head = model.get_output_embeddings()
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D)
        and module is not head
        and not re.fullmatch(NOT_TEXT, path)
    }


def expert_blocks(model: Any) -> list[Any]:
    """The modules that route tokens to experts."""
    return [
        module for module in model.modules() if isinstance(getattr(module, "experts", None), torch.nn.Module)
    ]
