"""Someone at the lab's controller, who types hostprep commands in a project folder."""

import json
import re
import shlex
import sys
from pathlib import Path

HOSTPREP = Path(sys.executable).with_name("hostprep")


class Operator:
    def __init__(self, lab, folder, program=HOSTPREP):
        self.lab = lab
        self.folder = folder
        self.program = program
        self.env = {"XDG_STATE_HOME": folder / ".state", "XDG_CACHE_HOME": folder / ".cache"}

    def manage(self, *nodes, **variables):
        self.lab.inventory(self.folder / "hosts.ini", nodes, **variables)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def configure(self, text):
        self.write("hostprep.yaml", text)

    def run(self, command, status=0, env=None, timeout=900):
        done = self.lab.run(self._argv(command), cwd=self.folder, env=self.env | (env or {}), timeout=timeout)
        done.said = done.stdout + done.stderr
        assert "Traceback" not in done.stderr, done.said
        assert status is None or done.returncode == status, f"{command}: {done.returncode}\n{done.said}"
        return done

    def start(self, command):
        # Tests that were started in the background have SIGINT ignored.
        argv = ["env", "--default-signal=INT", *self._argv(command)]
        return self.lab.popen(argv, cwd=self.folder, env=self.env)

    def hosts(self, command, status=0, **options):
        """The hosts of the command's JSON, by name."""
        document = json.loads(
            self.run(re.sub(r"(?= -- )|$", " --json", command, count=1), status, **options).stdout
        )
        assert document["version"] == 1
        return {host["name"]: host for host in document["hosts"]}

    def _argv(self, command):
        words = shlex.split(command)
        end = words.index("--") if "--" in words else len(words)
        return [self.program, *words[:end], "-i", "hosts.ini", *words[end:]]


def names(changes):
    return {change["name"] for change in changes}


def findings(host):
    return {finding["id"]: finding for finding in host["findings"]}


def fingerprint(node, *folders):
    """Every path under the folders with its type, mode, owner and content, taken without hostprep."""
    where = " ".join(folders or ("/etc", "/home", "/data"))
    listing = f"find {where} -name .ansible -prune -o -name .sudo_as_admin_successful -prune -o"
    script = f"{listing} -printf '%p %y %m %u:%g %l\\n'; {listing} -type f -exec sha256sum {{}} +"
    return set(node.run(f"({script}) 2>/dev/null", check=False).stdout.splitlines())
