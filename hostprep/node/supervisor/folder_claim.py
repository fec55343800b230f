"""Keeps a node that was replaced while it was out of reach out of the job's shared output folder.

A lock would not do: closing one on NFS hangs with the server, and a stop must not.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hostprep.atomic import replace_file
from hostprep.errors import HostprepError
from hostprep.node.jobs.volumes import is_shared
from hostprep.node.supervisor.failure import Failure
from hostprep.node.system.machine import Machine
from hostprep.protocol.formats import parse_versioned
from hostprep.protocol.job_spec import JobSpec
from hostprep.wording import some_of

_VERSION = 1


def read_claim(path: Path) -> dict[str, Any]:
    return parse_versioned(path.read_bytes(), str(path), _VERSION)


class FolderClaim:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        # Beside the folder, which many scripts want to find empty.
        output = Path(spec.output_dir)
        self._claim = output.with_name(f".hostprep-{output.name}.hosts") if output.name else output
        self._claimed_for = Path(spec.state_dir, "claimed")

    def make(self, token: str) -> None:
        """Once for each start by a user, which outranks every earlier one."""
        spec = self._spec
        # Any folder may be one that a replaced host has too.
        is_wanted = spec.replacements or (spec.code_archive and is_shared(Machine(), spec.output_dir))
        if is_wanted and not self._is_made(token):
            with suppress(OSError):  # the parent is somebody else's
                fields = {"hosts": sorted(spec.pool), "job": spec.name, "deployment": spec.deployment}
                claim = json.dumps({"version": _VERSION, **fields}).encode()
                if not (self._claim.exists() and self._claim.read_bytes() == claim):
                    replace_file(self._claim, claim)
                self._claimed_for.write_text(token)

    def loss(self, token: str) -> Failure | None:
        """If a later start has given the folder to other hosts."""
        with suppress(OSError, KeyError):
            if self._is_made(token):
                return self._lost_to(read_claim(self._claim)["hosts"])
        return self.loss_to_successor()

    def loss_to_successor(self) -> Failure | None:
        """A launch under way gives up only for a later deployment of its own job."""
        spec = self._spec
        with suppress(OSError, KeyError, HostprepError):
            claim = read_claim(self._claim) if spec.deployment else {}
            if claim["job"] == spec.name and claim["deployment"] > spec.deployment:
                return self._lost_to(claim["hosts"])
        return None

    def _lost_to(self, hosts: list[str]) -> Failure | None:
        if self._spec.own_name in hosts:
            return None
        reason = f"a later start has moved the job to {some_of(hosts)}, with {self._spec.output_dir}"
        return Failure("taken", reason, "`hostprep job remove --limit` takes it off this node.")

    def _is_made(self, token: str) -> bool:
        return self._claimed_for.exists() and self._claimed_for.read_text() == token
