"""A transport that runs in this process: the node's real program answers for stand-in machines.

`put` plays playbooks/apply.yml, and systemd's part in a job is played by writing the state that its
supervisor would. The lab's tests run the real ones.
"""

import json
import os
import secrets

from hostprep.errors import HostprepError, UnreachableError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.transport.base import Outcome
from hostprep.fleet.transport.local import LocalTransport
from hostprep.node.jobs.status import stored_state
from hostprep.node.serving import answer
from hostprep.node.system import files
from hostprep.protocol import paths
from hostprep.protocol.job_state import JobState
from hostprep.protocol.snapshot import ProbeRequest
from tests.stand_ins.machine import StandInMachine


class StandInNode(StandInMachine):
    def __init__(self, root, number):
        super().__init__(root, {"/etc/machine-id": f"{number}\n", "/opt/venv/bin/python": ""})
        self.sections["addresses"] = [{"interface": "eth0", "address": f"10.0.0.{number}/24"}]
        self.sections["gpu_processes"] = self.sections["containers"] = []
        self.sections["capacity"] = {"memory": 2**36, "gpus": []}
        self.sections["space"] = {}
        self.is_up = True
        self.journal = []  # the lines of its jobs' logs
        self.events = []  # what happened to its jobs, and its reboots
        self.after_step = lambda step: None  # for someone else who changes the node

    def install(self, package):
        with self.path("/var/lib/dpkg/status").open("a") as status:
            status.write(f"Package: {package}\nStatus: install ok installed\nVersion: 1\n\n")

    def spec(self, job):
        return json.loads(self.text(paths.JobPaths(job).spec))

    def set_state(self, job, phase, **fields):
        place = paths.JobPaths(job)
        state = JobState(phase, self.text(place.start_token), self.boot_id, 1.0, **fields)
        self.put({f"{place.state_dir}/state.json": state.dumps()})
        (self.active.add if phase == "running" else self.active.discard)(place.unit)

    def run(self, *argv, timeout=30):
        if argv[0] == "journalctl":
            first = next((int(word.partition("=")[2]) for word in argv if "after-cursor" in word), 0)
            return self.said(*self.journal[first:], f"-- cursor: {len(self.journal)}")
        job = argv[-1].removeprefix("hostprep-job@").removesuffix(".service")
        if argv[-1].startswith("hostprep-job@") and (argv[1] == "start" or "--now" in argv):
            self.set_state(job, "running")
            self.events.append(f"start {job}")
        elif argv[-1].startswith("hostprep-job@") and argv[1] == "stop":
            self.set_state(job, "stopped", reason="asked to stop", step=stored_state(self, job).step)
            self.events.append(f"stop {job}")
        return super().run(*argv)

    def said(self, *lines):
        done = super().run("sync")
        done.stdout = "".join(f"{line}\n" for line in lines)
        return done


class InProcessTransport(LocalTransport):
    def __init__(self, nodes):
        self.nodes = nodes
        self.puts = []  # the hosts of each

    def _answer(self, host, request):
        node = self.nodes[host]
        if not node.is_up:
            raise UnreachableError("no route to host")
        request = json.loads(json.dumps(request))
        if request["action"] == "probe":
            reply = node.snapshot(ProbeRequest(**request["arguments"])).to_json()
        else:
            reply = answer(node, request, b"program")
        return json.loads(json.dumps(reply))

    def put(self, plans, uploads, on_work):
        self.puts.append(list(plans))
        outcome, key = Outcome(), secrets.token_hex()
        for host, plan in plans.items():
            try:
                self._step(host, plan, "begin")
                outcome.begun.add(host)
                self._change(host, plan, uploads, key)
            except HostprepError as error:
                outcome.failures[host] = HostFailure.of(error)
                if host in outcome.begun and self.nodes[host].is_up:
                    self._step(host, plan, "failed")
        for host, plan in plans.items():
            if host not in outcome.failures and any(change.stage == "start" for change in plan.changes):
                self._step(host, plan, "start")
        return outcome

    def _step(self, host, plan, step):
        self._answer(host, {"action": "write", "step": step, "plan": plan.to_json()})
        self.nodes[host].after_step(step)

    def _change(self, host, plan, uploads, key):
        node = self.nodes[host]
        for package in plan.names("package"):
            node.install(package)
        for step in ("main", "guarded", "sources", "stack"):
            if any(change.stage == step for change in plan.changes):
                self._step(host, plan, step)
                if step == "guarded":
                    self._step(host, plan, "confirm")
        if plan.names("reboot"):
            self._step(host, plan, "pause")
            node.events.append("reboot")
            node.after_step("reboot")
        for change in plan.changes:
            if change.kind == "upload":
                content = uploads[change.after]
            elif change.kind == "secrets" and (holder := change.details.get("holder")):
                content = self.nodes[holder].text(change.name).encode()
            elif change.kind == "secrets":
                content = json.dumps({name: os.environ[name] for name in change.after}).encode()
            elif change.kind == "peer_key":
                holder = change.details["holder"]
                content = (self.nodes[holder].text(change.name) if holder else key).encode()
            else:
                continue
            files.write(node, change.name, files.File.ours(content))
        self._step(host, plan, "job")
        self._step(host, plan, "done")
