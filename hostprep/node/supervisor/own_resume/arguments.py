"""A script's arguments: those that hand it a checkpoint, and those that tell one run from another."""

import contextlib
import re
import shlex
from pathlib import Path

from hostprep.protocol.job_spec import JobSpec
from hostprep.runtime.run.record import Difference

_SHELLS = ("sh", "bash", "dash", "zsh")
# Words in an option's name.
_OF_LOGGING_OR_SAVING = {
    *("log", "logs", "logging", "print", "verbose", "quiet", "progress", "tqdm"),
    *("report", "wandb", "tensorboard", "tracking", "eval", "evaluation", "evaluate"),
    *("save", "checkpointing", "workers", "compile", "port"),
}
_OF_THE_LENGTH = re.compile(r"((max|num|n|total|train|training)_)*(steps?|iters?|iterations|epochs?|updates)")
_OF_INTERVALS = re.compile(
    r"(ckpt|checkpoints?|val|valid|validation)_(\w+_)?(every|interval|freq|steps|limit)\w*"
    r"|sample_(every|interval|freq)\w*|keep(_(last|latest|checkpoints|ckpts)\w*)?"
)


def command_resuming_from(spec: JobSpec, checkpoint: Path) -> list[str]:
    values = {"checkpoint": str(checkpoint), "name": checkpoint.name}
    if spec.doubles_dollars:
        values = {name: value.replace("$", "$$") for name, value in values.items()}
    more = [
        re.sub(r"\{(checkpoint|name)\}", lambda found: values[found[1]], word) for word in spec.resume_args
    ]
    *program, line = spec.command
    # The words after a shell line reach its commands only if it passes them on.
    if more and _is_shell(program) and not re.search(r"\$\{?[@*0-9]", line):
        return [*program, f"{line.rstrip().rstrip(';')} {shlex.join(more)}"]
    return [*spec.command, *more]


def options_of(words: list[str]) -> dict[str, str]:
    """By name, without those that are known not to shape training. The rest are "arguments"."""
    if words and _is_shell(words[:-1]):
        with contextlib.suppress(ValueError):
            words = shlex.split(words[-1])
    found: dict[str, list[str]] = {}
    name = "arguments"
    for word in words:
        if word.endswith(".py") or re.fullmatch(r"(.*/)?python[\d.]*", word):
            name = "arguments"
        if option := re.fullmatch(r"(-+[A-Za-z][\w.-]*)|([-+]*[A-Za-z][\w.-]*)=(.*)", word, re.DOTALL):
            found.setdefault(option[1] or option[2], []).extend([option[3]] if option[2] else [])
            name = option[1] or "arguments"
        else:
            found.setdefault(name, []).append(word)
    return {name: " ".join(values) or "given" for name, values in found.items() if _may_shape_training(name)}


def differences(old: dict[str, str], new: dict[str, str]) -> list[Difference]:
    changed = (name for name in {**old, **new} if old.get(name) != new.get(name))
    return [Difference(name, old.get(name, "not given"), new.get(name, "not given")) for name in changed]


def _may_shape_training(option: str) -> bool:
    name = option.lstrip("-+").lower().replace("-", "_")
    last = name.rpartition(".")[2]
    is_harmless = _OF_THE_LENGTH.fullmatch(last) or _OF_INTERVALS.fullmatch(last)
    return not is_harmless and _OF_LOGGING_OR_SAVING.isdisjoint(re.split(r"[_.]", name))


def _is_shell(program: list[str]) -> bool:
    is_line = bool(program and re.fullmatch(r"-[a-z]*c", program[-1]))
    return is_line and any(Path(word).name in _SHELLS for word in program)
