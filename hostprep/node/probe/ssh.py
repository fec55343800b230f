"""sshd as it really runs, and how the operator got in."""

import os
import re
import time
from typing import TypedDict

from hostprep.errors import NeedsRootError, UnsupportedError
from hostprep.node.probe.network import listeners
from hostprep.node.system.machine import Machine
from hostprep.node.system.ssh_session import Login, ssh_login
from hostprep.protocol import paths
from hostprep.protocol.snapshot import ProbeRequest, section

_CONFIG = "/etc/ssh/sshd_config"
_PASSWORDS_ON = re.compile(r"(password|kbdinteractive|challengeresponse)authentication[\s=]+\"?yes", re.I)
_INCLUDES_DROP_INS = re.compile(r"\s*include\s.*sshd_config\.d/", re.I)
_RESTRICTS = re.compile(
    r"((allow|deny)(users|groups)|authorizedkeys\w+|authenticationmethods|listenaddress|forcecommand"
    r"|chrootdirectory|pubkeyaccepted\w+)\b|(pubkeyauthentication|permitrootlogin)[\s=]+\"?(no|forced)",
    re.I,
)
_CAP_NET_ADMIN = 12

# Not _COMM or the unit: journald looks those up in /proc, often after a short login's process is gone.
# The kernel vouches for _UID. From OpenSSH 9.8 it is sshd-session that logs.
SSHD_JOURNAL_MATCH = ("_UID=0", "SYSLOG_IDENTIFIER=sshd", "SYSLOG_IDENTIFIER=sshd-session")


@section
def operator(machine: Machine, request: ProbeRequest) -> str:
    """The user that hostprep logged in as."""
    return os.environ.get("SUDO_USER", "root")


@section
def login(machine: Machine, request: ProbeRequest) -> Login | None:
    return ssh_login(machine)


class Sshd(TypedDict):
    ports: list[int]
    effective: dict[str, list[str]]  # as `sshd -T` prints them
    reads_drop_ins: bool
    password_exceptions: list[str]  # "file:line" of each Match block that lets passwords in
    unloaded: list[str]  # what its files say about who gets in that it has not read yet


@section
def sshd(machine: Machine, request: ProbeRequest) -> Sshd:
    if not (machine.has("sshd") and machine.exists(_CONFIG)):
        raise UnsupportedError("sshd is not installed, and hostprep does not install it")
    if os.geteuid() != 0:
        raise NeedsRootError("only root can read sshd's settings")
    # -G, from OpenSSH 9.3, also works before socket activation has made /run/sshd.
    quick = machine.run("sshd", "-G")
    effective: dict[str, list[str]] = {}
    for line in (quick.stdout if quick.returncode == 0 else machine.output("sshd", "-T")).splitlines():
        name, _, value = line.partition(" ")
        effective.setdefault(name.lower(), []).append(value)
    configured = {int(at.rpartition(":")[2].split()[0]) for at in effective.get("listenaddress", [])}
    of_socket, of_daemon = _socket_ports(machine), _daemon_ports(machine, request, effective)
    moved = [f"leaving port {port}" for port in sorted(of_daemon - configured - of_socket)]
    return Sshd(
        ports=sorted(configured | of_socket | of_daemon),
        unloaded=moved + _unloaded_restrictions(machine),
        effective=effective,
        reads_drop_ins=any(map(_INCLUDES_DROP_INS.match, machine.lines(_CONFIG))),
        password_exceptions=_password_exceptions(machine),
    )


def _socket_ports(machine: Machine) -> set[int]:
    if not (machine.has_systemd and machine.is_active("ssh.socket")):
        return set()
    listen = machine.output("systemctl", "show", "--property=Listen", "ssh.socket")
    return {int(port) for port in re.findall(r":(\d+) \(Stream\)", listen)}


def _daemon_ports(machine: Machine, request: ProbeRequest, effective: dict[str, list[str]]) -> set[int]:
    """With GatewayPorts, a port of sshd's may be somebody's tunnel."""
    ports = {at["port"] for at in listeners.read(machine, request) if at["process"] == "sshd"}
    now = ssh_login(machine)
    return ports if effective.get("gatewayports") == ["no"] else ports & {now["server_port"] if now else 0}


def _config_files(machine: Machine) -> list[str]:
    return [_CONFIG, *machine.glob(f"{_CONFIG}.d/*.conf")]


def _unloaded_restrictions(machine: Machine) -> list[str]:
    """sshd writes its pid file whenever it has read its configuration."""
    if not machine.exists("/run/sshd.pid"):
        return []
    loaded = machine.path("/run/sshd.pid").stat().st_mtime
    theirs = (path for path in _config_files(machine) if "hostprep" not in path)
    edited = [path for path in theirs if loaded < machine.path(path).stat().st_mtime <= time.time()]
    lines = [(path, line.strip()) for path in edited for line in machine.lines(path)]
    return [f"{line} in {path}" for path, line in lines if _RESTRICTS.match(line)]


def _password_exceptions(machine: Machine) -> list[str]:
    found = []
    for path in _config_files(machine):
        in_match = False
        for number, line in enumerate(machine.path(path).read_text(errors="replace").splitlines(), start=1):
            in_match = in_match or line.strip().lower().startswith("match ")
            if in_match and _PASSWORDS_ON.match(line.strip()):
                found.append(f"{path}:{number}")
    return found


@section
def last_login_method(machine: Machine, request: ProbeRequest) -> str | None:
    """How the operator last came in over SSH. It matters only at the console, where no login vouches."""
    if ssh_login(machine) or os.geteuid() != 0 or not machine.has_systemd:
        return None
    pattern = f"^Accepted \\S+ for {re.escape(operator.read(machine, request))} from "
    search = ("--quiet", "--output=cat", "--since=-30d", "--lines=1", "--reverse", f"--grep={pattern}")
    said = machine.run("journalctl", *search, *SSHD_JOURNAL_MATCH, timeout=10).stdout
    return said.split()[1] if said.startswith("Accepted ") else None


class PublicKeys(TypedDict):
    host: str | None
    user: str | None


@section
def public_keys(machine: Machine, request: ProbeRequest) -> PublicKeys:
    host = machine.text("/etc/ssh/ssh_host_ed25519_key.pub")
    user = None
    if machine.exists(paths.PEER_KEY) and os.geteuid() == 0:
        user = machine.output("ssh-keygen", "-y", "-P", "", "-f", str(machine.path(paths.PEER_KEY)))
    return PublicKeys(host=_bare(host), user=_bare(user))


def _bare(public_key: str | None) -> str | None:
    found = re.match(r"ssh-ed25519 [A-Za-z0-9+/=]+", public_key or "")
    return found[0] if found else None


@section
def may_filter_packets(machine: Machine, request: ProbeRequest) -> bool:
    found = re.search(r"^CapBnd:\s*(\w+)", machine.text("/proc/self/status") or "", re.MULTILINE)
    return found is None or bool(int(found[1], 16) >> _CAP_NET_ADMIN & 1)
