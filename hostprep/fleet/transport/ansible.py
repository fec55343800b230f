"""ansible-playbook as a child process: its output goes to the log, and its events come back."""

import json
import shlex
from collections.abc import Callable, Collection
from contextlib import closing
from pathlib import Path

from hostprep.assets import PLAYBOOKS
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure, explain
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.transport.standby import next_playbook

# Hears of a host and the task that it has come to.
OnTask = Callable[[str, str], None]


class Ansible:
    def __init__(self, connection: Connection, run: Invocation) -> None:
        self.connection = connection
        self.run = run

    def play(
        self, playbook: str, folder: Path, hosts: Collection[str] | None, on_task: OnTask | None = None
    ) -> dict[str, HostFailure]:
        """Run a playbook on the files in `folder`, and return the hosts that did not get through it."""
        arguments, secrets = self.connection.arguments(self.run.scratch)
        if hosts is not None:
            (folder / "limit").write_text("".join(f"{host}\n" for host in hosts), encoding="utf-8")
            arguments.append(f"--limit=@{folder / 'limit'}")
        arguments += ["-v", str(PLAYBOOKS / playbook)]
        with self.run.log.open("a", encoding="utf-8") as log:
            print(f"\n$ ansible-playbook {shlex.join([playbook, *(hosts or ())])}", file=log)

        failures: dict[str, HostFailure] = {}
        ended: set[str] = set()
        with closing(next_playbook()) as child:
            try:
                child.run(arguments, secrets | {"HOSTPREP_PLAN": str(folder)}, self.run.log)
                for event in map(json.loads, child.events):
                    if event["event"] == "end":
                        ended.add(event["host"])
                    elif event["event"] != "task":
                        failures.setdefault(event["host"], explain(event))
                    elif on_task and event["host"] not in failures:
                        on_task(event["host"], event["task"])
            except BaseException:
                child.process.terminate()
                raise

        # Ansible may exit with 0 after a callback has crashed, so silence about a host is a failure.
        for host in set(hosts or ()) - ended - set(failures):
            failures[host] = HostFailure(f"Ansible gave no result for this host: {self.last_error()}")
        return failures

    def last_output(self) -> str:
        log = self.run.log.read_text(encoding="utf-8", errors="replace")
        return log.rpartition("\n$ ansible-playbook ")[2]

    def last_error(self) -> str:
        lines = [line for line in self.last_output().splitlines()[1:] if line.strip()]
        errors = [line.removeprefix("[ERROR]: ") for line in lines if line.startswith(("[ERROR]", "ERROR"))]
        return (errors[:1] or lines[-1:] or ["it printed nothing"])[0]
