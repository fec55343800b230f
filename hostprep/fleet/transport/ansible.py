"""ansible-playbook as a child process: its output goes to the log, and its events come back."""

import json
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from pathlib import Path

from hostprep.assets import PLAYBOOKS
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure, explain
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.transport.base import OnWork, Outcome, Transport
from hostprep.fleet.transport.plan_folder import host_file, write_folder
from hostprep.fleet.transport.standby import next_playbook
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import PieceRequest

# Hears of a host, the name of its task, and the kind or stage of change that the task is shown for.
_OnTask = Callable[[str, str, str | None], object]


class AnsibleTransport(Transport):
    def __init__(self, connection: Connection, invocation: Invocation) -> None:
        self.connection = connection
        self.invocation = invocation

    def run(self, requests: Mapping[str, object], on_work: OnWork | None = None) -> Outcome:
        folder = self.invocation.scratch / "ask"
        write_folder(folder, requests, {})
        outcome = self.play(
            "ask.yml", folder, requests, lambda host, task, _: on_work and on_work(host, task)
        )
        for host in (host for host in requests if host not in outcome.failures):
            outcome.replies[host] = json.loads(
                host_file(folder, host).with_suffix(".json.reply").read_bytes()
            )
        return outcome

    def put(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes], on_work: OnWork) -> Outcome:
        def on_task(host: str, task: str, shown_for: str | None) -> None:
            # Ansible announces a task before it knows that it will skip it.
            if any(shown_for in (c.kind, c.stage, f"{c.stage} {c.kind}") for c in plans[host].changes):
                on_work(host, task)

        folder = self.invocation.scratch / "apply"
        write_folder(folder, {host: plan.to_json() for host, plan in plans.items()}, uploads)
        return self.play("apply.yml", folder, plans, on_task)

    def get(self, host: str, pieces: Sequence[tuple[PieceRequest, Path | None]]) -> Outcome:
        listed = [{"request": request, "target": path and str(path)} for request, path in pieces]
        return self.run({host: {"action": "fetch", "pieces": listed}})

    def play(
        self, playbook: str, folder: Path, hosts: Collection[str] | None, on_task: _OnTask | None = None
    ) -> Outcome:
        """Run a playbook on the files in `folder`."""
        arguments, secrets = self.connection.arguments(self.invocation.scratch)
        if hosts is not None:
            (folder / "limit").write_text("".join(f"{host}\n" for host in hosts), encoding="utf-8")
            arguments.append(f"--limit=@{folder / 'limit'}")
        arguments += ["-v", str(PLAYBOOKS / playbook)]
        with self.invocation.log.open("a", encoding="utf-8") as log:
            print(f"\n$ ansible-playbook {shlex.join([playbook, *(hosts or ())])}", file=log)

        failures: dict[str, HostFailure] = {}
        begun, ended = set[str](), set[str]()
        with closing(next_playbook()) as child:
            try:
                child.run(arguments, secrets | {"HOSTPREP_PLAN": str(folder)}, self.invocation.log)
                for event in map(json.loads, child.events):
                    if event["event"] == "end":
                        ended.add(event["host"])
                    elif event["event"] == "begun":
                        begun.add(event["host"])
                    elif event["event"] != "task":
                        failures.setdefault(event["host"], explain(event))
                    elif on_task and event["host"] not in failures:
                        on_task(event["host"], event["task"], event["shown_for"])
            except BaseException:
                child.process.terminate()
                raise

        # Ansible may exit with 0 after a callback has crashed, so silence about a host is a failure.
        for host in set(hosts or ()) - ended - set(failures):
            failures[host] = HostFailure(f"Ansible gave no result for this host: {self.last_error()}")
        return Outcome({}, failures, begun)

    def last_output(self) -> str:
        log = self.invocation.log.read_text(encoding="utf-8", errors="replace")
        return log.rpartition("\n$ ansible-playbook ")[2]

    def last_error(self) -> str:
        lines = [line for line in self.last_output().splitlines()[1:] if line.strip()]
        errors = [line.removeprefix("[ERROR]: ") for line in lines if line.startswith(("[ERROR]", "ERROR"))]
        return (errors[:1] or lines[-1:] or ["it printed nothing"])[0]
