"""Which of the carried wheels this Python needs, in a folder ahead of its own packages."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from tests.gpu.wheels import metadata_of, name_of


@dataclass
class Overlay:
    wheels: dict[str, Path] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)  # neither installed nor carried
    unsuited: list[str] = field(default_factory=list)  # installed at another release, and not carried


def overlay_for(requirements: Iterable[str], folder: Path) -> Overlay:
    carried = {name_of(wheel.name.partition("-")[0]): wheel for wheel in folder.glob("*.whl")}
    overlay, pending = Overlay(), list(map(Requirement, requirements))
    while pending:
        wanted = pending.pop(0)
        name = name_of(wanted.name)
        if name in overlay.wheels or (wanted.marker and not wanted.marker.evaluate({"extra": ""})):
            continue
        own = next((each.version for each in metadata.distributions(name=name)), None)
        if own and wanted.specifier.contains(own, prereleases=True):
            continue
        if name in carried:
            overlay.wheels[name] = carried[name]
            pending += map(Requirement, metadata_of(carried[name]).get_all("Requires-Dist", []))
        elif own:
            overlay.unsuited.append(f"{name} is {own}, not {wanted.specifier}")
        elif name not in overlay.absent:
            overlay.absent.append(name)
    return overlay
