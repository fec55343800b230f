"""Live kernel values under /proc/sys and /sys."""

import os
import re
import stat

from hostprep.errors import HostprepError, UnsupportedError
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import State

THP = "/sys/kernel/mm/transparent_hugepage"


def dotted(sysctl: str) -> str:
    """sysctl.d takes net/ipv4/x and net.ipv4.x alike; the first separator says which is meant."""
    first = re.search(r"[./]", sysctl)
    return _swap_separators(sysctl) if first and first[0] == "/" else sysctl


def _swap_separators(name: str) -> str:
    return name.translate(str.maketrans("./", "/."))


class Sysfs(Writable):
    """Named by path. State: the value, or the bracketed one of a list of choices."""

    def file(self, name: str) -> str:
        return name

    def expand(self, machine: Machine, pattern: str) -> list[str]:
        return machine.glob(pattern) if "*" in pattern else [pattern]

    def read(self, machine: Machine, name: str) -> State:
        path = machine.path(self.file(name))
        if not path.is_file():
            raise UnsupportedError("this kernel has no such setting")
        if os.statvfs(path).f_flag & os.ST_RDONLY:
            tree = "/sys" if self.file(name).startswith("/sys/") else "/proc/sys"
            raise UnsupportedError(f"{tree} is read-only here, as in a container")
        if not path.stat().st_mode & stat.S_IWUSR:
            raise UnsupportedError("the kernel does not let it be changed here")
        if not path.stat().st_mode & stat.S_IRUSR:
            raise UnsupportedError("it is an action, not a value that can be kept")
        value = machine.text(self.file(name)) or ""
        chosen = re.search(r"\[([^\]]+)\]", value) if self.file(name).startswith("/sys/") else None
        return chosen[1] if chosen else " ".join(value.split())

    def write(self, machine: Machine, name: str, state: State) -> None:
        try:
            machine.path(self.file(name)).write_text(f"{state}\n", encoding="utf-8")
        except OSError as error:
            raise HostprepError(
                f"the kernel refused {name} = {state}: {error.strerror}",
                "Correct the value in the configuration, or set it to null to leave it alone.",
            ) from error


class Sysctl(Sysfs):
    def file(self, name: str) -> str:
        return f"/proc/sys/{_swap_separators(name)}"
