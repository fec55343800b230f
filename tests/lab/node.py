"""What containers and virtual machines have in common: an identity, SSH and a power switch."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import uuid
from pathlib import Path

from . import janitor
from .images import USER, USER_ID
from .processes import kill, run, wait_until


def generate_key(path):
    """Write a key pair and return its public half."""
    run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "hostprep-lab", "-f", path])
    return Path(f"{path}.pub").read_text()


class Node:
    """Subclasses supply `addresses`, `run`, `reboot`, `power_on`, `power_off` and `_create`."""

    user = USER
    port = 22
    connect_timeout = 5
    boot_timeout = 120

    def __init__(self, lab, name, number):
        self.lab = lab
        self.name = name
        self.number = number
        self.folder = lab.folder / "nodes" / name
        self.console_log = self.folder / "console.log"
        self.host_key = None
        self._process = None

    def __repr__(self):
        return f"<{type(self).__name__} {self.name}>"

    @property
    def address(self):
        return next(iter(self.addresses.values()))

    @functools.cached_property
    def host(self):
        """A testinfra host with root's rights."""
        from .inspection import host_for

        return host_for(self)

    def ssh(self, command, user=None, check=False, timeout=120, input=None):
        """Run a shell command through a new SSH login from the controller."""
        argv = ["ssh", "-F", self.lab.ssh_config, "-l", user or self.user, self.name, command]
        return self.lab.run(argv, check=check, timeout=timeout, input=input)

    @contextlib.contextmanager
    def journal_behind(self):
        """As on a busy machine, journald reads what is logged meanwhile only after its senders are gone."""
        pid = self.run("systemctl show --value --property=MainPID systemd-journald").stdout.strip()
        self.run(f"kill -STOP {pid}")
        try:
            yield
        finally:
            self.run(f"kill -CONT {pid} && journalctl --sync")

    def remove(self):
        """Free the node before its lab ends. Its name can then be used again."""
        if self.lab.nodes.get(self.name) is self:
            self.power_off()
            janitor.remove_folder(self.folder)
            self.lab.forget(self)

    def _write_identity(self, root):
        """Write what a cloud provider would on first boot: names, host key and the operator's key."""
        authorized_keys = f"home/{USER}/.ssh/authorized_keys"
        files = {
            "etc/hostname": f"{self.name}\n",
            "etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n::1 localhost ip6-localhost\n",
            "etc/machine-id": f"{uuid.uuid4().hex}\n",
            authorized_keys: Path(f"{self.lab.key}.pub").read_text(),
        }
        for path, content in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(content)
            (root / path).chmod(0o600 if path == authorized_keys else 0o644)
        os.chown(root / authorized_keys, USER_ID, USER_ID)
        (root / "etc/ssh").mkdir(exist_ok=True)
        self.host_key = generate_key(root / "etc/ssh/ssh_host_ed25519_key")

    def _wait_for(self, predicate, what):
        """Wait during a boot, giving up at once if the node dies."""

        def attempt():
            assert self._process.poll() is None, f"{self.name} stopped before {what}"
            with contextlib.suppress(subprocess.TimeoutExpired):
                return predicate()

        try:
            return wait_until(attempt, self.boot_timeout, f"{what} on {self.name}")
        except AssertionError as error:
            console = self.console_log.read_text(errors="replace")[-3000:]
            raise AssertionError(f"{error}; its console ends with:\n{console}") from None

    def _has_booted(self):
        state = self.run("systemctl is-system-running --wait", check=False, timeout=self.boot_timeout)
        return state.stdout.strip() in ("running", "degraded")

    def _close_ssh_masters(self):
        """End the controller's shared connections to this node, wherever their sockets are kept."""
        connections = self.lab.run(["ss", "-Htnp", "dst", f"{self.address}:{self.port}"]).stdout
        for pid in re.findall(r'"ssh",pid=(\d+)', connections):
            with contextlib.suppress(OSError):
                if b"[mux]" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    kill(int(pid), signal.SIGTERM)
