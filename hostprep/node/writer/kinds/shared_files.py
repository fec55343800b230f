"""hostprep's share of files that belong to others. Taking it out again leaves the bytes as they were."""

import os
import re

from hostprep.errors import HostprepError
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import NamedByPath, Writable
from hostprep.protocol.changes import State

_BEGIN = "# BEGIN hostprep: the next apply replaces any edit between these lines\n"
_END = "# END hostprep\n"
_BLOCK = re.compile(r"^# BEGIN hostprep\b.*\n((?s:.*?))^# END hostprep[ \t\r]*(?:\n|\Z)", re.MULTILINE)


def without_block(text: str) -> str:
    return _BLOCK.sub("", text)


def _block_in(text: str, path: str) -> re.Match[str] | None:
    found = _BLOCK.search(text)
    if len(re.findall(r"^# (?:BEGIN|END) hostprep\b", text, re.MULTILINE)) != (2 if found else 0):
        raise HostprepError(
            f"the '# BEGIN hostprep' and '# END hostprep' lines in {path} do not make one pair",
            "Remove them and hostprep's lines between them, then apply again.",
        )
    return found


class Block(NamedByPath):
    """State: the text between the markers; "" for a file without them, None for no file."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, name)
        if file is None:
            return None
        found = _block_in(file.text, name)
        return found[1] if found else ""

    def write(self, machine: Machine, name: str, state: State) -> None:
        file = files.read(machine, name)
        if file is None and state is None:
            return
        file = file or files.File(b"", _access_for_new(machine, name))
        found = _block_in(file.text, name)
        # A new block goes before an unfinished last line, which thus stays as it is.
        start, end = found.span() if found else (file.text.rfind("\n") + 1,) * 2
        text = file.text[:start] + (_BEGIN + state + _END if state else "") + file.text[end:]
        if state is None and not text:
            files.remove(machine, name)
        else:
            files.write(machine, name, file.with_text(text))


def _access_for_new(machine: Machine, path: str) -> files.Permissions:
    folder = files.folder_access(machine, os.path.dirname(path))
    if folder is None or folder.uid == os.geteuid():
        return files.Permissions.ours(0o644)
    return files.Permissions(0o600, folder.uid, folder.gid)


class Variable(Writable):
    """A shell assignment that a package ships, named PATH:VARIABLE. State: the value as written."""

    def read(self, machine: Machine, name: str) -> State:
        file = files.read(machine, self.path(name))
        found = file and self._last_assignment(file.text, name)
        return found[1] if found else None

    def write(self, machine: Machine, name: str, state: State) -> None:
        file = files.read(machine, self.path(name))
        if file is None:
            raise HostprepError(f"{self.path(name)} is missing", "Reinstall the package that ships it.")
        found = self._last_assignment(file.text, name)
        start, end = found.span() if found else (0, 0)
        line = "" if state is None else f"{name.rpartition(':')[2]}={state}\n"
        files.write(machine, self.path(name), file.with_text(file.text[:start] + line + file.text[end:]))

    def path(self, name: str) -> str:
        return name.rpartition(":")[0]

    @staticmethod
    def _last_assignment(text: str, name: str) -> re.Match[str] | None:
        found = list(re.finditer(rf"^{re.escape(name.rpartition(':')[2])}=(.*)\n?", text, re.MULTILINE))
        return found[-1] if found else None
