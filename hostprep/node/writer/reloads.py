"""What has to be told that its files have changed. Each is safe to repeat."""

from collections.abc import Callable
from dataclasses import dataclass

from hostprep.node.system import store
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds import shared_mount, units
from hostprep.node.writer.kinds.firewall import FIREWALLS

NODE_EXPORTER, DCGM_EXPORTER = "prometheus-node-exporter.service", "nvidia-dcgm-exporter.service"


@dataclass(frozen=True)
class Reload:
    description: str
    run: Callable[[Machine], None]
    guarded: bool = False  # it could cut the operator off


def _systemd(machine: Machine) -> None:
    machine.output("systemctl", "daemon-reload", timeout=120)


def _logind(machine: Machine) -> None:
    # A restart would end a desktop's session; SIGHUP makes it read its configuration again.
    if machine.is_active("systemd-logind.service"):
        machine.output("systemctl", "kill", "--kill-who=main", "--signal=HUP", "systemd-logind.service")


def _fail2ban(machine: Machine) -> None:
    if machine.is_active("fail2ban.service"):
        units.start(machine, "fail2ban.service", "restart")


def _docker(machine: Machine) -> None:
    if machine.is_active("docker.service"):
        units.start(machine, "docker.service", "restart")


def _exporters(machine: Machine) -> None:
    for unit in filter(machine.is_active, (NODE_EXPORTER, DCGM_EXPORTER)):
        units.start(machine, unit, "restart")


def _initramfs(machine: Machine) -> None:
    if machine.has("update-initramfs"):
        machine.output("update-initramfs", "-u", timeout=900)


def _firewall(machine: Machine) -> None:
    for name, firewall in FIREWALLS.items():
        if firewall.read(machine, name) != "inactive":
            firewall.write(machine, name, "active")


def _sshd(machine: Machine) -> None:
    # Under socket activation the folder is missing until the first login, and `sshd -t` needs it.
    store.make_folder(machine, "/run/sshd")
    machine.output("sshd", "-t")
    if machine.is_active("ssh.service"):
        # On a reload, an sshd that was handed its socket tries to bind the port itself, and dies.
        verb = "restart" if machine.is_active("ssh.socket") else "reload"
        machine.output("systemctl", verb, "ssh.service", timeout=120)


# In the order in which they run. The names are stored in ledgers and journals.
RELOADS = {
    "systemd": Reload("systemd reload", _systemd),
    "shared folder": Reload("a new mount of the shared folder", shared_mount.renew),
    "nfs-server": Reload("the NFS server's restart", shared_mount.restart_server),
    "exports": Reload("exports reload", shared_mount.export),
    "logind": Reload("logind reload", _logind),
    "fail2ban": Reload("fail2ban restart", _fail2ban),
    "docker": Reload("Docker restart", _docker),
    "exporters": Reload("the exporters' restart", _exporters),
    "initramfs": Reload("a new initramfs", _initramfs),
    "firewall": Reload("firewall reload", _firewall, guarded=True),
    "sshd": Reload("sshd reload", _sshd, guarded=True),
}
