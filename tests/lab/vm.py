"""A node that is a QEMU virtual machine, with a kernel, two NUMA nodes and NVMe disks of its own."""

import shlex
import subprocess

from . import vm_image
from .node import Node
from .processes import run

FIRST_PORT = 2200
NODE_MEMORY_MIB = 1024
NVME_SIZES = [1 << 30, 256 << 20, 256 << 20]
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 cryptomgr.notests mitigations=off"


class VirtualMachine(Node):
    """Reached through a port on the controller's loopback; it sees the controller as 10.0.2.2."""

    connect_timeout = 30
    boot_timeout = 400

    def __init__(self, lab, name, number):
        super().__init__(lab, name, number)
        self.addresses = {"loopback": "127.0.0.1"}
        self.port = FIRST_PORT + number

    def run(self, command, check=True, timeout=600, input=None):
        """Run a shell command as root, through SSH and sudo."""
        return self.ssh(f"sudo sh -c {shlex.quote(command)}", check=check, timeout=timeout, input=input)

    def power_on(self, wait_for_ssh=True):
        if self._process is None or self._process.poll() is not None:
            with open(self.console_log, "w") as log:
                self._process = self.lab.popen(self._command(), stdout=log, stderr=subprocess.STDOUT)
        self._wait_for_boot(wait_for_ssh)

    def power_off(self):
        """Pull the plug: what the guest has not written to its disks is lost."""
        if self._process is not None:
            self._close_ssh_masters()
            self._process.kill()
            self._process.wait()
            self._process = None

    def reboot(self, wait_for_ssh=True):
        # The connection may close before the command's status arrives.
        self.run("systemctl poweroff", check=False)
        self._process.wait(self.boot_timeout)
        self.power_off()
        self.power_on(wait_for_ssh)

    def _wait_for_boot(self, wait_for_ssh):
        # Watching the console costs the guest nothing, and works when SSH is blocked.
        self._wait_for(
            lambda: vm_image.BOOTED.encode() in self.console_log.read_bytes(), "the end of the boot"
        )
        if wait_for_ssh:
            self._wait_for(self._has_booted, "an SSH login")

    def _create(self, release):
        self._image = vm_image.image(release)
        run(["cp", "--sparse=always", "--reflink=auto", self._image / "disk", self.folder / "disk"])
        self._write_identity(self.folder / "identity")
        self._copy_to_disk(self.folder / "identity")
        for index, size in enumerate(NVME_SIZES):
            with open(self.folder / f"nvme{index}", "wb") as disk:
                disk.truncate(size)
        run(["mke2fs", "-q", "-t", "ext4", "-U", vm_image.DATA_UUID, self.folder / "nvme0"])

    def _copy_to_disk(self, tree):
        """debugfs writes into the file system without mounting it."""
        commands = []
        for file in (path for path in tree.rglob("*") if path.is_file()):
            commands += [
                f"cd /{file.parent.relative_to(tree)}",
                f"rm {file.name}",
                f"write {file} {file.name}",
                f"set_inode_field {file.name} uid {file.stat().st_uid}",
                f"set_inode_field {file.name} gid {file.stat().st_gid}",
            ]
        run(["debugfs", "-w", "-f", "-", self.folder / "disk"], input="\n".join(commands) + "\n")

    def _command(self):
        options = [
            ("-machine", "q35,sata=off,smbus=off,i8042=off"),
            ("-accel", "tcg,thread=multi"),
            ("-cpu", "qemu64"),
            ("-smp", "2,sockets=2"),
            ("-m", 2 * NODE_MEMORY_MIB),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-kernel", self._image / "kernel"),
            ("-initrd", self._image / "initrd"),
            ("-append", KERNEL_ARGUMENTS),
            ("-drive", f"file={self.folder}/disk,format=raw,cache=unsafe,if=virtio"),
            ("-netdev", f"user,id=net,restrict=on,hostfwd=tcp:{self.address}:{self.port}-:22"),
            ("-device", "virtio-net-pci,netdev=net,romfile="),
            ("-device", "virtio-rng-pci"),
        ]
        for index in range(2):
            options += [
                ("-object", f"memory-backend-ram,id=memory{index},size={NODE_MEMORY_MIB}M"),
                ("-numa", f"node,nodeid={index},cpus={index},memdev=memory{index}"),
            ]
        for index in range(len(NVME_SIZES)):
            options += [
                ("-drive", f"file={self.folder}/nvme{index},format=raw,cache=unsafe,if=none,id=nvme{index}"),
                ("-device", f"nvme,drive=nvme{index},serial=lab{index}"),
            ]
        return ["qemu-system-x86_64", "-nodefaults", *(word for option in options for word in option)]
