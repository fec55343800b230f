"""ansible-playbook as a child process: its output goes to the log, and its events come back."""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Collection
from functools import cache
from pathlib import Path

from hostprep.assets import PLAYBOOKS
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import Failure, explain
from hostprep.fleet.runs import Run

# Hears of a host and the task that it has come to.
OnTask = Callable[[str, str], None]

# The user's ansible.cfg holds for everything else, host key checking included.
_SETTINGS = {
    # Ansible refuses to start outside a UTF-8 locale.
    "LC_ALL": "C.UTF-8" if sys.platform == "linux" else "en_US.UTF-8",
    "ANSIBLE_NOCOLOR": "true",
    "ANSIBLE_FORCE_COLOR": "false",
    "ANSIBLE_RETRY_FILES_ENABLED": "false",
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_HOST_PATTERN_MISMATCH": "warning",
    "ANSIBLE_RUN_TAGS": "all",
    "ANSIBLE_NO_LOG": "false",
    # One command is several playbooks, and hostprep asks once for all of them.
    "ANSIBLE_ASK_PASS": "false",
    "ANSIBLE_ASK_VAULT_PASS": "false",
    "ANSIBLE_BECOME_ASK_PASS": "false",
}


@cache
def _ansible_playbook() -> list[str]:
    """This interpreter's, not PATH's. Ansible looks beside its script for the helper that types passwords."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    scripts = [Path(sysconfig.get_path("scripts", scheme), "ansible-playbook") for scheme in schemes]
    entry = next(([str(script)] for script in scripts if script.is_file()), ["-m", "ansible.cli.playbook"])
    # -P keeps the current folder's modules out of it.
    return [sys.executable, "-P", *entry]


class Ansible:
    def __init__(self, connection: Connection, run: Run) -> None:
        self.connection = connection
        self.run = run

    def play(
        self, playbook: str, folder: Path, hosts: Collection[str] | None, on_task: OnTask | None = None
    ) -> dict[str, Failure]:
        """Run a playbook on the files in `folder`, and return the hosts that did not get through it."""
        arguments, secrets = self.connection.arguments(self.run.scratch)
        if hosts is not None:
            (folder / "limit").write_text("".join(f"{host}\n" for host in hosts), encoding="utf-8")
            arguments.append(f"--limit=@{folder / 'limit'}")
        command = [*_ansible_playbook(), "-v", *arguments, str(PLAYBOOKS / playbook)]

        failures: dict[str, Failure] = {}
        ended: set[str] = set()
        reader, writer = os.pipe()
        ours = {"HOSTPREP_PLAN": str(folder), "HOSTPREP_EVENTS_FD": str(writer)}
        with self.run.log.open("a", encoding="utf-8") as log, open(reader, "rb") as events:
            print(f"\n$ ansible-playbook {shlex.join([playbook, *(hosts or ())])}", file=log, flush=True)
            child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                pass_fds=[writer],
                env=os.environ | _SETTINGS | secrets | ours,
            )
            os.close(writer)
            try:
                for event in map(json.loads, events):
                    if event["event"] == "end":
                        ended.add(event["host"])
                    elif event["event"] != "task":
                        failures.setdefault(event["host"], explain(event))
                    elif on_task and event["host"] not in failures:
                        on_task(event["host"], event["task"])
            except BaseException:
                child.terminate()
                raise
            finally:
                child.wait()

        # Ansible may exit with 0 after a callback has crashed, so silence about a host is a failure.
        for host in set(hosts or ()) - ended - set(failures):
            failures[host] = Failure(f"Ansible gave no result for this host: {self.last_error()}")
        return failures

    def last_output(self) -> str:
        log = self.run.log.read_text(encoding="utf-8", errors="replace")
        return log.rpartition("\n$ ansible-playbook ")[2]

    def last_error(self) -> str:
        lines = [line for line in self.last_output().splitlines()[1:] if line.strip()]
        errors = [line.removeprefix("[ERROR]: ") for line in lines if line.startswith(("[ERROR]", "ERROR"))]
        return (errors[:1] or lines[-1:] or ["it printed nothing"])[0]
