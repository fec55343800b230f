"""Stand-in for a node: a folder as its root, with systemd, ufw and sshd played by a few lines of Python."""

import os
import subprocess
from pathlib import Path

from hostprep.config.schema import Config
from hostprep.config.validation import validate
from hostprep.config.yamlfile import parse_yaml
from hostprep.fleet.cluster import Cluster
from hostprep.node.probe.collect import HEALTH, SECTIONS, take_snapshot
from hostprep.node.system import published_ports
from hostprep.node.system.machine import Machine
from hostprep.node.writer.kinds.published_ports import UNIT as PUBLISHED_PORTS_UNIT
from hostprep.provision.host import Host
from hostprep.provision.planner import PARTS, plan_host, request_for

STOCK_FILES = {
    "/etc/os-release": 'ID=ubuntu\nVERSION_ID="24.04"\nPRETTY_NAME="Ubuntu 24.04"\n',
    "/etc/machine-id": "0123\n",
    "/etc/hosts": "127.0.0.1 localhost\n",
    "/var/lib/dpkg/status": "",
    "/run/systemd/system/.keep": "",
    "/etc/systemd/system/.keep": "",
    "/sys/bus/pci/devices/.keep/vendor": "",
    "/proc/sys/kernel/random/boot_id": "boot-1\n",
    "/proc/self/mountinfo": "1 0 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n",
    "/proc/sys/vm/swappiness": "60\n",
    "/proc/sys/kernel/numa_balancing": "1\n",
    "/sys/kernel/mm/transparent_hugepage/enabled": "[always] madvise never\n",
    "/sys/kernel/mm/transparent_hugepage/defrag": "always defer defer+madvise [madvise] never\n",
}
UFW_FILES = {
    "/lib/ufw/ufw-init": "",
    "/etc/ufw/ufw.conf": "# Start on boot?\nENABLED=no\nLOGLEVEL=low\n",
    "/etc/default/ufw": 'IPV6=yes\nDEFAULT_INPUT_POLICY="DROP"\n',
    "/etc/ufw/user.rules": "*filter\n### RULES ###\nCOMMIT\n",
    "/etc/ufw/user6.rules": "*filter\n### RULES ###\n\n### END RULES ###\nCOMMIT\n",
}
UFW_CHAINS = (
    "-P INPUT DROP\n-N ufw-user-input\n-A INPUT -j ufw-before-input\n-A ufw-before-input -j ufw-user-input\n"
)
# The sections that ask the real kernel, NVML, sshd or the network whatever the root is.
STAND_IN_SECTIONS = {
    "nvml": {"fault": {"code": 12, "message": "NVML Shared Library Not Found"}, "driver": None, "gpus": []},
    "addresses": [],
    "nfs_unreached": {},
    "login": {"client": "198.51.100.9", "client_port": 50000, "server_port": 22},
    "last_login_method": None,
    "public_keys": {"host": None, "user": None},
    "sshd": {
        "ports": [22],
        "effective": {"passwordauthentication": ["yes"], "kbdinteractiveauthentication": ["no"]},
        "reads_drop_ins": True,
        "password_exceptions": [],
        "unloaded": [],
    },
}


def configuration(text=""):
    document = parse_yaml(text, "hostprep.yaml")
    return validate(Config, document.data, document.where)


class StandInMachine(Machine):
    def __init__(self, root, files=None):
        super().__init__(root)
        self.sections = dict(STAND_IN_SECTIONS)
        self.active, self.enabled, self.masked = {"ssh.service"}, set(), set()
        self.loaded = {"firewall": None}  # what each daemon read at its last reload
        self.tables = {}  # what iptables-restore has loaded, by tool and table
        self.put(STOCK_FILES | (files or {}))

    def put(self, files):
        for name, content in files.items():
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def add_gpus(self, count, vendor="0x10de", driver=None):
        for _ in range(count):
            folder = f"/sys/bus/pci/devices/0000:{len(self.names('/sys/bus/pci/devices')):02x}:00.0"
            self.put(
                {f"{folder}/vendor": vendor, f"{folder}/device": "0x2330", f"{folder}/class": "0x030200"}
            )
            if driver:
                self.path(f"{folder}/driver").symlink_to(f"../../drivers/{driver}")

    def contents(self, *folders):
        """Every path under the folders, with its mode and bytes."""
        found = [
            Path(top, name) for f in folders for top, ds, fs in os.walk(self.path(f)) for name in ds + fs
        ]
        return {
            str(path.relative_to(self.root)): (path.lstat().st_mode, path.is_file() and path.read_bytes())
            for path in found
        }

    def snapshot(self, request):
        wanted = SECTIONS + HEALTH * request.health
        snapshot = take_snapshot(self, request, [s for s in wanted if s.name not in self.sections])
        snapshot.sections.update({name: {"value": value} for name, value in self.sections.items()})
        return snapshot

    def host(self, text="", parts=PARTS, cluster=None, **options):
        config = configuration(text)
        return Host(
            "node1", config, self.snapshot(request_for(config, parts)), cluster or Cluster(), **options
        )

    def plan(self, part, text="", **options):
        parts = [known for known in PARTS if known.name.startswith(part)]
        return plan_host(self.host(text, parts, **options), parts)

    def run(self, *argv, timeout=30):
        said = ""
        if argv[0] == "systemctl":
            said = self._systemctl(argv[1], argv[-1])
        elif argv[0].endswith("tables-restore"):
            self._restore(argv[0].removesuffix("-restore"), Path(argv[-1]).read_text().splitlines())
        elif argv[0] in ("iptables", "ip6tables") and "--table" in argv:
            said = "\n".join(self.tables.get((argv[0], argv[argv.index("--table") + 1]), []))
        elif argv[0] in ("iptables", "ip6tables"):
            said = (
                UFW_CHAINS + self.loaded["firewall"]["etc/ufw/user.rules"][1].decode()
                if self.loaded["firewall"]
                else ""
            )
        elif argv[0].endswith("ufw-init"):
            self.loaded["firewall"] = self.contents("/etc/ufw") if argv[1] == "force-reload" else None
        elif argv[0] == "findmnt":
            return super().run(*argv)
        else:
            assert argv[0] in ("sync", "sshd", "fail2ban-client"), f"the stand-in does not play {argv}"
        return subprocess.CompletedProcess(argv, 0, said, "")

    def _restore(self, tool, lines):
        """iptables-restore --noflush, which empties only the chains that it declares."""
        declared = [line[1:].split()[0] for line in lines if line.startswith(":")]
        table = [
            rule for rule in self.tables.get((tool, lines[0][1:]), []) if rule.split()[1] not in declared
        ]
        table += [f"-N {chain}" for chain in declared]
        for verb, _, rule in (line.partition(" ") for line in lines):
            if verb in ("-A", "-I"):
                table.append(f"-A {rule}")
            elif verb in ("-D", "-X"):
                table.remove(f"{'-A' if verb == '-D' else '-N'} {rule}")
        self.tables[tool, lines[0][1:]] = table

    def _systemctl(self, verb, unit):
        if (verb, unit) == ("restart", PUBLISHED_PORTS_UNIT):
            wanted = published_ports.wanted_rules(self.root, published_ports.remembered_docker(self.root))
            published_ports.load(self.root, self.run, wanted)
        if verb == "is-enabled":
            return "masked" if unit in self.masked else "enabled" if unit in self.enabled else "disabled"
        if verb == "show":
            return f"ActiveState={'active' if unit in self.active else 'inactive'}\n"
        if verb in ("enable", "disable"):
            (self.enabled.add if verb == "enable" else self.enabled.discard)(unit)
        elif verb in ("start", "restart", "stop"):
            (self.active.discard if verb == "stop" else self.active.add)(unit)
        elif verb == "reload":
            self.loaded["sshd"] = self.contents("/etc/ssh")
        elif verb == "daemon-reload":
            self.loaded["systemd"] = self.contents("/etc/systemd/user")
        return ""
