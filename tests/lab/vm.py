"""A node that is a QEMU virtual machine, with a kernel, two NUMA nodes and NVMe disks of its own."""

import shlex
import subprocess
from typing import NamedTuple

from . import network, vm_image
from .node import Node
from .processes import run

FIRST_PORT = 2200
NVME_SIZES = [1 << 30, 256 << 20, 256 << 20]
KERNEL_ARGUMENTS = "root=/dev/vda rw console=ttyS0 quiet net.ifnames=0 cryptomgr.notests mitigations=off"


class Hardware(NamedTuple):
    disks: list | None = None  # sizes of blank NVMe disks; by default there are three, the first one at /data
    drives: tuple = ()  # read-only images, which become /dev/vdb and so on
    cpu: str = "qemu64"
    memory_mib: int = 2048


class VirtualMachine(Node):
    """On the lab's networks, like a container, or else behind a port on the controller's loopback.

    From behind the port it sees the controller as 10.0.2.2.
    """

    connect_timeout = 30
    boot_timeout = 400

    def __init__(self, lab, name, number, networks, hardware):
        super().__init__(lab, name, number)
        self.networks, self.hardware = networks, hardware
        self.addresses = {each: network.address(each, number) for each in networks}
        if not networks:
            self.addresses, self.port = {"loopback": "127.0.0.1"}, FIRST_PORT + number
        sizes = NVME_SIZES if hardware.disks is None else hardware.disks
        self.disks = {self.folder / f"nvme{index}": size for index, size in enumerate(sizes)}

    def cut_link(self):
        network.set_links(self.lab.name, self.number, self.networks, "down")

    def restore_link(self):
        network.set_links(self.lab.name, self.number, self.networks, "up")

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
        for path, size in self.disks.items():
            with open(path, "wb") as disk:
                disk.truncate(size)
        if self.hardware.disks is None:
            run(["mke2fs", "-q", "-t", "ext4", "-U", vm_image.DATA_UUID, self.folder / "nvme0"])
        else:
            (self.folder / "identity/etc/fstab").write_text("/dev/vda / ext4 defaults 0 0\n")
        if self.networks:
            network.add_taps(self.lab.name, self.number, self.networks)
            self._write_network(self.folder / "identity/etc/systemd/network")
        self._copy_to_disk(self.folder / "identity")

    def _write_network(self, folder):
        """The files sort before the image's own, and the first that matches a card counts."""
        folder.mkdir(parents=True)
        for index, (name, address) in enumerate(self.addresses.items()):
            gateway = "" if index else f"Gateway={network.address(name, network.CONTROLLER_NUMBER)}\n"
            text = f"[Match]\nName=eth{index}\n\n[Network]\nAddress={address}/24\n{gateway}"
            (folder / f"10-eth{index}.network").write_text(text)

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
            ("-cpu", self.hardware.cpu),
            ("-smp", "2,sockets=2"),
            ("-m", self.hardware.memory_mib),
            ("-display", "none"),
            ("-serial", "stdio"),
            ("-kernel", self._image / "kernel"),
            ("-initrd", self._image / "initrd"),
            ("-append", KERNEL_ARGUMENTS),
            ("-drive", f"file={self.folder}/disk,format=raw,cache=unsafe,if=virtio"),
            *(("-drive", f"file={path},format=raw,readonly=on,if=virtio") for path in self.hardware.drives),
            *self._network_options(),
            ("-device", "virtio-rng-pci"),
        ]
        for index in range(2):
            options += [
                ("-object", f"memory-backend-ram,id=memory{index},size={self.hardware.memory_mib // 2}M"),
                ("-numa", f"node,nodeid={index},cpus={index},memdev=memory{index}"),
            ]
        for index, path in enumerate(self.disks):
            options += [
                ("-drive", f"file={path},format=raw,cache=unsafe,if=none,id=nvme{index}"),
                ("-device", f"nvme,drive=nvme{index},serial=lab{index}"),
            ]
        return ["qemu-system-x86_64", "-nodefaults", *(word for option in options for word in option)]

    def _network_options(self):
        if not self.networks:
            yield "-netdev", f"user,id=net,restrict=on,hostfwd=tcp:{self.address}:{self.port}-:22"
            yield "-device", "virtio-net-pci,netdev=net,romfile="
        for name in self.networks:
            yield "-netdev", f"tap,id={name},ifname={name}{self.number},script=no,downscript=no"
            yield "-device", f"virtio-net-pci,netdev={name},mac={network.mac(name, self.number)},romfile="
