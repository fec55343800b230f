"""A user's own DeepSpeed configuration, and the contradictions in it."""

from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from hostprep.config.jsonfile import parse_json_object
from hostprep.config.textfile import read_text
from hostprep.errors import InputError
from hostprep.models.strategies import AUTO, Strategy

GLOBAL_BATCH, MICRO_BATCH, ACCUMULATION = BATCH_KEYS = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
)
_ZERO = "zero_optimization"
_OFFLOADS = ("offload_optimizer", "offload_param")
_PRECISIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
_IN_ZERO = ("stage", *_OFFLOADS)
_OLD_OFFLOADS = dict(zip(("cpu_offload", "cpu_offload_param"), _OFFLOADS, strict=True))


def section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := config.get(key), dict) else {}


@dataclass(frozen=True)
class DeepSpeedFile:
    source: str
    config: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> "DeepSpeedFile":
        return cls(str(path), _in_todays_spelling(parse_json_object(read_text(path), str(path)))).checked()

    @classmethod
    def from_accelerate(cls, source: str, accelerate: dict[str, Any]) -> "DeepSpeedFile":
        """What accelerate makes of the settings in its own file."""
        own, precision = section(accelerate, "deepspeed_config"), accelerate.get("mixed_precision")
        zero = {"stage": own.get("zero_stage", 2)}
        for name in _OFFLOADS:
            if (device := own.get(f"{name}_device") or "none") != "none":
                zero[name] = {"device": device, "nvme_path": own.get(f"{name}_nvme_path")}
        config: dict[str, Any] = dict.fromkeys(BATCH_KEYS, AUTO) | {_ZERO: zero}
        config |= {key: own.get(key) or AUTO for key in (ACCUMULATION, "gradient_clipping")}
        config |= {name: {"enabled": precision == name if precision else AUTO} for name in ("bf16", "fp16")}
        return cls(source, config).checked()

    @property
    def strategy(self) -> Strategy:
        stage = section(self.config, _ZERO).get("stage", 0)
        offloads = map(self._offloads, _OFFLOADS)
        return Strategy(Path(self.source).name, 2 if stage == AUTO else stage, *offloads)

    @property
    def uses_nvme(self) -> bool:
        return any(self._offload(name).get("device") == "nvme" for name in _OFFLOADS)

    @property
    def precisions(self) -> list[str]:
        """Those that it leaves open. DeepSpeed takes a missing section for one that is switched off."""
        present = (key for key in _PRECISIONS if key in self.config)
        told = {_PRECISIONS[key]: section(self.config, key).get("enabled") for key in present}
        fixed = [name for name, enabled in told.items() if enabled and enabled != AUTO]
        return fixed or [name for name in ("bf16", "fp16") if told.get(name) == AUTO] + ["fp32"]

    def number(self, key: str) -> int | None:
        """None where the Trainer fills it in."""
        value = self.config.get(key)
        return None if value in (None, AUTO) else int(value)

    def checked(self) -> "DeepSpeedFile":
        self._check_names()
        for key in BATCH_KEYS:
            value = self.config.get(key)
            is_count = isinstance(value, int | float) and value is not True and value >= 1 and value % 1 == 0
            if value not in (None, AUTO) and not is_count:
                self._refuse(f'{key} is {value!r}; it takes a whole number above 0, or "auto"')
        for key in (_ZERO, *_PRECISIONS):
            if not isinstance(self.config.get(key, {}), dict):
                self._refuse(f"{key} takes an object, in braces")
        for key in _PRECISIONS:
            if (enabled := section(self.config, key).get("enabled")) not in (None, True, False, AUTO):
                self._refuse(f'{key}.enabled is {enabled!r}; it takes true or false, unquoted, or "auto"')
        if {"bf16", "fp16"} == set(self.precisions):
            self._refuse("both bf16 and fp16 are enabled", 'Enable one, or set both to "auto".')
        self._check_zero()
        return self

    def check_batch(self, world_size: int) -> None:
        whole, micro, steps = map(self.number, BATCH_KEYS)
        if whole is None or any(key in self.config for key in ("sequence_parallel_size", "tensor_parallel")):
            return
        product = world_size * (micro or 1) * (steps or 1)
        if whole != product if micro and steps else whole % product:
            factors = [f"{key} {n}" for key, n in ((MICRO_BATCH, micro), (ACCUMULATION, steps)) if n]
            self._refuse(
                f"{GLOBAL_BATCH} is {whole}, and {' x '.join([*factors, f'a world size of {world_size}'])} "
                + (f"is {product}" if micro and steps else "does not divide it"),
                f'Set {GLOBAL_BATCH} to "auto", which suits any number of GPUs.',
            )

    def _check_names(self) -> None:
        zero, outside = section(self.config, _ZERO), (_ZERO, *BATCH_KEYS)
        for keys, known in ((self.config, outside), (zero, _IN_ZERO)):
            lacking = [name for name in known if name not in keys]
            for key in (key for key in keys if key not in known):
                # DeepSpeed passes over keys of the user's own, which may be like one that is there as well.
                if meant := get_close_matches(key, known, 1, 0.9) or get_close_matches(key, lacking, 1, 0.75):
                    self._refuse(f"DeepSpeed does not know {key!r}", f"Did you mean {meant[0]!r}?")
        for key in (key for key in _IN_ZERO if key in self.config):
            self._refuse(f"DeepSpeed would ignore {key!r} here", f"It belongs inside {_ZERO}.")
        for key in (key for key in (*BATCH_KEYS, *_PRECISIONS) if key in zero):
            self._refuse(f"{key!r} is inside {_ZERO}", "It belongs at the top.")
        for old in _OLD_OFFLOADS.keys() & zero.keys():
            self._refuse(f"{_ZERO} has both {old} and {_OLD_OFFLOADS[old]}", f"Remove {old}.")

    def _check_zero(self) -> None:
        stage = section(self.config, _ZERO).get("stage", 0)
        if stage != AUTO and (type(stage) is not int or not 0 <= stage <= 3):
            self._refuse(f"{_ZERO}.stage is {stage!r}; the stages are 0, 1, 2 and 3")
        for name, least in zip(_OFFLOADS, (1, 3), strict=True):
            offload = self._offload(name)
            if offload.get("device", "none") not in ("none", "cpu", "nvme", AUTO):
                self._refuse(f"{name}.device is {offload['device']!r}; the devices are none, cpu and nvme")
            needed = 3 if offload.get("device") == "nvme" else least
            if self._offloads(name) and stage != AUTO and stage < needed:
                self._refuse(
                    f"{name} to {offload['device']} needs stage {needed}, and the stage is {stage}",
                    f"Raise the stage, or remove {name}.",
                )
            if offload.get("device") == "nvme" and not offload.get("nvme_path"):
                self._refuse(f"{name} goes to nvme, and has no nvme_path")

    def _offload(self, name: str) -> dict[str, Any]:
        return section(section(self.config, _ZERO), name)

    def _offloads(self, name: str) -> bool:
        return self._offload(name).get("device") in ("cpu", "nvme")

    def _refuse(self, problem: str, remedy: str = "") -> NoReturn:
        raise InputError(f"{self.source}: {problem}", remedy)


def _in_todays_spelling(config: dict[str, Any]) -> dict[str, Any]:
    """DeepSpeed still reads the old keys, but transformers and accelerate do not."""
    if isinstance(found := config.get(_ZERO), bool):
        return config | {_ZERO: {"stage": int(found)}}
    if not isinstance(found, dict):
        return config
    zero = {key.replace("gather_fp16", "gather_16bit"): value for key, value in found.items()}
    for old, new in _OLD_OFFLOADS.items():
        if not zero.get(old):
            zero.pop(old, None)
        elif new not in zero:
            del zero[old]
            zero[new] = {"device": "cpu"}
    return config | {_ZERO: zero}
