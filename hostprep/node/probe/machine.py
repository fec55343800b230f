"""The machine for the length of one probe, in which a question to systemd need not be asked for each unit."""

import os
from functools import cached_property

from hostprep.node.system.machine import Machine

_UNIT_FOLDERS = (
    *(f"{top}/systemd/system" for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib")),
    *(f"/run/systemd/generator{when}" for when in ("", ".early", ".late")),
)


class ProbedMachine(Machine):
    def is_active(self, unit: str) -> bool:
        """The list has each unit under one name, so an alias is still asked for."""
        may_be_alias = any(os.path.islink(self.path(f"{folder}/{unit}")) for folder in _UNIT_FOLDERS)
        if may_be_alias or not unit.endswith((".service", ".socket", ".timer", ".path")):
            return super().is_active(unit)
        return self._states.get(unit, {}).get("ActiveState") in ("active", "reloading")

    @cached_property
    def _states(self) -> dict[str, dict[str, str]]:
        return self.unit_states("*.service", "*.socket", "*.timer", "*.path")
