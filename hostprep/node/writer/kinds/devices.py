"""The live settings of NVIDIA GPUs, and the groups that give a user devices."""

import grp

from hostprep.errors import HostprepError, UnsupportedError
from hostprep.node.probe import nvml
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.base import Writable
from hostprep.protocol.changes import State


class GpuSetting(Writable):
    """Named like "power_limit of 0000:17:00.0"."""

    def read(self, machine: Machine, name: str) -> State:
        setting, _, address = name.partition(" of ")
        for gpu in nvml.reading(machine)["gpus"]:
            if gpu["address"] == address and setting in gpu["settings"]:
                return gpu["settings"][setting]
        raise UnsupportedError("the driver does not show that setting now")

    def write(self, machine: Machine, name: str, state: State) -> None:
        setting, _, address = name.partition(" of ")
        try:
            nvml.change(address, setting, state)
        except HostprepError as error:
            raise HostprepError(f"the driver refused {name} = {state}: {error.message}") from None


class Membership(Writable):
    """Named like "trainer in render". State: "member" or None."""

    def read(self, machine: Machine, name: str) -> State:
        user, _, group = name.partition(" in ")
        try:
            return "member" if user in grp.getgrnam(group).gr_mem else None
        except KeyError:
            return None

    def write(self, machine: Machine, name: str, state: State) -> None:
        user, _, group = name.partition(" in ")
        machine.output("gpasswd", "--add" if state else "--delete", user, group)
