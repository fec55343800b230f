"""From the fields that nvidia-smi prints for a GPU to the card that the probe would have read.

Each pattern covers a field's path in the text and in the XML, across driver branches.
"""

import re
from collections.abc import Callable
from typing import Any

from hostprep.node.probe.gpu_health import Card

Fields = dict[str, str]  # by a path such as "temperature/gpu_temp"

_SICK = re.compile(r"\[?(Unknown Error|GPU is lost|GPU requires reset|ERR!)\]?")
_LACKING = re.compile(r"\[?(N/A|Not Supported|Requested functionality has been deprecated)\]?")
_REASON = r"clocks_(event|throttle)_reasons/(.*/|clocks_\w+?_reason_)?"
_SLOWDOWNS = {
    "hw_slowdown": "hardware",
    "hw_thermal_slowdown": "hardware thermal",
    "hw_power_brake_slowdown": "power brake",
    "sw_thermal_slowdown": "software thermal",
}


class _AbsentError(Exception):
    """The output does not have the field."""


class _Gpu:
    def __init__(self, fields: Fields) -> None:
        self._fields = fields

    def texts(self, pattern: str) -> list[str]:
        """Without those that the card does not have."""
        matches = re.compile(pattern).fullmatch
        found = [value for path, value in self._fields.items() if matches(path)]
        if not found:
            raise _AbsentError
        return [value for value in found if value and not _LACKING.fullmatch(value)]

    def text(self, pattern: str) -> str | None:
        return next(iter(self.texts(pattern)), None)

    def maybe(self, pattern: str) -> str | None:
        try:
            return self.text(pattern)
        except _AbsentError:
            return None

    def is_set(self, pattern: str) -> bool | None:
        return _truth(self.maybe(pattern))


def _truth(text: str | None) -> bool | None:
    if text not in (None, "Yes", "Active", "Enabled", "No", "Not Active", "Disabled"):
        raise ValueError(text)
    return None if text is None else text in ("Yes", "Active", "Enabled")


def _number(text: str | None) -> int | None:
    if text is None:
        return None
    if not (found := re.match(r"P?(-?\d{1,20})", text)):
        raise ValueError(text)
    return int(found[1])


def _sum(texts: list[str]) -> int:
    return sum(_number(text) or 0 for text in texts)


def _recovery(gpu: _Gpu) -> str | None:
    if action := gpu.maybe("gpu_recovery_action"):
        return action.lower()
    needs = [_truth(text) for text in gpu.texts("gpu_recovery_action|gpu_reset_status/.*")]
    return ("reset" if any(needs) else "none") if needs else None


def _ecc(gpu: _Gpu) -> dict[str, Any] | None:
    corrected = gpu.texts(r"ecc_errors/volatile/(.ram_correctable|single_bit/total)")
    uncorrected = gpu.texts(r"ecc_errors/volatile/(.ram_uncorrectable.*|double_bit/total)")
    is_lost = any(map(gpu.is_set, ("ecc_errors/.*sram_threshold_exceeded", "ecc_errors/unrepairable_memory")))
    found = {"corrected": _sum(corrected), "uncorrected": _sum(uncorrected), "is_beyond_repair": is_lost}
    return found if corrected or uncorrected else None


def _spares(gpu: _Gpu) -> dict[str, Any] | None:
    gpu.texts("remapped_rows.*|retired_pages.*")
    if (pending := gpu.is_set("remapped_rows/(remapped_row_)?pending")) is not None:
        return {
            "rows": _number(gpu.maybe("remapped_rows/(uncorrectable_error|remapped_row_unc)")),
            "pending": pending
            or any(gpu.is_set(f"ecc_errors/{part}_repair_pending") for part in ("channel", "tpc")),
            "failed": gpu.is_set("remapped_rows/.*failure.*"),
        }
    if gpu.maybe(pages := r"retired_pages/(\w+_bit_ecc|.*/retired_count)") is None:
        return None
    return {"pages": _sum(gpu.texts(pages)), "pending": gpu.is_set("retired_pages/pending.*")}


def _slowdown(gpu: _Gpu) -> list[str] | None:
    if gpu.text(f"{_REASON}hw_slowdown") is None:
        return None
    return [reason for name, reason in _SLOWDOWNS.items() if gpu.is_set(_REASON + name)]


def _temperature(gpu: _Gpu) -> dict[str, Any] | None:
    def degrees(pattern: str) -> int | None:
        return _number(gpu.maybe(f"temperature/({pattern})"))

    if (now := _number(gpu.text("temperature/gpu_(current_)?temp"))) is None:
        return None
    slowdown = degrees("gpu_slowdown_temp|gpu_temp_slow_threshold")
    most = degrees("gpu_max_operating_temp|gpu_temp_max_gpu_threshold")
    # Newer cards count down to their limit instead.
    if most is None and (margin := degrees(r"gpu_t\.limit_temp|gpu_temp_tlimit")) is not None:
        most = now + margin
        slowdown = most - (degrees(r"gpu_slowdown_t\.limit_temp|gpu_temp_slow_tlimit_threshold") or 0)
    memory = degrees("memory_(current_)?temp")
    memory_most = degrees("memory_max_operating_temp|gpu_temp_max_mem_threshold")
    return {"now": now, "slowdown": slowdown, "most": most, "memory": memory, "memory_most": memory_most}


def _pcie(gpu: _Gpu) -> dict[str, Any] | None:
    width, most = (_number(gpu.text(f"pci/.*link_widths?/{which}.*")) for which in ("current", "max"))
    found = {
        "width": width,
        "most_width": most,
        "replays": _number(gpu.maybe("pci/(replays_since_reset|replay_counter)")),
        "power_state": _number(gpu.maybe("performance_state")),
    }
    return found if width and most else None


def _fabric(gpu: _Gpu) -> dict[str, Any] | None:
    if (state := gpu.text("fabric/state")) is None:
        return None
    status = gpu.maybe("fabric/status") or "Success"
    summary, bandwidth, route = (
        gpu.maybe(f"fabric/health/{at}") for at in ("summary", "bandwidth", "route_unhealthy")
    )
    faults = ["unhealthy"] if summary == "Unhealthy" or route == "True" else []
    if bandwidth == "Degraded" or summary == "Limited Capacity":
        faults.append("degraded")
    return {"state": state.lower(), "problem": "" if status == "Success" else status, "faults": faults}


def _memory(gpu: _Gpu) -> dict[str, int] | None:
    size, bar = (_number(gpu.text(f"{kind}_memory_usage/total")) for kind in ("fb", "bar1"))
    return {"size": size * 2**20, "bar1": bar * 2**20} if size and bar else None


_SUBJECTS: dict[str, Callable[[_Gpu], Any]] = {
    "recovery": _recovery,
    "ecc": _ecc,
    "spares": _spares,
    "slowdown": _slowdown,
    "temperature": _temperature,
    "pcie": _pcie,
    "fabric": _fabric,
    "memory": _memory,
    "persistence": lambda gpu: _truth(gpu.text("persistence_mode")),
    "mig": lambda gpu: _truth(gpu.text("mig_mode/current.*")),
}


def card_of(index: int, address: str, fields: Fields) -> Card:
    gpu = _Gpu(fields)
    short = address.lower()[-len("0000:00:00.0") :] if ":" in address else None
    card = Card(index=index, name=gpu.maybe("product_name") or "", address=short, values={}, errors={})
    for subject, read in _SUBJECTS.items():
        try:
            card["values"][subject] = read(gpu)
        except _AbsentError:
            continue
        except ValueError as error:
            card["errors"][subject] = str(error)
    return card


def complaints_of(index: int, fields: Fields) -> list[str]:
    return [f"GPU {index}: {path} is {value}" for path, value in fields.items() if _SICK.fullmatch(value)][:3]
