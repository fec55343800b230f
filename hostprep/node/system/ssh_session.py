"""The SSH login that this process runs under, as the node sees it."""

import os
from typing import TypedDict

from hostprep.node.system.machine import Machine


class Login(TypedDict):
    client: str  # behind a jump host, the jump host
    client_port: int
    server_port: int  # behind a forwarded port, the one that sshd really has


def ssh_login(machine: Machine) -> Login | None:
    """sudo drops SSH_CONNECTION, so it is looked for in this process and then in its ancestors."""
    pid = os.getpid()
    while pid > 1:
        try:
            environment = (machine.text(f"/proc/{pid}/environ") or "").split("\0")
        except PermissionError:
            environment = []
        for variable in environment:
            if variable.startswith("SSH_CONNECTION=") and len(fields := variable[15:].split()) == 4:
                client = fields[0].partition("%")[0]
                return Login(client=client, client_port=int(fields[1]), server_port=int(fields[3]))
        status = machine.text(f"/proc/{pid}/stat")
        pid = int(status.rpartition(")")[2].split()[1]) if status else 0
    return None
