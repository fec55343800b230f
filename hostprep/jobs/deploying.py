"""A convergence that also looks for its jobs on every host, and clears the hosts that they leave."""

from collections.abc import Collection

from hostprep.jobs.location import JobLocation
from hostprep.jobs.placement import with_places
from hostprep.provision.convergence import Convergence
from hostprep.provision.resources import Note
from hostprep.wording import some_of


class JobConvergence(Convergence):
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
                dropped = [r.host for r in found.records.values() if r.host not in nodes and r.hosts != nodes]
                self.take_off(deployment.name, dropped, nodes, self.fleet.run.id)
                if left := [host for host in dropped if found.records[host].status]:
                    reason = f"it has left {some_of(left)}; what it wrote there stays on that disk"
                    self.reports[started[0].host].notes.append(
                        Note("warning", f"job {deployment.name}", reason, topic="job")
                    )

    def take_off(self, job: str, dropped: Collection[str], nodes: list[str], deployed_by: str) -> None:
        """Remove the job from hosts that it has left for `nodes`. Those outside --limit are never changed."""
        fleet = self.fleet
        hosts = [host for host in dropped if host in fleet.selected and host not in fleet.failures]
        request = {"action": "leave", "job": job, "hosts": nodes, "deployed_by": deployed_by}
        done = fleet.ask(dict.fromkeys(hosts, request), "Clearing a node that the job has left")
        fleet.probe(done, self.request)
