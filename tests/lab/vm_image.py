"""Builds the virtual machine's kernel, initramfs and disk."""

import shlex

from . import images
from .cache import cached
from .chroot import BUILD_TIMEOUT, ISOLATED, overlay_command, run_in, scratch_beside
from .processes import run

DATA_UUID = "6c0b7a52-3f1e-4d0a-9b57-1d2f8e4c7a10"
DISK_SIZE = "4G"
BOOTED = "lab: booted"
# What the VM can install, from a repository on its own disk.
INSTALLABLE_PACKAGES = "chrony xfsprogs nfs-common nfs-kernel-server rclone"

# Every module and every process that a boot does without saves time under emulation.
BEFORE_KERNEL = """
mkdir -p /etc/initramfs-tools/conf.d /usr/share/initramfs-tools/modules.d
printf 'virtio_pci\\nvirtio_blk\\next4\\n' > /usr/share/initramfs-tools/modules.d/lab
printf 'MODULES=list\\nCOMPRESS=zstd\\nCOMPRESSLEVEL=1\\nRESUME=none\\n' > /etc/initramfs-tools/conf.d/lab
"""
AFTER_KERNEL = f"""
cat > /etc/fstab <<END
/dev/vda / ext4 defaults 0 0
UUID={DATA_UUID} /data ext4 defaults 0 2
END
mkdir /data
# The VM boots from a copy outside its disk, and xfsprogs would spend minutes on a new one.
echo update_initramfs=no > /etc/initramfs-tools/update-initramfs.conf
cat > /etc/systemd/network/lab.network <<END
[Match]
Name=eth0

[Network]
Address=10.0.2.15/24
Gateway=10.0.2.2
END
cat > /etc/systemd/system/lab-booted.service <<END
[Unit]
Description=Tell the lab that the boot has ended
After=multi-user.target

[Service]
ExecStart=/bin/sh -c 'echo "{BOOTED}" > /dev/ttyS0'

[Install]
WantedBy=multi-user.target
END
systemctl enable lab-booted.service
ln -s /lib/systemd/system/systemd-networkd.service /etc/systemd/system/multi-user.target.wants/
systemctl mask getty-static.service getty@tty1.service serial-getty@ttyS0.service
"""
COPY_REPOSITORY = f"""
apt-get update
mkdir /tmp/repository
cd /tmp/repository
apt-get install -qq --print-uris --no-install-recommends {INSTALLABLE_PACKAGES} | while read -r _ file _; do
    cp "{images.REPOSITORY}/$file" .
done
{images.INDEX_SCRIPT}
umount {images.REPOSITORY}
mv ./* {images.REPOSITORY}
rm -rf /tmp/repository /var/lib/apt/lists/* /var/cache/apt/*.bin
"""


def image(release):
    """A folder that holds `kernel`, `initrd` and `disk`."""
    layers = images.layers(release, preinstalled=True)
    kernel = f"{images.RELEASES[release].kernel} initramfs-tools"
    repository = images.repository(release, f"{kernel} mdadm {INSTALLABLE_PACKAGES}", "vm-repository")
    script = "\n".join(
        [
            BEFORE_KERNEL,
            images.install_script(kernel),
            # Set aside before mdadm makes the initramfs load every RAID level, which is slow.
            "cp /boot/initrd.img-* /boot/lab-initrd",
            images.install_script("mdadm"),
            AFTER_KERNEL,
            COPY_REPOSITORY,
        ]
    )

    def build(folder):
        with scratch_beside(folder) as scratch:
            top, root = scratch / "top", scratch / "root"
            run_in(layers, script, changes=top, binds={repository: images.REPOSITORY})
            steps = [
                overlay_command([*layers, top], scratch / "upper", scratch / "work", root),
                ["cp", str(next(top.glob("boot/vmlinuz-*"))), f"{folder}/kernel"],
                ["cp", f"{top}/boot/lab-initrd", f"{folder}/initrd"],
                ["mke2fs", "-q", "-t", "ext4", "-d", str(root), f"{folder}/disk", DISK_SIZE],
            ]
            run([*ISOLATED, "sh", "-ec", "\n".join(map(shlex.join, steps))], timeout=BUILD_TIMEOUT)

    return cached(f"{release}-vm", (layers[-1].name, repository.name, script, DISK_SIZE), build)
