"""Says what the lab needs from the machine that runs it."""

import os
import platform
import shutil
from pathlib import Path

from . import cgroups

# Each program, and the Debian package that holds it.
CONTAINER_TOOLS = {
    "gpg": "gpg",
    "gpg-agent": "gpg-agent",
    "ip": "iproute2",
    "mmdebstrap": "mmdebstrap",
    "mount": "mount",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "ss": "iproute2",
    "ssh": "openssh-client",
    "ssh-keygen": "openssh-client",
    "systemd-nspawn": "systemd-container",
    "unshare": "util-linux",
}
VM_TOOLS = {"debugfs": "e2fsprogs", "mke2fs": "e2fsprogs", "qemu-system-x86_64": "qemu-system-x86"}
HOST_PACKAGES = sorted({"debian-archive-keyring", *CONTAINER_TOOLS.values(), *VM_TOOLS.values()})


def missing_requirements(vm=False):
    """The reasons why the lab cannot run here; empty if it can."""
    if platform.system() != "Linux":
        return ["the lab needs Linux"]
    tools = CONTAINER_TOOLS | VM_TOOLS if vm else CONTAINER_TOOLS
    reasons = [f"{tool} is missing (package {tools[tool]})" for tool in tools if not shutil.which(tool)]
    if vm and platform.machine() != "x86_64":
        reasons.append("the lab's VM needs an x86-64 machine")
    if os.geteuid() != 0:
        return ["the lab needs root", *reasons]
    if not _may_make_namespaces():
        reasons.append("the lab needs CAP_SYS_ADMIN and CAP_NET_ADMIN")
    if not os.access(cgroups.UNIFIED / "cgroup.subtree_control", os.W_OK):
        reasons.append("the lab needs a writable cgroup2 hierarchy")
    return reasons


def _may_make_namespaces():
    needed = 1 << 21 | 1 << 12
    effective = Path("/proc/self/status").read_text().split("CapEff:")[1].split()[0]
    return int(effective, 16) & needed == needed
