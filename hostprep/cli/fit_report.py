"""The answer of `model fit`, for people and for programs."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from hostprep.cli.terminal import out, say, styled
from hostprep.models.fit import Option, by_means_of, every_strategy, options_of, simplest, what_it_would_take
from hostprep.models.flags import Flag, flags_of
from hostprep.models.hardware import Hardware
from hostprep.models.memory import Workload, trained_parameters
from hostprep.models.model import Model
from hostprep.models.reading import CONFIG
from hostprep.models.strategies import DDP
from hostprep.protocol.recipe_settings import why_untrainable
from hostprep.wording import count_text, size_text

_TITLES = {"full": "Full fine-tuning", "lora": "LoRA", "qlora": "QLoRA"}
_COLUMNS = ("State", "Activations*", "GPU*", "Host*", "Checkpoint")
_LEGEND = (
    "* An estimate. State is weights, gradients and optimizer on each GPU; "
    "GPU adds activations and buffers.\n"
)


class FitReport:
    def __init__(
        self, name: str, revision: str | None, model: Model, hardware: Hardware, works: list[Workload]
    ) -> None:
        self._name, self._model, self._hardware, self._works = name, model, hardware, works
        self._revision = revision
        self._options = {
            work.method: options_of(model, work, hardware, every_strategy(work)) for work in works
        }
        every = [option for options in self._options.values() for option in options]
        self.best, self._for_recipe = simplest(every), simplest(filter(self._is_in_recipe, every))
        self._flags = [*self._recipe_limits(), *flags_of(model, works[0], hardware, list(self._options))]

    def _is_in_recipe(self, option: Option) -> bool:
        return option.strategy.in_recipe and not self._model.recipe_limit

    def _recipe_limits(self) -> Iterator[Flag]:
        for work in self._works:
            found = simplest(self._options[work.method])
            if found and not (found.strategy.in_recipe or self._model.recipe_limit):
                ways = "; or ".join(what_it_would_take(self._model, work, self._hardware))
                yield Flag(
                    "recipe-limit",
                    f"hostprep's recipe cannot run {_TITLES[work.method]} on these GPUs: it quantizes the "
                    f"whole model on each, and would take {ways}. PEFT's and Axolotl's FSDP-QLoRA shard the "
                    "model as they load it.",
                )

    def fields(self) -> dict[str, Any]:
        model, hardware, work = self._model, self._hardware, self._works[0]
        return {
            "model": self._name,
            "family": model.family,
            "parameters": model.parameters,
            "parameters_estimated": model.is_estimate,
            "active_parameters": model.active_parameters,
            "quantization": model.quantization,
            "hardware": {
                "nodes": hardware.nodes,
                "gpus": hardware.processes,
                "gpu": hardware.gpu,
                "gpu_memory": hardware.gpu_memory,
                "host_memory": hardware.host_memory,
            },
            "sequence_length": work.sequence_length,
            "batch_size": work.batch_size,
            "fits": self.best is not None,
            "methods": [self._method_fields(work) for work in self._works],
            "options": [
                _option_fields(option) | {"recipe": self._is_in_recipe(option)}
                for options in self._options.values()
                for option in options
            ],
            "job": self._job_lines() or None,
            "notes": [{"id": flag.id, "text": flag.text} for flag in self._flags],
        }

    def _method_fields(self, work: Workload) -> dict[str, Any]:
        found = simplest(self._options[work.method])
        ways = [] if found else what_it_would_take(self._model, work, self._hardware, every_strategy(work))
        return {
            "method": work.method,
            "trained_parameters": trained_parameters(self._model, work),
            "fits": found is not None,
            "strategy": found and found.strategy.name,
            "recipe": found is not None and self._is_in_recipe(found),
            "would_take": ways,
        }

    def print(self) -> None:
        model, work = self._model, self._works[0]
        active = f", {count_text(model.active_parameters)} of them active" if model.experts else ""
        total = f"{'about ' if model.is_estimate else ''}{count_text(model.parameters)}"
        say((self._name, "bold"), f": {model.family}, {total} parameters{active}")
        say(f"On {self._hardware}; {work.batch_size} x {work.sequence_length} tokens on each GPU.\n")
        out.print(self._table(), crop=False)
        say((_LEGEND, "dim"))
        for work in self._works:
            if found := simplest(self._options[work.method]):
                is_untrainable = why_untrainable(model.quantization, work.method)
                proviso = ", but not with these weights" if is_untrainable else ""
                if model.recipe_limit and found.strategy.in_recipe:
                    proviso = f" in a script of your own{proviso}"
                say((f"{_TITLES[work.method]} fits", "green"), f" {by_means_of(found)}{proviso}.")
            else:
                ways = "; or ".join(self._method_fields(work)["would_take"])
                say((f"{_TITLES[work.method]} does not fit.", "red"), f" It would take {ways}.", hang=2)
        if option := self._for_recipe or self.best:
            say(_fast_paths_text(option), hang=2)
        if self._flags:
            say()
        for flag in self._flags:
            say(("Note: ", "yellow"), flag.text, hang=6)
        if lines := self._job_lines():
            say("\nIn a job file:\n")
            say(lines.rstrip(), indent=4, wrap=False)

    def _table(self) -> Table:
        table = Table("", "Strategy", box=None, pad_edge=False, padding=(0, 1), collapse_padding=True)
        for title in _COLUMNS:
            table.add_column(title, justify="right", no_wrap=True)
        table.add_column("Fits", no_wrap=True)
        for method, options in self._options.items():
            for option in options:
                table.add_row(method if option is options[0] else "", option.strategy.name, *_cells(option))
        return table

    def _job_lines(self) -> str:
        if self._for_recipe is None:
            return ""
        work, strategy, path = self._for_recipe.work, self._for_recipe.strategy, Path(self._name).expanduser()
        name = str((path.parent if path.is_file() else path).absolute()) if path.exists() else self._name
        lines = [f"nodes: {self._hardware.nodes}"] if self._hardware.nodes > 1 else []
        if strategy is not DDP:
            lines.append(f"deepspeed: {strategy.name}")
        if why_untrainable(self._model.quantization, work.method) or (path.is_file() and path.name != CONFIG):
            name = "MODEL"
        shown = name if re.fullmatch(r"[\w./-]+", name) else json.dumps(name)
        lines += ["recipe:", f"  model: {shown}"]
        if self._revision and name == self._name:
            lines.append(f"  revision: {json.dumps(self._revision)}")
        if self._model.needs_own_code:
            lines.append("  trust_remote_code: true")
        lines += ["  data: train.jsonl", f"  method: {work.method}"]
        if work.method != "full":
            lines.append(f"  lora: {{rank: {work.lora_rank}}}")
        lines += [f"  sequence_length: {work.sequence_length}", f"  batch_size: {work.batch_size}"]
        if not work.gradient_checkpointing:
            lines.append("  gradient_checkpointing: false")
        return "\n".join(lines) + "\n"


def _option_fields(option: Option) -> dict[str, Any]:
    memory = option.memory
    return {
        "method": option.work.method,
        "strategy": option.strategy.name,
        "fits": option.fits,
        "lacks": option.lacks,
        "model_state": memory.model_state,
        "activations_estimate": memory.activations,
        "gpu_memory": memory.gpu,
        "host_memory": memory.host,
        "save_buffers": memory.save_buffers,
        "standby_memory": memory.standby,
        "room_for_fast_paths": option.has_room_for_fast_paths,
        "checkpoint_size": memory.checkpoint,
    }


def _fast_paths_text(option: Option) -> str:
    memory, what = option.memory, f"{_TITLES[option.work.method]} with {option.strategy.name}"
    told = (
        f"{what} takes {size_text(memory.save_buffers)} more of a host for background saves, "
        f"and up to {size_text(memory.standby)} for standby ranks"
    )
    lacking = "; the host lacks that, so expect saves that pause, or cold restarts"
    return told + ("" if option.has_room_for_fast_paths else lacking) + "."


def _cells(option: Option) -> list[Text]:
    memory, red = option.memory, dict.fromkeys(option.lacks, "red")
    return [
        styled(size_text(memory.model_state)),
        styled(size_text(memory.activations)),
        styled((size_text(memory.gpu), red.get("gpu", ""))),
        styled((size_text(memory.host), red.get("host", ""))),
        styled(size_text(memory.checkpoint)),
        styled(("yes", "green") if option.fits else ("no", "red")),
    ]
