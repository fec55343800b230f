"""Keeps a node that was replaced while it was down out of the job's shared output folder.

A lock would not do: closing one on NFS hangs with the server, and a stop must not.
"""

import json
from contextlib import suppress
from pathlib import Path

from hostprep.atomic import replace_file
from hostprep.node.jobs.volumes import is_shared
from hostprep.node.system.machine import Machine
from hostprep.protocol.formats import parse_versioned
from hostprep.protocol.job_spec import JobSpec

_VERSION = 1


def read_claim(path: Path) -> list[str]:
    return list(parse_versioned(path.read_bytes(), str(path), _VERSION)["hosts"])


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
        if spec.code_archive and is_shared(Machine(), spec.output_dir) and not self._is_made(token):
            with suppress(OSError):  # the parent is somebody else's
                claim = json.dumps({"version": _VERSION, "hosts": spec.pool}).encode()
                if not (self._claim.exists() and self._claim.read_bytes() == claim):
                    replace_file(self._claim, claim)
                self._claimed_for.write_text(token)

    def later_hosts(self, token: str) -> list[str]:
        """Those to which a later start has given the folder, if this node is not among them."""
        with suppress(OSError, KeyError):
            if self._is_made(token):
                hosts = read_claim(self._claim)
                return [] if self._spec.own_name in hosts else hosts
        return []

    def _is_made(self, token: str) -> bool:
        return self._claimed_for.exists() and self._claimed_for.read_text() == token
