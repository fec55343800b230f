"""A convergence that also deploys jobs: it finds them on every host, and clears the hosts that they leave."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from hostprep.config.schema import HostConfig
from hostprep.fleet.fleet import Fleet
from hostprep.jobs import pausing
from hostprep.jobs.environment import require_secrets
from hostprep.jobs.folder import left_behind
from hostprep.jobs.location import JobLocation
from hostprep.jobs.placement import among_others, job_parts, with_places
from hostprep.jobs.targets.systemd.deployment import Deployment
from hostprep.jobs.targets.systemd.starting import STARTED_JOBS, job_part
from hostprep.jobs.targets.systemd.volumes import restoring_part
from hostprep.protocol.requests import LeaveRequest
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.convergence import Convergence
from hostprep.provision.host import Part
from hostprep.provision.planner import request_for
from hostprep.provision.reports import HostReport
from hostprep.provision.resources import Note, Plan
from hostprep.wording import some_of


class JobConvergence(Convergence):
    def __init__(
        self, fleet: Fleet, parts: Sequence[Part], deployments: Sequence[Deployment], **allowed: bool
    ) -> None:
        """Without `parts` it only starts jobs."""
        super().__init__(fleet, parts, is_apply=bool(parts), **allowed)
        self.deployments = deployments
        self._left_behind = {
            job.name: [] if job.chosen else list(left_behind(job.job)) for job in deployments
        }
        self._remarks: dict[str, dict[str, Note]] = {name: {} for name in fleet.selected}

    def request(self, config: HostConfig) -> ProbeRequest:
        return request_for(config, [*self.parts, *(job_part(job, [], []) for job in self.deployments)])

    def require_secrets(self) -> None:
        """Only of the jobs that are about to be deployed."""
        plans = [report.plan for report in self.reports.values()]
        parts = {change.part for plan in plans for change in plan.changes if change.kind == "secrets"}
        parts |= {note.part for plan in plans for note in plan.notes if note.kind == "deferred"}
        for deployment in self.deployments:
            if deployment.part in parts and not deployment.secrets_holder:
                require_secrets(deployment.job)

    def look(self) -> None:
        fleet = self.fleet
        if self.deployments:
            # Any host may be running a job, whatever --limit and the job's `hosts:` say now.
            seen = {*fleet.with_peers, *fleet.failures}
            fleet.probe([host for host in fleet.inventory.hosts if host not in seen], self.request)
        super().look()
        # Only the answers tell where a job lives. Folders other than the configured ones take a second look.
        asked = self._asked()
        self.deployments = [with_places(fleet, deployment) for deployment in self.deployments]
        if self._asked() != asked:
            super().look()

    def _asked(self) -> list[set[str]]:
        return [set(self.request(self.fleet.inventory.hosts[host].config).keys) for host in self.reports]

    def apply(self, serial: int | None = None) -> None:
        super().apply(serial)
        for deployment in self.deployments:
            found = JobLocation.seen_by(self.fleet, deployment.name)
            started = [
                r for r in found.records.values() if r.status and r.status["start_token"] == deployment.token
            ]
            if started:
                nodes = started[0].hosts
                others = (r for r in found.records.values() if r.host not in (*nodes, *found.spares))
                dropped = [r.host for r in others if r.hosts != nodes or (r.status and r.rank is None)]
                self.take_off(deployment.name, dropped, nodes, self.fleet.invocation.id)
                if left := [host for host in dropped if found.records[host].status]:
                    reason = f"it has left {some_of(left)}; what it wrote there stays on that disk"
                    self.reports[started[0].host].notes.append(
                        Note("warning", deployment.subject, reason, topic="job")
                    )

    def take_off(self, job: str, dropped: Collection[str], nodes: list[str], deployed_by: str) -> None:
        """Remove the job from hosts that it has left for `nodes`. Those outside --limit are never changed."""
        fleet = self.fleet
        hosts = [host for host in dropped if host in fleet.selected and host not in fleet.failures]
        request = LeaveRequest(action="leave", job=job, hosts=nodes, deployed_by=deployed_by)
        done = fleet.ask(dict.fromkeys(hosts, request), "Clearing a node that the job has left")
        fleet.probe(done, self.request)

    def _plan_hosts(self, names: list[str]) -> None:
        self.deployments = [among_others(self.fleet, deployment) for deployment in self.deployments]
        hosts, parts = self._hosts, [*self.parts, *job_parts(self.fleet, self.deployments)]
        if STARTED_JOBS in self.parts:
            installed = {job for name in names for job in pausing.jobs_on(hosts[name].snapshot)}
            parts += map(restoring_part, sorted(installed))
        self._plan_each({name: hosts[name] for name in names}, parts)
        # Then what a host's plan owes to the other nodes of its jobs.
        known = (self.reports, self.fleet.snapshots)
        stuck = {name: pausing.why_not_pause(name, *known) for name in names}
        self._plan_each({n: replace(hosts[n], cannot_pause=why) for n, why in stuck.items() if why}, parts)
        awaited = {name: some_of(pausing.awaited_nodes(name, *known)) for name in names}
        self._plan_each(
            {n: replace(hosts[n], awaits=f"the work on {on}") for n, on in awaited.items() if on}, parts
        )
        for name in names:
            self._tell_what_stays_behind(self.reports[name])

    def _tell_what_stays_behind(self, report: HostReport) -> None:
        """From the first plan that deploys a job, to the last look, which is the one that gets printed."""
        remarks, planned = self._remarks[report.name], {change.part for change in report.plan.changes}
        for job in self.deployments:
            for told in self._left_behind[job.name] if job.part in planned else ():
                remarks[f"{job.name} {told[0]}"] = Note("warning", job.subject, *told, topic="job")
        report.notes.extend(remarks.values())

    def _pause_work(self, plans: Mapping[str, Plan]) -> set[str]:
        """On all of a job's nodes at one moment, or a rank would lose its peer before it has saved."""
        groups: dict[str, list[str]] = {}
        for name in (name for name, plan in plans.items() if plan.has("pause")):
            groups |= pausing.to_pause(name, self.reports, self.fleet.snapshots)
        for job, nodes in groups.items():
            self.fleet.ask({node: {"action": "pause", "job": job} for node in nodes}, "Saving and pausing")
        return {node for nodes in groups.values() for node in nodes}

    def _contents(self) -> list[bytes]:
        return [*super()._contents(), *(job.code for job in self.deployments)]
