"""A model's modules as transformers builds them on the meta device, where weights take no memory."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from hostprep.runtime.recipe.layers import expert_blocks, linear_layers


@dataclass(frozen=True)
class Skeleton:
    modules: list[tuple[str, int, int]]  # path, own parameters, and a linear layer's inputs plus outputs
    expert_blocks: list[tuple[int, int, int]]  # experts, their parameters, and those of the whole block
    sizes: dict[str, Any]  # the text model's configuration, with the usual names filled in


_USUAL_NAMES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size")


def skeleton_of(config: dict[str, Any]) -> Skeleton:
    """Runs transformers' own code only, never a repository's."""
    transformers.logging.set_verbosity_error()
    plain = {key: value for key, value in config.items() if key not in ("auto_map", "quantization_config")}
    if plain["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(f"version {transformers.__version__} does not know it")
    with tempfile.TemporaryDirectory() as folder:  # only a file has its special floats decoded
        Path(folder, "config.json").write_text(json.dumps(plain))
        settings = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if type(settings) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError("it is not a causal language model")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=False)
    own: dict[str, int] = {}
    for name, weight in model.named_parameters():
        path = name.rpartition(".")[0]
        own[path] = own.get(path, 0) + weight.numel()
    edges = {path: sum(layer.weight.shape) for path, layer in linear_layers(model).items()}
    text = settings.get_text_config()
    blocks = [(_count(block.experts), _size(block.experts), _size(block)) for block in expert_blocks(model)]
    return Skeleton(
        [(path, size, edges.get(path, 0)) for path, size in own.items()],
        [block for block in blocks if block[0]],
        text.to_dict() | {name: getattr(text, name, None) for name in _USUAL_NAMES},
    )


def _count(experts: Any) -> int:
    """0 where the module is not simply the experts, stacked or in a list."""
    for stacked in (weight for weight in experts.parameters(recurse=False) if weight.ndim == 3):
        return int(stacked.shape[0])
    return len(list(experts.children())) if len(set(map(type, experts.children()))) == 1 else 0


def _size(module: Any) -> int:
    return sum(weight.numel() for weight in module.parameters())
