"""Where this host stands in its job now, which a spare or a new address may have changed since the start."""

from contextlib import suppress

from hostprep.errors import HostprepError
from hostprep.node.system import files
from hostprep.node.system.machine import Machine
from hostprep.node.writer import applied
from hostprep.protocol.assignment import FILE_NAME, Assignment, placed
from hostprep.protocol.job_spec import JobSpec


class Placement:
    def __init__(self, deployed: JobSpec, machine: Machine) -> None:
        self._deployed, self._machine = deployed, machine
        path = f"{deployed.state_dir}/{FILE_NAME}"
        stored = files.read(machine, path) if deployed.spares else None
        self.assignment = Assignment.of(deployed, stored.data if stored else None, path)
        self.addresses = deployed.addresses
        self.spec = self._current()

    def has_new_addresses(self) -> bool:
        """Whether the job would now be launched with others. It brings `addresses` up to date."""
        now, spec = self._current(), self.spec
        return (now.command, now.env, now.files) != (spec.command, spec.env, spec.files)

    def _current(self) -> JobSpec:
        deployed = self._deployed
        with suppress(HostprepError, OSError):
            last = applied.load(self._machine) if deployed.template else None
            peers = last["peers"] if last and last["run"] > deployed.deployment else {}
            self.addresses = deployed.addresses | {host: peer["address"] for host, peer in peers.items()}
        return placed(deployed, self.assignment, self.addresses)
