"""Hosts reached through ansible-playbook: its output goes to the log, and its events come back."""

import json
import shlex
import tempfile
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from hostprep.assets import PLAYBOOKS
from hostprep.fleet.connection import Connection
from hostprep.fleet.failures import HostFailure, explain
from hostprep.fleet.invocation import Invocation
from hostprep.fleet.transport.base import Deliver, OnWork, Outcome, Transport
from hostprep.fleet.transport.plan_folder import host_file, write_folder
from hostprep.fleet.transport.playbook import Playbook
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.requests import PieceRequest


class AnsibleTransport(Transport):
    def __init__(self, connection: Connection, invocation: Invocation) -> None:
        self.connection = connection
        self.invocation = invocation
        self._arguments, self._secrets = connection.arguments(invocation.scratch)
        self._children: set[Playbook] = set()

    def resolve_inventory(self, pattern: str) -> dict[str, Any] | None:
        """None if Ansible cannot read it. No host is contacted."""
        folder, answer, routes = self.invocation.scratch, None, {}
        (folder / "inventory.json").write_text(
            json.dumps({"pattern": pattern, "limit": self.connection.limit})
        )
        pipe = "HOSTPREP_ANSWERS_FD"
        with self._playbook("inventory.yml", folder, None, pipe, HOSTPREP_HOSTS=pattern) as lines:
            for told in lines:
                if "groups" in told:
                    answer = told
                elif told:
                    routes[told["host"]] = told["route"]
        return answer and answer | {"routes": routes}

    def run(self, requests: Mapping[str, object], on_work: OnWork | None = None) -> Outcome:
        outcome = Outcome()
        self.ask(requests, outcome.add, on_work)
        return outcome

    def ask(self, requests: Mapping[str, object], deliver: Deliver, on_work: OnWork | None = None) -> None:
        with tempfile.TemporaryDirectory(dir=self.invocation.scratch, ignore_cleanup_errors=True) as name:
            write_folder(folder := Path(name), requests, {})
            with closing(self._play("ask.yml", folder, requests)) as events:
                for host, event in events:
                    if isinstance(event, HostFailure):
                        deliver(host, event, False)
                    elif event["event"] == "answered":
                        reply = host_file(folder, host).with_suffix(".json.reply")
                        deliver(host, json.loads(reply.read_bytes()), False)
                    elif on_work and event["event"] == "task":
                        on_work(host, event["task"])

    def put(self, plans: Mapping[str, HostPlan], uploads: Mapping[str, bytes], on_work: OnWork) -> Outcome:
        folder, outcome = self.invocation.scratch / "apply", Outcome()
        write_folder(folder, {host: plan.to_json() for host, plan in plans.items()}, uploads)
        with closing(self._play("apply.yml", folder, plans)) as events:
            for host, event in events:
                if isinstance(event, HostFailure):
                    outcome.failures[host] = event
                elif event["event"] == "begun":
                    outcome.begun.add(host)
                # Ansible announces a task before it knows that it will skip it.
                elif event["event"] == "task" and any(
                    event["shown_for"] in (c.kind, c.stage, f"{c.stage} {c.kind}")
                    for c in plans[host].changes
                ):
                    on_work(host, event["task"])
        return outcome

    def get(self, host: str, pieces: Sequence[tuple[PieceRequest, Path | None]]) -> Outcome:
        listed = [{"request": request, "target": path and str(path)} for request, path in pieces]
        return self.run({host: {"action": "fetch", "pieces": listed}})

    def close(self) -> None:
        for child in list(self._children):
            child.process.terminate()
            child.process.wait()

    def _play(
        self, playbook: str, folder: Path, hosts: Collection[str]
    ) -> Generator[tuple[str, dict[str, Any] | HostFailure], None, None]:
        """Each host's events, up to its first failure."""
        failed, ended = set[str](), set[str]()
        with self._playbook(playbook, folder, hosts, "HOSTPREP_EVENTS_FD") as events:
            for event in events:
                if (host := event["host"]) in failed:
                    continue
                if event["event"] in ("failed", "unreachable"):
                    failed.add(host)
                    yield host, explain(event)
                else:
                    ended |= {host} if event["event"] in ("end", "answered") else set()
                    yield host, event
        # Ansible may exit with 0 after a callback has crashed, so silence about a host is a failure.
        for host in set(hosts) - ended - failed:
            yield host, HostFailure(f"Ansible gave no result for this host: {self.last_error()}")

    @contextmanager
    def _playbook(
        self, playbook: str, folder: Path, hosts: Collection[str] | None, pipe: str, **more: str
    ) -> Iterator[Iterator[dict[str, Any]]]:
        """Run a playbook on the files in `folder`."""
        arguments = list(self._arguments)
        if hosts is not None:
            (folder / "limit").write_text("".join(f"{host}\n" for host in hosts), encoding="utf-8")
            arguments.append(f"--limit=@{folder / 'limit'}")
        arguments += ["-v", str(PLAYBOOKS / playbook)]
        self.invocation.note(f"$ ansible-playbook {shlex.join([playbook, *(hosts or ())])}")
        variables = self._secrets | more | {"HOSTPREP_PLAN": str(folder)}
        with closing(Playbook(arguments, variables, self.invocation.log, pipe)) as child:
            self._children.add(child)
            try:
                yield map(json.loads, child.lines)
            except BaseException:
                child.process.terminate()
                raise
            finally:
                self._children.discard(child)

    def last_output(self) -> str:
        log = self.invocation.log.read_text(encoding="utf-8", errors="replace")
        return log.rpartition("\n$ ansible-playbook ")[2]

    def last_error(self) -> str:
        lines = [line for line in self.last_output().splitlines()[1:] if line.strip()]
        errors = [line.removeprefix("[ERROR]: ") for line in lines if line.startswith(("[ERROR]", "ERROR"))]
        return (errors[:1] or lines[-1:] or ["it printed nothing"])[0]
