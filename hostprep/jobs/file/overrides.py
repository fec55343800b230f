"""`--name` and `--set`: one job file, and a trial for each call."""

import copy
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostprep.config.yamlfile import Document, Location, parse_yaml
from hostprep.errors import InputError
from hostprep.fleet.redaction import redacted
from hostprep.jobs.file.trial_folders import keep_apart

_EXAMPLE = "Write it as in: --set env.LR=3e-4"


@dataclass(frozen=True)
class OverriddenDocument(Document):
    flags: dict[Location, str]

    def where(self, location: Location) -> str:
        of_it = (flag for at, flag in reversed(self.flags.items()) if location[: len(at)] == at)
        # A section that the file lacks is the flag's doing too.
        is_new = location not in self.lines
        in_it = (flag for at, flag in self.flags.items() if is_new and at[: len(location)] == location)
        return next(of_it, None) or next(in_it, None) or super().where(location)


@dataclass(frozen=True)
class Overrides:
    name: str | None = None
    assignments: Sequence[str] = ()
    shares_workdir: bool = False  # with the other trials, as under `job run`

    def applied_to(self, document: Document) -> Document:
        if not isinstance(document.data, dict) or (self.name is None and not self.assignments):
            return document
        data, flags = copy.deepcopy(document.data), dict[Location, str]()
        for assignment in self.assignments:
            key, has_value, text = assignment.partition("=")
            if not (has_value and all(key.split("."))):
                raise InputError(f"--set {assignment}: this is not KEY=VALUE", _EXAMPLE)
            flags[_assign(data, key, _value(text, f"--set {key}"))] = f"--set {key}"
        if self.name is not None:
            data["name"], flags["name",] = self.name, "--name"
        changed = OverriddenDocument(document.source, data, document.lines, flags)
        if data.get("name") != document.data.get("name"):
            keep_apart(document.data, data, flags, changed.where, self.shares_workdir)
        return changed

    def command_line(self, command: str, more: str = "") -> str:
        """For a remedy. Without its flags, a trial's would act on another job."""
        named = self.name and f"--name {self.name}"
        words = (f"hostprep job {command} JOBFILE", named, as_flags(self.assignments), more)
        return f"`{' '.join(filter(None, words))}`"

    def require_keys_of(self, earlier: Sequence[str], name: str) -> None:
        """A flag that is forgotten would change a run in its middle."""
        keys = [f"{assignment.partition('=')[0]}." for assignment in self.assignments]
        if forgotten := [it for it in earlier if not f"{it.partition('=')[0]}.".startswith(tuple(keys))]:
            raise InputError(
                f"job {name} was started with {as_flags(forgotten)}, which this command leaves out",
                "Repeat that, or pass --accept-changes to go on with the job file's own value.",
            )


def as_flags(assignments: Sequence[str]) -> str:
    return " ".join(f"--set {shlex.quote(redacted(assignment))}" for assignment in assignments)


def _value(text: str, flag: str) -> object:
    """Text as it was typed, unless it is a list, a mapping or null."""
    return parse_yaml(text, flag).data if text.startswith(("[", "{", '"')) or text == "null" else text


def _assign(data: dict[str, Any], key: str, value: object) -> Location:
    inner: Any = data
    location: Location = ()
    for name in (names := key.split(".")):
        step: str | int = name
        if isinstance(inner, list) and name.isdecimal() and int(name) < len(inner):
            step = int(name)
        elif not isinstance(inner, dict):
            above = ".".join(names[: len(location)])
            has = f"is a list of {len(inner)}, counted from 0" if isinstance(inner, list) else "has no keys"
            raise InputError(f"--set {key}: {above} {has}", f"Set {above} as a whole.")
        location = (*location, step)
        if len(location) == len(names):
            inner[step] = value
        elif isinstance(inner, dict) and inner.get(step) is None:
            inner[step] = {}
        inner = inner[step]
    return location
