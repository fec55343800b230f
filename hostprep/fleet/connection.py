"""How the user asked for hosts to be reached, as arguments for ansible-playbook."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Connection:
    inventories: list[str]  # none means this machine
    limit: str | None = None
    options: list[str] = field(default_factory=list)  # Ansible's own flags, passed on
    # By Ansible flag, such as "--become-password-file" or "--vault-id=prod@".
    typed_passwords: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_local(self) -> bool:
        return not self.inventories

    @property
    def uses_password(self) -> bool:
        return any(
            flag.startswith("--connection-password-file") for flag in (*self.options, *self.typed_passwords)
        )

    def arguments(self, scratch: Path) -> tuple[list[str], dict[str, str]]:
        """Arguments and environment. A typed password reaches Ansible without touching a disk or argv."""
        arguments = [f"--inventory={source}" for source in self.inventories or [_this_machine(scratch)]]
        environment = {}
        for index, (flag, password) in enumerate(self.typed_passwords.items()):
            script = scratch / f"password-{index}"
            script.write_text(f'#!/bin/sh\nprintf %s "$HOSTPREP_PASSWORD_{index}"\n')
            script.chmod(0o700)
            environment[f"HOSTPREP_PASSWORD_{index}"] = password
            arguments.append(f"{flag}{script}" if flag.endswith("@") else f"{flag}={script}")
        return arguments + self.options, environment


def _this_machine(scratch: Path) -> str:
    inventory = scratch / "local.ini"
    inventory.write_text("localhost ansible_connection=local ansible_python_interpreter=auto_silent\n")
    return str(inventory)
