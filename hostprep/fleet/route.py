"""How one host is reached: the command lines that Ansible would run, and the passwords it would type."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

_PASSWORD_VARIABLE, _PROMPT_VARIABLE = "HOSTPREP_SSH_PASSWORD", "HOSTPREP_SSH_PROMPT"
# Any other question, such as whether to trust a host key, gets no for an answer.
_ASKPASS = f"""#!/bin/sh
case $1 in *"${_PROMPT_VARIABLE}"*) printf '%s\\n' "${_PASSWORD_VARIABLE}" ;; *) echo no; exit 1 ;; esac
"""
# -S outranks any ControlPath.
_UNSHARED = ("-S", "none", "-o", "ServerAliveInterval=10", "-o", "ServerAliveCountMax=6")


@dataclass(frozen=True, repr=False)
class Route:
    login_command: str  # starts the node's program, which then reads its request
    root_command: str | None  # the same as root; None if Ansible becomes root with something other than sudo
    timeout: int
    ssh: list[str] = field(default_factory=list)  # with its options; empty for this machine
    address: str = ""
    control_folder: str | None = None
    retries: int = 0
    ssh_password: str | None = None
    ssh_prompt: str = ""
    sudo_password: str | None = None
    sudo_prompt: str = ""

    def argv(self, *command: str, is_shared: bool = True, options: Sequence[str] = ()) -> list[str]:
        """A shared connection is quick to use, but outlives the command and does not notice a dead link."""
        if not self.ssh:
            return ["/bin/sh", "-c", *command]
        if is_shared and self.control_folder:
            os.makedirs(self.control_folder, 0o700, exist_ok=True)
        return [*self.ssh, *(() if is_shared else _UNSHARED), *options, self.address, *command]

    def environment(self, scratch: Path) -> dict[str, str]:
        """The password reaches ssh without touching a disk or argv."""
        if not self.ssh_password:
            return dict(os.environ)
        script = scratch / "askpass"
        if not script.exists():
            draft = scratch / f"askpass-{os.urandom(4).hex()}"
            draft.write_text(_ASKPASS)
            draft.chmod(0o700)
            draft.replace(script)
        asking = {"SSH_ASKPASS": str(script), "SSH_ASKPASS_REQUIRE": "force"}
        told = {_PASSWORD_VARIABLE: self.ssh_password, _PROMPT_VARIABLE: self.ssh_prompt}
        return {"DISPLAY": "-", **os.environ, **asking, **told}

    def __str__(self) -> str:
        return shlex.join([*self.ssh, self.address]) if self.ssh else "sh"
