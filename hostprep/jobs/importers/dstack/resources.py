"""From a task's `resources` to a job's `requires`. dstack asks for ranges, and hostprep for their least."""

import re
from collections.abc import Callable
from typing import Any

from hostprep.config.textfile import did_you_mean

Tell = Callable[[str, str], None]  # of a key that does not carry over, and why

_VENDORS = ("nvidia", "amd")
_OTHER_VENDORS = ("google", "tpu", "intel", "tenstorrent")
_ARCHITECTURES = ("x86", "arm")
_SIZES = {"memory": "memory", "shm_size": "shared_memory", "disk": "disk"}
_GPU_KEYS = ("vendor", "name", "count", "memory", "total_memory", "compute_capability")
_A_RANGE = re.compile(r"[\d.]+ *(?:[MGT]B)?|[\d.]* *(?:[MGT]B)? *\.\..*", re.IGNORECASE)


def requires_of(resources: dict[str, Any], tell: Tell) -> dict[str, Any]:
    """Raises ValueError for what dstack would not read either."""
    requires: dict[str, Any] = {}
    for key, value in resources.items():
        if value in (None, {}):
            continue
        if key == "gpu":
            requires |= _gpus(value, tell)
        elif key == "cpu":
            requires["cpus"] = _cpus(value, tell)
        elif key in _SIZES:
            size = value.get("size", value) if isinstance(value, dict) else value
            requires[_SIZES[key]] = _size(_least(size, key, tell))
        else:
            raise ValueError(f"unknown key {key!r}. {did_you_mean(key, [*_SIZES, 'gpu', 'cpu'])}".strip())
    return {key: value for key, value in requires.items() if value}


def _cpus(value: Any, tell: Tell) -> int:
    if isinstance(value, str):
        tokens = value.split(":")
        value = {"arch" if token.lower() in _ARCHITECTURES else "count": token for token in tokens}
    if isinstance(value, dict) and value.keys() <= {"arch", "count"}:
        if "arch" in value:
            tell("resources.cpu.arch", "it is not checked")
        value = value.get("count", "0")
    return _count(_least(value, "cpu", tell))


def _gpus(value: Any, tell: Tell) -> dict[str, Any]:
    gpu = _from_tokens(value) if isinstance(value, str) else value
    if not isinstance(gpu, dict) or gpu.keys() - set(_GPU_KEYS):
        raise ValueError(f"gpu takes a text such as H100:8, or the keys {', '.join(_GPU_KEYS)}")
    if (vendor := str(gpu.get("vendor", "")).lower()) not in ("", *_VENDORS):
        raise ValueError(f"hostprep runs on NVIDIA's and AMD's GPUs, and not on {vendor}")
    if "compute_capability" in gpu:
        tell("resources.gpu.compute_capability", "it is not checked; name the models in requires.gpu_names")
    if not (count := _count(_least(gpu.get("count", "1.."), "gpu.count", tell))):
        return {}
    names = gpu.get("name") or []
    return {
        "gpus": count,
        "gpu_vendor": vendor,
        "gpu_names": [name.strip() for name in names.split(",")] if isinstance(names, str) else names,
        "gpu_memory": _size(_least(gpu.get("memory", ""), "gpu.memory", tell)),
        "total_gpu_memory": _size(_least(gpu.get("total_memory", ""), "gpu.total_memory", tell)),
    }


def _from_tokens(text: str) -> dict[str, str]:
    gpu = {}
    for token in map(str.strip, text.split(":")):
        if token.lower() in (*_VENDORS, *_OTHER_VENDORS):
            key = "vendor"
        elif _A_RANGE.fullmatch(token):
            key = "memory" if re.search("[a-z]", token, re.IGNORECASE) else "count"
        else:
            key = "name"
        if key in gpu or not token:
            raise ValueError(f"cannot read gpu: {text!r}; write it like H100:80GB:8")
        gpu[key] = token
    return gpu


def _least(value: Any, key: str, tell: Tell) -> str:
    if isinstance(value, dict) and value.keys() <= {"min", "max"}:
        value = f"{value.get('min') or ''}..{value.get('max') or ''}"
    if not isinstance(value, str):
        raise ValueError(f"{key} takes an amount, or a range such as 2..8")
    least, _, most = (part.strip() for part in value.partition(".."))
    if most and most != least:
        tell(f"resources.{key}", f"its upper end, {most}, is not checked")
    return least


def _count(text: str) -> int:
    if not (text or "0").isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text or 0)


def _size(text: str) -> str:
    """dstack's units step by 1024, and a bare number is in GB."""
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([MGT])B)?", text or "0", re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a size such as 24GB")
    return f"{found[1]}{(found[2] or 'G').upper()}iB" if float(found[1]) else ""
