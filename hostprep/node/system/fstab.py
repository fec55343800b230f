"""Reading and changing /etc/fstab."""

from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.node.system.mounts import FSTAB, unescape


def line(source: str, point: str, fstype: str, options: list[str]) -> str:
    return f"{_escaped(source)} {_escaped(point)} {fstype} {','.join(options)} 0 0"


def _escaped(field: str) -> str:
    return "".join(f"\\{ord(char):03o}" if char in " \t\n\\" else char for char in field)


def rows(machine: Machine) -> list[list[str]]:
    return [text.split() for text in machine.lines(FSTAB) if not text.lstrip().startswith("#")]


def _is_for(text: str, point: str) -> bool:
    fields = text.split()
    return len(fields) > 1 and not fields[0].startswith("#") and unescape(fields[1]).rstrip("/") == point


def line_for(machine: Machine, point: str) -> str | None:
    table = files.read(machine, FSTAB)
    return next((text for text in (table.text if table else "").split("\n") if _is_for(text, point)), None)


def set_line(machine: Machine, point: str, wanted: str | None) -> None:
    """A new line goes last, after those of the file systems that it may lie on."""
    table = files.read(machine, FSTAB) or files.File.ours(b"")
    lines = table.text.removesuffix("\n").split("\n") if table.text else []
    index = next((index for index, text in enumerate(lines) if _is_for(text, point)), len(lines))
    lines[index : index + 1] = [] if wanted is None else [wanted]
    files.write(machine, FSTAB, table.with_text("".join(f"{text}\n" for text in lines)))
