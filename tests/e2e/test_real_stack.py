"""The slow proofs: Debian's real driver, real Docker, and a real reboot."""

import json
import subprocess

import pytest

from tests.e2e.ubuntu import DISGUISE, MIRROR, configure
from tests.lab import images
from tests.stand_ins.hardware import MACHINES, bus, devices

pytestmark = [pytest.mark.lab, pytest.mark.full]


def debian_with(lab, operator, mirror, name, packages):
    """A node with one H100 on its bus, which can install these of Debian's real packages."""
    archive = images.repository("bookworm", packages, name, " contrib non-free non-free-firmware")
    binds = {archive: "/srv/more", mirror.folder: MIRROR}
    node = lab.container("node1", preinstalled=True, pci=bus(devices(1, "0x2331")), binds=binds)
    node.run("echo 'deb [trusted=yes] file:/srv/more ./' >> /etc/apt/sources.list")
    operator.manage(node)
    configure(operator)
    return node


def test_debians_driver_installs_and_builds_through_dkms(lab, operator, mirror):
    packages = "nvidia-open-kernel-dkms libcuda1 nvidia-smi nvidia-persistenced linux-headers-amd64"
    node = debian_with(lab, operator, mirror, "driver", packages)

    assert "not yet loaded" in operator.run("apply --only driver", status=3, timeout=2400).stdout

    assert node.run("dkms status").stdout.strip().endswith("x86_64: installed")
    assert node.run("ls /lib/modules/*/updates/dkms/nvidia*open.ko").stdout
    assert operator.hosts("apply --only driver", status=3)["node1"]["changes"] == []
    assert "installed but not loaded" in operator.run("doctor", status=1).stdout


def test_real_docker_starts_with_the_merged_configuration(lab, operator, mirror):
    node = debian_with(lab, operator, mirror, "docker", "docker.io")
    # What Docker needs in order to run inside a container, and what the merge has to keep.
    theirs = {"storage-driver": "vfs", "bridge": "none", "iptables": False, "ip-forward": False}
    node.run("install -Dm644 /dev/stdin /etc/docker/daemon.json", input=json.dumps(theirs))

    operator.run("apply --only containers")

    info = json.loads(node.run("docker info --format '{{json .}}'").stdout)
    assert (info["Driver"], info["Runtimes"]["nvidia"]["path"]) == ("vfs", "nvidia-container-runtime")
    operator.run("plan --only containers --check")


@pytest.mark.vm
def test_on_the_vm_reboot_continues_to_an_empty_plan(lab, operator, mirror):
    vm = lab.vm("vm1")
    operator.manage(vm, ansible_ssh_timeout=60)
    for slot, attributes in MACHINES["2xH100"].items():
        (mirror.folder / "pci" / slot).mkdir(parents=True)
        for name, value in attributes.items():
            (mirror.folder / "pci" / slot / name).write_text(value)
    packed = subprocess.run(
        f"tar -czC {mirror.folder} ubuntu pci | base64", shell=True, capture_output=True, text=True
    )
    vm.run(f"mkdir {MIRROR}; base64 -d | tar -xzC {MIRROR}", input=packed.stdout)
    vm.run(f"echo '{MIRROR}/pci /sys/bus/pci/devices none bind' >> /etc/fstab; mount -a")
    vm.run(f"{DISGUISE}apt-get update && apt-get install -y linux-image-generic")
    first_boot = vm.run("cat /proc/sys/kernel/random/boot_id").stdout

    applied = operator.hosts("apply --only driver --reboot", timeout=2400)["vm1"]

    assert applied["status"] == "changed"
    assert vm.run("cat /proc/sys/kernel/random/boot_id").stdout != first_boot
    assert vm.run("systemctl is-active nvidia-fabricmanager hostprep-gpu").stdout.split() == ["active"] * 2
    assert operator.hosts("plan --only driver --check")["vm1"]["changes"] == []
