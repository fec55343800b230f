"""What a topic yields: resources that it wants, and notes on what it leaves alone."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from hostprep.errors import HostprepError
from hostprep.protocol import paths
from hostprep.protocol.changes import Change, Stage, State, key

PROBED: State = object()


@dataclass(frozen=True)
class Resource:
    kind: str
    name: str
    state: State
    why: str
    stage: Stage = "main"
    reloads: tuple[str, ...] = ()
    needs: str = ""
    comes_with: tuple[str, ...] = ()  # packages or users whose arrival may change its present state
    always: bool = False  # its state does not show whether it is current
    details: dict[str, Any] = field(default_factory=dict)
    found: State = PROBED  # its present state, where a section of the snapshot has that

    @property
    def key(self) -> str:
        return key(self.kind, self.name)


# not_applicable: the host cannot have it.  overridden: something else sets it.  held: left as it is for now.
# unknown: could not be looked at.  error: wanted, and cannot be done.  Those two fail a plan.
# reboot: the host needs one.  waiting: held back for running work.  Those two leave a host pending.
# deferred: it can be planned only after something else.  not_undone: a rollback leaves it.
NoteKind = Literal[
    "not_applicable",
    "overridden",
    "chosen",
    "held",
    "warning",
    "unknown",
    "error",
    "reboot",
    "waiting",
    "deferred",
    "not_undone",
]


@dataclass(frozen=True)
class Note:
    kind: NoteKind
    subject: str
    reason: str
    remedy: str = ""
    keeps: tuple[str, ...] = ()  # resources that are not wanted now, and must not be cleaned up either
    topic: str = ""
    part: str = ""  # that yielded it
    gpus_wait_for_it: bool = False  # of a reboot: until then the driver does not work as installed

    @property
    def is_failure(self) -> bool:
        return self.kind in ("unknown", "error")

    @property
    def is_pending(self) -> bool:
        return self.kind in ("reboot", "waiting")


# In Note.keeps: everything that the part owns.
EVERYTHING = ("*",)

Item = Resource | Note


class CannotError(HostprepError):
    """Raised by a part that is wanted and cannot be done. None of the part is then planned."""


@dataclass
class Plan:
    changes: list[Change] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    forget: list[str] = field(default_factory=list)  # owned, not wanted, and with nothing to restore
    compared: int = 0
    awaited: str = ""  # what has to happen on this host before a workload can start there

    def has(self, kind: str) -> bool:
        return any(change.kind == kind for change in self.changes)

    def without_forecasts(self) -> "Plan":
        """What can be done before apt's lists are fetched. The rest is planned again from them."""
        if not self.has("refresh"):
            return self
        first = [
            c for c in self.changes if c.stage == "sources" or (c.stage != "stack" and not c.is_workload)
        ]
        return replace(self, changes=first)


def file(path: str, content: str, why: str, **options: Any) -> Resource:
    return Resource("file", path, file_state(content), why, **options)


def file_state(content: str, mode: str = "0644", owner: str = "root", group: str = "root") -> State:
    return {"content": content, "mode": mode, "owner": owner, "group": group}


def root_folder(path: str, why: str) -> Resource:
    return Resource("directory", path, {"mode": "0755", "owner": "root", "group": "root"}, why)


def upload(path: str, content: bytes, why: str, mode: str = "0644", owner: str = "root") -> Resource:
    digest = hashlib.sha256(content).hexdigest()
    return Resource("upload", path, digest, why, details={"mode": mode, "owner": owner})


def program_path(program: bytes) -> str:
    return paths.program(hashlib.sha256(program).hexdigest())


def package(name: str, why: str) -> Resource:
    return Resource("package", name, "installed", why)


def membership(user: str, group: str, why: str) -> Resource:
    return Resource("membership", f"{user} in {group}", "member", why, "stack", needs="a new login")


def running(unit: str, why: str, **options: Any) -> list[Resource]:
    return [
        Resource("enablement", unit, "enabled", why, **options),
        Resource("unit", unit, "active", why, **options),
    ]


def unit_keys(*units: str) -> list[str]:
    return [key(kind, unit) for unit in units for kind in ("enablement", "unit")]


def keys(kind: str, *names: str) -> list[str]:
    return [key(kind, name) for name in names]
