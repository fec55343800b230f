"""From a hub id, a folder or a config.json to a model. Nothing but the configuration is read."""

import importlib.util
import logging
import re
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostprep.config.jsonfile import parse_json_object
from hostprep.config.textfile import read_text, suggest_file
from hostprep.errors import InputError
from hostprep.models.families import EXPERT_COUNTS, FAMILIES, Sizes, UnclearError
from hostprep.models.model import Experts, Model, ModelPart
from hostprep.protocol.recipe_settings import quantization_of

CONFIG = "config.json"
HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)


def read_model(name: str, revision: str | None = None) -> Model:
    path = Path(name).expanduser()
    if not path.exists() and HUB_ID.fullmatch(name):
        return hub_model(name, revision)
    if path.is_dir() and not (path / CONFIG).exists():
        is_adapter = (path / "adapter_config.json").exists()
        remedy = "It is an adapter; name its base model." if is_adapter else suggest_file(path / CONFIG)
        raise InputError(f"{path} has no {CONFIG}", remedy)
    path = path / CONFIG if path.is_dir() else path
    return parse_model(read_text(path), str(path))


def hub_model(
    name: str,
    revision: str | None,
    token: str | None = None,
    endpoint: str | None = None,
    prefer_cache: bool = False,
) -> Model:
    from huggingface_hub import errors, hf_hub_download

    # Its advice about tokens and its retries would come between the lines of a report.
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    where: dict[str, Any] = {"revision": revision, "token": token, "endpoint": endpoint}
    if prefer_cache:
        with suppress(OSError, ValueError):
            return read_model(hf_hub_download(name, CONFIG, local_files_only=True, **where))
    try:
        return parse_model(read_text(Path(hf_hub_download(name, CONFIG, **where))), name)
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated", "Accept its terms on the hub, and export HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        remedy = "Check the name. A private model needs HF_TOKEN."
        raise InputError(f"{name} is neither a path here nor a model on the hub", remedy) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}") from None
    except InputError:
        raise
    except Exception as error:  # it passes on those of its HTTP client, which differs by version
        reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise InputError(
            f"{name} is no path here, and the hub did not give its {CONFIG}: {reason}",
            f"Check the name and the connection, or name a copy of its {CONFIG}.",
        ) from None


def parse_model(text: str, source: str) -> Model:
    config = parse_json_object(text, source)
    family = config.get("model_type")
    if not isinstance(family, str):
        raise InputError(f"{source} has no model_type", "It is not a transformers model's configuration.")
    build = FAMILIES.get(family)
    try:
        model = build(Sizes(family, config)) if build else _ask_transformers(config, source)
    except UnclearError as error:
        raise InputError(f"{source} cannot be counted: {error}") from None
    return replace(model, quantization=quantization_of(config))


def _ask_transformers(config: dict[str, Any], source: str) -> Model:
    family = config["model_type"]
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        raise InputError(
            f"{source} is a {family} model, which hostprep cannot count by itself",
            f"Install torch and transformers beside it, and it asks them. It knows {', '.join(FAMILIES)}.",
        )
    from hostprep.runtime.recipe.meta_device import skeleton_of

    try:
        skeleton = skeleton_of(config)
    except Exception as error:  # each architecture has its own ways to reject a configuration
        reason = textwrap.shorten(str(error), 300, placeholder=" ...")
        raise InputError(f"{source}: transformers cannot build this {family} model: {reason}") from None
    size = Sizes(family, skeleton.sizes)
    hidden, layers = size("hidden_size"), size("num_hidden_layers")
    parts = [ModelPart(path, own, 1, edges) for path, own, edges in skeleton.modules]
    width = max((part.edges - hidden for part in parts if part.edges), default=4 * hidden)
    experts = None
    if skeleton.expert_blocks:
        count, routed, whole = max(skeleton.expert_blocks)
        chosen = size("num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k", default=count)
        experts = Experts(len(skeleton.expert_blocks), count, chosen, routed // (3 * count * hidden), whole)
        width = max(width, chosen * experts.width)
    caveat = f"transformers counted this {family} model. Its activations are estimated as if it were a Llama."
    if not experts and any(skeleton.sizes.get(key) not in (None, 0, 1) for key in EXPERT_COUNTS):
        caveat += " Its experts are of a kind that hostprep cannot tell apart, and are taken as dense layers."
    return Model(family, parts, layers, hidden, size("vocab_size"), hidden, width, experts, caveats=[caveat])
