"""A user's own accelerate configuration, read as accelerate itself would."""

import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from hostprep.config.textfile import read_text
from hostprep.config.yamlfile import parse_yaml
from hostprep.errors import InputError
from hostprep.jobs.file.schema import JobFile

_KINDS = ("NO", "MULTI_CPU", "MULTI_GPU", "DEEPSPEED", "FSDP", "MEGATRON_LM")


def read_accelerate_file(path: Path, settings: JobFile) -> dict[str, Any]:
    text = read_text(path)
    document = parse_yaml(text, str(path))  # for its messages and its limits
    if not isinstance(document.data, dict) or "distributed_type" not in document.data:
        raise InputError(f"{path} has no distributed_type", "`accelerate config` writes such a file.")
    kind, where = str(document.data["distributed_type"]).upper(), document.where(("distributed_type",))
    if kind not in _KINDS:
        raise InputError(f"{where}: hostprep cannot launch {kind}", f"It launches {', '.join(_KINDS)}.")
    if settings.deepspeed is not None and kind in ("FSDP", "MEGATRON_LM"):
        raise InputError(f"{where}: it asks for {kind}, and the job for DeepSpeed", "Leave one of them out.")
    reader = YAML(typ="safe", pure=True)
    reader.version = (1, 1)
    try:
        config = dict(json.loads(json.dumps(reader.load(text), default=str)))
    except (TypeError, ValueError, YAMLError) as error:
        raise InputError(f"{path}: {error}") from None
    if not isinstance(config.get("deepspeed_config") or {}, dict):
        raise InputError(f"{document.where(('deepspeed_config',))}: deepspeed_config takes keys and values")
    # YAML 1.1 reads a bare `no` as false.
    precision = {"mixed_precision": "no"} if config.get("mixed_precision") is False else {}
    return config | {"distributed_type": kind} | precision
