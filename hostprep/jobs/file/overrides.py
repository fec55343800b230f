"""`--name` and `--set`: one job file, and a trial for each call."""

import copy
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hostprep.config.yamlfile import Document, Location, parse_yaml
from hostprep.errors import InputError
from hostprep.protocol.resume_pattern import OUTPUT_VARIABLE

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
            self._keep_apart(changed, data)
        return changed

    def _keep_apart(self, document: OverriddenDocument, data: dict[str, Any]) -> None:
        """A trial must not overwrite another's results, or resume from its checkpoints."""
        folder, resume = data.get("output_dir"), data.get("resume")
        if isinstance(folder, str) and self._is_shared(folder) and ("output_dir",) not in document.flags:
            named = re.compile(rf"(?<![\w./-])(\./)?{re.escape(posixpath.normpath(folder))}(?![\w.-])")
            for key in ("args", "command", "env", "setup", "resume", "outputs"):
                if any(map(named.search, _texts(data.get(key)))):
                    raise InputError(
                        f"{document.where((key,))}: {key} names {folder}, where every trial would write",
                        "Write ${HOSTPREP_OUTPUT_DIR} there, with `expand: HOSTPREP_OUTPUT_DIR`, or give "
                        "each trial its own with --set.",
                    )
            data["output_dir"] = posixpath.join(folder, str(data["name"]))
        pattern = resume.get("checkpoints") if isinstance(resume, dict) else None
        is_own = not document.flags.keys().isdisjoint([("resume",), ("resume", "checkpoints")])
        if isinstance(pattern, str) and not (is_own or pattern.startswith("$")) and self._is_shared(pattern):
            raise InputError(
                f"{document.where(('resume', 'checkpoints'))}: every trial would resume from {pattern}",
                f"Have the script save under {OUTPUT_VARIABLE}, or give each trial its own with --set.",
            )

    def _is_shared(self, path: str) -> bool:
        return self.shares_workdir or posixpath.normpath(path).startswith(("/", ".."))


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


def _texts(value: object) -> list[str]:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return [str(value)] if inner is None else [text for each in inner for text in _texts(each)]
