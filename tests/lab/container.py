"""A node that is a systemd-nspawn container on an overlay of a cached image."""

import contextlib
import os
import re
import subprocess
import threading
from pathlib import Path

from . import cgroups, images, network, training
from .chroot import PATH, overlay_command
from .node import Node
from .processes import run, start

# What systemd-nspawn exits with when the container asks for a reboot.
REBOOT_REQUESTED = 133
ROOT_ENVIRONMENT = {"PATH": PATH, "HOME": "/root", "USER": "root", "LOGNAME": "root", "LANG": "C.UTF-8"}


class Container(Node):
    def __init__(self, lab, name, number, networks):
        super().__init__(lab, name, number)
        self.addresses = {each: network.address(each, number) for each in networks}
        self.root = self.folder / "root"
        self._namespace = f"{lab.name}-{number}"
        self._cgroup = f"{lab.name}/node-{number}"
        self.shares = {}
        self._binds = []
        self._power = threading.RLock()

    def run(self, command, check=True, timeout=300, input=None):
        """Run a shell command as root, without SSH."""
        with self._power:
            init = self._find_init()
        if init is None:
            raise ProcessLookupError(f"{self.name} is not running")
        # nsenter alone would keep our capabilities, and with them the power to set this machine's clock.
        mask = int(re.search(r"CapBnd:\s*(\w+)", Path(f"/proc/{init}/status").read_text())[1], 16)
        kept = "".join(f",+cap_{bit}" for bit in range(mask.bit_length()) if mask >> bit & 1)
        confined = ["setpriv", "--inh-caps=-all", f"--bounding-set=-all{kept}"]
        argv = [*confined, "nsenter", f"--target={init}", "--all", "--root", "--wd", "sh", "-c", command]
        return run(argv, check=check, timeout=timeout, input=input, env=ROOT_ENVIRONMENT, umask=0o022)

    def power_on(self, wait_for_ssh=True):
        with self._power:
            if self._process is None:
                self._start()
        self._wait_for(self._find_init, "the start of systemd")
        self._wait_for(self._has_booted, "the end of the boot")
        if wait_for_ssh:
            self._wait_for(self._answers_ssh, "an answer from sshd")

    def power_off(self):
        """Pull the plug: nothing shuts down, and peers see silence instead of closed connections."""
        with self._power:
            process, self._process = self._process, None
            if process is None:
                return
            self.cut_link()
            cgroups.destroy(self._cgroup)
            process.wait()
            self._close_ssh_masters()
            network.unplug(self.lab.name, self._namespace, self.number, self.addresses)

    def reboot(self, wait_for_ssh=True):
        with self._power:
            if self._process is None:
                raise ProcessLookupError(f"{self.name} is not running")
            self._process.terminate()
            self._process.wait(self.boot_timeout)
            self.power_off()
        self.power_on(wait_for_ssh)

    def cut_link(self):
        network.set_links(self.lab.name, self.number, self.addresses, "down")

    def restore_link(self):
        network.set_links(self.lab.name, self.number, self.addresses, "up")

    def _create(self, release, preinstalled, with_training, pci, binds, routing):
        self._routing = routing
        layers = images.layers(release, preinstalled)
        self._binds = [(images.repository(release), images.REPOSITORY), *binds.items()]
        run(overlay_command(layers, self.folder / "upper", self.folder / "work", self.root))
        self._write_identity(self.root)
        if with_training:
            self._binds += training.binds(release).items()
            (self.root / "etc/pip.conf").write_text(training.PIP_CONF)
            (self.root / "etc/pip.conf").chmod(0o644)
        if pci is not None:
            self._binds.append((self._write_pci_devices(pci), "/sys/bus/pci/devices"))

    def _write_pci_devices(self, devices):
        folder = self.folder / "pci"
        folder.mkdir()
        for slot, attributes in devices.items():
            (folder / slot).mkdir()
            for name, value in attributes.items():
                if name == "driver":
                    (folder / slot / name).symlink_to(f"../../drivers/{value}")
                else:
                    (folder / slot / name).write_text(f"{value}\n")
        run(["chmod", "-R", "a+rX", folder])
        return folder

    def _start(self):
        # A new namespace on every boot, so that firewall rules are lost as on a real machine.
        network.plug(self.lab.name, self._namespace, self.number, list(self.addresses))
        argv = [
            *cgroups.create(self._cgroup),
            *network.inside(self._namespace),
            "systemd-nspawn",
            "--boot",
            f"--directory={self.root}",
            f"--machine={self._namespace.replace('_', '-')}",
            f"--hostname={self.name}",
            "--register=no",
            "--keep-unit",
            "--console=read-only",
            "--link-journal=no",
            "--resolv-conf=off",
            "--timezone=off",
            "--capability=CAP_NET_ADMIN",
            "--drop-capability=CAP_SYS_TIME,CAP_SYS_MODULE",
            *(f"--bind-ro={Path(source).resolve()}:{target}" for source, target in self._binds),
            *(f"--bind={Path(source).resolve()}:{target}" for source, target in self.shares.items()),
        ]
        # Every supported release boots with cgroup2 alone, whatever this machine uses.
        env = {
            "PATH": os.environ["PATH"],
            "SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1",
            "SYSTEMD_NSPAWN_LOCK": "0",
            # "network" opens /proc/sys/net alone, where only the node's own namespace's values can be set.
            "SYSTEMD_NSPAWN_API_VFS_WRITABLE": "network" if self._routing else "no",
        }
        with open(self.console_log, "a") as log:
            self._process = start(argv, env=env, stdout=log, stderr=subprocess.STDOUT, umask=0o022)
        threading.Thread(target=self._follow, args=[self._process], daemon=True).start()

    def _follow(self, process):
        """Play the hardware when the node reboots or powers off by itself."""
        status = process.wait()
        with self._power:
            if self._process is process and status in (0, REBOOT_REQUESTED):
                self.power_off()
                if status == REBOOT_REQUESTED:
                    self._start()

    def _find_init(self):
        for pid in cgroups.members(cgroups.UNIFIED / self._cgroup / "payload/init.scope"):
            with contextlib.suppress(OSError):
                if re.search(r"^NSpid:.*\t1$", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE):
                    return pid
        return None

    def _answers_ssh(self):
        return self.ssh("true").returncode == 0
