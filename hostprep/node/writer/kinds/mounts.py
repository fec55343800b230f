"""Options of file systems that are already mounted: now, and in fstab for the next boot."""

import re

from hostprep.errors import HostprepError, UnsupportedError
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import FSTAB, mounts, unescape
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import State

_ENTRY = re.compile(r"^[ \t]*[^#\s]\S*[ \t]+(\S+)[ \t]+\S+[ \t]+(\S+)", re.MULTILINE)


class FstabOptions(Writable):
    """Named by mount point. State: the entry's fourth field."""

    def read(self, machine: Machine, name: str) -> State:
        return _entry(files.read(machine, FSTAB), name)[2]

    def write(self, machine: Machine, name: str, state: State) -> None:
        fstab = files.read(machine, FSTAB)
        start, end = _entry(fstab, name).span(2)
        assert fstab is not None
        # What was wrong before, such as an unplugged `nofail` disk, is not this change's doing.
        known = _complaints(machine, str(machine.path(FSTAB)))

        def validate(draft: str) -> None:
            if new := _complaints(machine, draft) - known:
                raise HostprepError(f"the new {FSTAB} does not verify, so it was not installed: {min(new)}")

        files.write(machine, FSTAB, fstab.with_text(fstab.text[:start] + state + fstab.text[end:]), validate)

    def path(self, name: str) -> str:
        return FSTAB


def _entry(fstab: files.File | None, mount_point: str) -> re.Match[str]:
    entries = _ENTRY.finditer(fstab.text if fstab else "")
    found = [entry for entry in entries if (unescape(entry[1]).rstrip("/") or "/") == mount_point]
    if not found:
        raise UnsupportedError(f"{FSTAB} has no entry with options for it, so a change would not last")
    return found[-1]


def _complaints(machine: Machine, fstab: str) -> set[str]:
    done = machine.run("findmnt", "--verify", "--tab-file", fstab)
    said = (done.stdout + done.stderr).replace(fstab, FSTAB).splitlines()
    return {line.strip() for line in said if "[E]" in line or "parse error at" in line}


class LiveMount(Writable):
    """State: "rw" or "ro", a comma, and the access-time mode."""

    def read(self, machine: Machine, name: str) -> State:
        mount = mounts(machine).get(name)
        if mount is None:
            raise UnsupportedError("nothing is mounted there")
        options = mount["options"]
        atime = next((mode for mode in ("noatime", "relatime") if mode in options), "strictatime")
        return f"{'ro' if 'ro' in options else 'rw'},{atime}"

    def write(self, machine: Machine, name: str, state: State) -> None:
        # A remount resets the flags that it does not name, and would add fstab's unless told not to.
        replaced = ("ro", "rw", "noatime", "relatime")
        kept = [option for option in mounts(machine)[name]["options"] if option not in replaced]
        options = ",".join(["remount", *kept, state])
        machine.output("mount", "--options-mode=ignore", "--options", options, "--target", name, timeout=120)
