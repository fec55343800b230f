"""systemd units. Starting at boot and running now are two kinds, so that each changes in one step."""

import os
import time

from hostprep.errors import HostprepError
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import IMPAIRED, State

_START_TIMEOUT = 180
_READY_TIMEOUT = 60

# systemd calls these active as soon as they are forked, which is before they may give up.
_READY_WHEN = {"fail2ban.service": ("fail2ban-client", "status", "sshd")}


class Enablement(Writable):
    """State: "enabled", "masked", or "disabled", which a unit that is not installed also is."""

    def read(self, machine: Machine, name: str) -> State:
        machine.require_systemd()
        # Read from the disk: `systemctl show` answers as of the last daemon-reload.
        state = machine.run("systemctl", "is-enabled", "--", name).stdout.strip()
        if state.startswith("masked"):
            return "masked"
        return "enabled" if state in ("enabled", "static", "alias", "indirect", "generated") else "disabled"

    def write(self, machine: Machine, name: str, state: State) -> None:
        verb = "enable" if state == "enabled" else "disable"
        machine.output("systemctl", verb, "--no-reload", "--", name, timeout=_START_TIMEOUT)


class Running(Writable):
    """State: "active", "inactive" or IMPAIRED."""

    def read(self, machine: Machine, name: str) -> State:
        if not machine.is_active(name):
            return "inactive"
        if name in _READY_WHEN and os.geteuid() != 0:
            raise PermissionError(0, "Permission denied", f"{name}'s state")
        return "active" if _is_ready(machine, name) else IMPAIRED

    def write(self, machine: Machine, name: str, state: State) -> None:
        if state != "inactive":
            machine.run("systemctl", "reset-failed", "--", name)
            start(machine, name, "restart" if self.read(machine, name) == IMPAIRED else "start")
        else:
            machine.output("systemctl", "stop", "--", name, timeout=_START_TIMEOUT)


def start(machine: Machine, unit: str, verb: str) -> None:
    started = machine.run("systemctl", verb, "--", unit, timeout=_START_TIMEOUT).returncode == 0
    if not (started and _becomes_ready(machine, unit)):
        log = machine.run("journalctl", "--quiet", "--output=cat", "--lines=8", f"--unit={unit}").stdout
        remedy = f"See `journalctl -u {unit}` on the host."
        raise HostprepError(f"{unit} did not start:\n{log.strip()}", remedy)


def _is_ready(machine: Machine, unit: str) -> bool:
    return unit not in _READY_WHEN or machine.run(*_READY_WHEN[unit]).returncode == 0


def _becomes_ready(machine: Machine, unit: str) -> bool:
    deadline = time.monotonic() + _READY_TIMEOUT
    while not _is_ready(machine, unit):
        if time.monotonic() > deadline or not machine.is_active(unit):
            return False
        time.sleep(0.2)
    return True
