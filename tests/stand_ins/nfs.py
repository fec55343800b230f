"""A stand-in node that also plays mount units and exportfs. tests/e2e/test_vm_shared.py runs the real ones.

A mount is only a line of mountinfo. etab has a line for each folder and client, with a tab between them
(nfs-utils, support/nfs/exports.c, putexportent).
"""

import configparser

from tests.stand_ins.transport import StandInNode

MOUNTINFO = "/proc/self/mountinfo"


class NfsNode(StandInNode):
    def __init__(self, root, number):
        super().__init__(root, number)
        self.mounted = []  # the source of each mount that a unit has made

    def mount(self, source, point, fstype, device="0:60"):
        self.path(point).mkdir(parents=True, exist_ok=True)
        line = f"9 1 {device} / {point} rw - {fstype} {source} rw"
        self.put({MOUNTINFO: "\n".join([*self.lines(MOUNTINFO), line]) + "\n"})

    def unmount(self, point):
        kept = [line for line in self.lines(MOUNTINFO) if line.split()[4] != point]
        self.put({MOUNTINFO: "\n".join(kept) + "\n"})

    def source_at(self, point):
        return next((row[-2] for row in map(str.split, self.lines(MOUNTINFO)) if row[4] == point), None)

    def exports(self):
        return [line.replace("\t", " ").partition("(")[0] for line in self.lines("/var/lib/nfs/etab")]

    def install(self, package):
        super().install(package)
        if package.startswith("nfs-"):
            super().install("rpcbind")

    def run(self, *argv, timeout=30):
        if argv[0] == "umount":
            self.unmount(argv[-1])
            return self.said()
        if argv[0] == "exportfs" or argv[1:] == ("start", "--", "nfs-server.service"):
            tables = [*self.lines("/etc/exports"), *self.lines("/etc/exports.d/hostprep.exports")]
            rows = [line.replace(" ", "\t", 1) for line in tables if line.startswith("/")]
            self.put({"/var/lib/nfs/etab": "\n".join(rows)})
        if argv[:2] == ("systemctl", "start") and argv[-1].endswith(".mount"):
            unit = configparser.ConfigParser()
            unit.read(self.path(f"/etc/systemd/system/{argv[-1]}"))
            self.mount(unit["Mount"]["What"], unit["Mount"]["Where"], unit["Mount"]["Type"])
            self.mounted.append(unit["Mount"]["What"])
        return self.said() if argv[0] == "exportfs" else super().run(*argv, timeout=timeout)
