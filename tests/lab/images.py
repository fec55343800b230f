"""Builds the root file systems of nodes and the package repository that they install from."""

from typing import NamedTuple

from .cache import cached
from .chroot import BUILD_TIMEOUT, ISOLATED, run_in
from .processes import run


class Release(NamedTuple):
    mirror: str
    components: str
    kernel: str


DEBIAN = Release("http://deb.debian.org/debian", "main", "linux-image-cloud-amd64")
UBUNTU = Release("http://archive.ubuntu.com/ubuntu", "main universe", "linux-image-virtual")
RELEASES = {"bookworm": DEBIAN, "trixie": DEBIAN, "jammy": UBUNTU, "noble": UBUNTU, "resolute": UBUNTU}
DEFAULT_RELEASE = "bookworm"

USER = "admin"
USER_ID = 1000
REPOSITORY = "/srv/lab-repository"

SERVER_PACKAGES = "systemd systemd-sysv udev dbus libpam-systemd openssh-server sudo python3"
PREINSTALLED_PACKAGES = (
    "build-essential cmake ninja-build pkg-config git git-lfs curl ca-certificates rsync tmux htop numactl "
    "nvme-cli sysstat zstd pciutils ethtool jq python3-apt python3-venv python3-dev python3-psutil "
    "python3-packaging libaio-dev ufw iptables fail2ban python3-systemd unattended-upgrades"
)
# Everything that a node can install.
REPOSITORY_PACKAGES = f"{PREINSTALLED_PACKAGES} chrony nftables needrestart tuned tree mdadm"
ONLY_IN = {"trixie": " sudo-rs", "resolute": " sudo-rs"}

# A mirror that is a cache may serve Release files that have expired.
APT_OPTIONS = ['Acquire::Check-Valid-Until "false"', 'Acquire::Languages "none"']
DPKG_OPTIONS = [
    "force-unsafe-io",
    *(f"path-exclude=/usr/share/{folder}/*" for folder in ("doc", "info", "locale", "man")),
    # update-alternatives needs the manual's folders to exist.
    "path-include=/usr/share/man/man[1-9]",
]

SERVER_SCRIPT = f"""
groupadd --force --gid {USER_ID} {USER}
useradd --create-home --shell /bin/bash --uid {USER_ID} --gid {USER} {USER}
install -d -m 700 -o {USER} -g {USER} /home/{USER}/.ssh
echo '{USER} ALL=(ALL) NOPASSWD:ALL' > /etc/sudoers.d/{USER}
chmod 440 /etc/sudoers.d/{USER}
echo LANG=C.UTF-8 > /etc/default/locale
mkdir -p /var/log/journal {REPOSITORY}
rm -f /etc/apt/sources.list.d/* /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf /var/lib/dbus/machine-id
touch /etc/resolv.conf
echo 'deb [trusted=yes] file:{REPOSITORY} ./' > /etc/apt/sources.list
# The lab sets up the network itself, nodes have no LVM volumes to scrub, and nvme-cli's unit would
# fail for want of a kernel module.
systemctl mask networking.service e2scrub_reap.service nvmf-autoconnect.service
"""

INDEX_SCRIPT = """
apt-ftparchive packages . > Packages
apt-ftparchive release . > /tmp/Release
mv /tmp/Release Release
"""


def layers(release, preinstalled=False):
    """The folders that make up a node's root file system, lowest first."""
    return [base(release), _preinstalled(release)] if preinstalled else [base(release)]


def base(release):
    """A plain server: SSH, sudo and Python, with empty apt lists."""
    command = [
        "mmdebstrap",
        "--mode=root",
        "--variant=important",
        f"--include={SERVER_PACKAGES}",
        *(f"--aptopt={option}" for option in APT_OPTIONS),
        *(f"--dpkgopt={option}" for option in DPKG_OPTIONS),
        release,
    ]

    def build(folder):
        run([*ISOLATED, "--mount-proc", *command, folder, _source(release)], timeout=BUILD_TIMEOUT)
        run([*ISOLATED, "--net", "chroot", folder, "sh", "-ec", SERVER_SCRIPT])

    return cached(f"{release}-base", (command, _source(release), SERVER_SCRIPT), build)


def repository(release, packages=None, name="repository", components=""):
    """A flat apt repository of the packages and of all they need beyond the base image."""
    packages = packages or REPOSITORY_PACKAGES + ONLY_IN.get(release, "")
    below = layers(release)
    script = f"""
echo '{_source(release)}{components}' > /etc/apt/sources.list
apt-get update --error-on=any
apt-get install -y --download-only --no-install-recommends -o Dir::Cache::archives={REPOSITORY} {packages}
cd {REPOSITORY}
rm -r lock partial
{INDEX_SCRIPT}"""

    def build(folder):
        run_in(below, script, binds={folder: REPOSITORY}, online=True)

    return cached(f"{release}-{name}", (below[0].name, script), build)


def install_script(packages):
    """Installs from the bound repository, starting no service and leaving apt's lists empty."""
    return f"""
printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d
chmod +x /usr/sbin/policy-rc.d
apt-get update
apt-get install -y --no-install-recommends -o Dpkg::Use-Pty=0 {packages}
rm -rf /usr/sbin/policy-rc.d /var/lib/apt/lists/* /var/cache/apt/*.bin
"""


def _preinstalled(release):
    below, packages = layers(release), repository(release)
    # With its stock jail, fail2ban fails to start on a machine that has no auth.log.
    script = install_script(PREINSTALLED_PACKAGES) + "systemctl disable fail2ban.service"

    def build(folder):
        run_in(below, script, changes=folder, binds={packages: REPOSITORY})

    return cached(f"{release}-preinstalled", (packages.name, script), build)


def _source(release):
    if release not in RELEASES:
        raise ValueError(f"the lab has no release {release!r}; it knows {', '.join(RELEASES)}")
    return f"deb {RELEASES[release].mirror} {release} {RELEASES[release].components}"
