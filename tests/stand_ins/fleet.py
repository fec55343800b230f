"""A fleet of stand-in nodes, for the controller's own code to work on without root, Ansible or SSH."""

import os
from contextlib import contextmanager
from dataclasses import replace

from hostprep.cli.options import chosen_parts
from hostprep.config.loading import load_settings
from hostprep.fleet.connection import Connection
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.inventory import Inventory, InventoryHost
from hostprep.fleet.invocation import new_invocation
from hostprep.jobs import control
from hostprep.jobs.convergence import JobConvergence
from hostprep.jobs.file.loading import listed_jobs, load_job
from hostprep.jobs.file.overrides import Overrides
from hostprep.jobs.placement import deployment_of
from hostprep.jobs.replacing import replace_nodes
from hostprep.jobs.start import start
from hostprep.node.system.files import Permissions
from hostprep.protocol.job_spec import Start
from tests.stand_ins.transport import InProcessTransport, StandInNode

# Every Debian and Ubuntu has this user, so none has to be made.
USER = "daemon"


def pretend_to_chown(monkeypatch):
    """Keeps each file's owner in memory. What this process makes is root's."""
    owners, real = {}, Permissions.of

    def fchown(descriptor, uid, gid):
        owners[os.fstat(descriptor).st_ino] = {"uid": uid, "gid": gid}

    def of(status):
        return replace(real(status), **owners.get(status.st_ino, {"uid": 0, "gid": 0}))

    monkeypatch.setattr(os, "fchown", fchown)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(Permissions, "of", of)
    monkeypatch.setattr(Permissions, "ours", lambda mode: Permissions(mode, 0, 0))


class NoProgress:
    def working(self, host, activity, is_brief=False): ...

    def close(self): ...


class StandInFleet:
    def __init__(self, folder, count):
        self.folder = folder
        self.nodes = {f"node{n}": StandInNode(folder / f"node{n}", n) for n in range(1, count + 1)}
        self.listed = list(self.nodes)  # the inventory, in its order
        self.local = None  # the host that hostprep itself runs on
        self.transport = InProcessTransport(self.nodes)
        (folder / "job").mkdir()
        self.configure()

    def __getitem__(self, name):
        return self.nodes[name]

    def configure(self, text="", training=""):
        (self.folder / "hostprep.yaml").write_text(f"training: {{user: {USER}, {training}}}\n{text}")

    def write_job(self, text="", name="demo"):
        path = self.folder / "job/job.yaml"
        path.write_text(f"name: {name}\ncommand: [sleep, infinity]\npython: /opt/venv\n{text}")
        return path

    @contextmanager
    def command(self, name, limit=None):
        settings = load_settings(self.folder / "hostprep.yaml")
        hosts = {host: InventoryHost(settings.config, {}, host == self.local, False) for host in self.listed}
        inventory = Inventory(hosts, limit or self.listed, {"all": self.listed})
        with new_invocation(name) as invocation:
            yield Fleet(
                Connection(["hosts.ini"]), settings, invocation, inventory, self.transport, NoProgress()
            )

    def apply(self, *topics, limit=None, serial=None, parts=(), **allowed):
        with self.command("apply", limit) as fleet:
            jobs = [deployment_of(fleet, job, "apply") for job in listed_jobs(fleet.settings)]
            parts = [*parts, *(chosen_parts(list(topics)) if topics else ())]
            work = JobConvergence(fleet, parts, jobs, **allowed)
            work.look()
            work.require_secrets()
            work.apply(serial)
            return work.reports

    def start(self, command="start", limit=None, queue=False, name=None, sets=(), **asked):
        job = load_job(self.folder / "job/job.yaml", Overrides(name, sets))
        with self.command(f"job {command}", limit) as fleet:
            reports, _ = start(fleet, job, command, Start(**asked), queue)
            return {report.name: report for report in reports}

    def replace(self, old, new="", job="demo"):
        with self.command("job replace") as fleet:
            _, reports, _ = replace_nodes(fleet, job, old.split(), new.split())
            return {report.name: report for report in reports}

    def stop(self, job="demo", remove=False):
        with self.command("job stop") as fleet:
            return control.stop(fleet, job, remove)

    def states(self, job="demo"):
        with self.command("job status") as fleet:
            found = control.statuses(fleet, None)
        return {host: jobs[job]["state"] for host, jobs in found.items() if job in jobs}


def statuses(reports):
    return {name: report.status for name, report in reports.items()}


def reasons(report, kind):
    return [note.reason for note in report.notes if note.kind == kind]
