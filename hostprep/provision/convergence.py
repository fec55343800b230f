"""Probe, plan, apply, and probe again, until nothing is left to do."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

from hostprep.bundle import node_program
from hostprep.config.schema import HostConfig
from hostprep.errors import HostprepError, InputError
from hostprep.fleet.failures import HostFailure
from hostprep.fleet.fleet import Fleet
from hostprep.fleet.support import require_supported
from hostprep.fleet.transport.plan_folder import save_plan
from hostprep.node.probe.records import applied
from hostprep.node.probe.system import system
from hostprep.node.writer.applied import Applied, is_exposed
from hostprep.protocol.changes import Change
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.host import Host, Intent, Part, hosts_of
from hostprep.provision.host_plans import host_plan_for
from hostprep.provision.planner import plan_host, request_for
from hostprep.provision.reports import HostReport
from hostprep.provision.resources import Note, Plan
from hostprep.provision.second_login import taken_back
from hostprep.provision.topics.shared.place import clients_of
from hostprep.wording import some_of

# Some facts appear only after a change, such as a peer's new key or a repository's packages;
# each costs a further round.
MOST_ROUNDS = 6
# One for a kernel and its driver, and one for what the driver then asks for, such as ECC.
MOST_REBOOTS = 2
_REBOOTS_AT_ONCE = 8


class Convergence:
    """Whoever runs work on the hosts extends the methods whose docstrings say so."""

    def __init__(
        self,
        fleet: Fleet,
        parts: Sequence[Part],
        is_apply: bool,
        reboot: bool = False,
        pause_jobs: bool = False,
        may_format: bool = False,
    ) -> None:
        """Only an apply records its configuration on the hosts."""
        self.intent = Intent(fleet.invocation.id, reboot, pause_jobs, may_format)
        self.fleet = fleet
        self.parts = parts
        self.reports = {name: HostReport(name) for name in fleet.selected}
        self._hosts: dict[str, Host] = {}
        self._is_apply = is_apply
        self._intents: dict[str, Intent] = {}  # each host's, from the moment that the plan is confirmed

    def request(self, config: HostConfig) -> ProbeRequest:
        """To extend: what a probe reads."""
        return request_for(config, self.parts)

    def look(self) -> None:
        """Probe and plan. Nothing is changed."""
        reachable = [name for name in self.fleet.with_peers if name not in self.fleet.failures]
        self.fleet.probe(reachable, self.request)
        self._plan()

    def narrow_to(self, names: Sequence[str]) -> None:
        """Leave the other hosts out from here on; what they answered still counts for the peers."""
        self.reports = {name: self.reports[name] for name in names}

    def save(self, folder: Path) -> None:
        """Without a second look, packages cannot be chosen from a repository that is yet to be added."""
        host_plans = {}
        for name in self._unfinished():
            plan = self.reports[name].plan
            if plan.has("repository") and plan.has("refresh"):
                plan = plan.without_forecasts()
                reason = "it ends before the GPU stack's packages and the jobs"
                self.reports[name].notes.append(
                    Note("deferred", "the saved plan", reason, "Run it, then save another.")
                )
            host_plans[name] = self._host_plan(name, plan).to_json()
        save_plan(folder, host_plans, self._uploads())

    def apply(self, serial: int | None = None) -> None:
        """With `serial`, a batch is finished, its reboots included, before the next one is touched."""
        for name, report in self.reports.items():
            volumes = [change.after for change in report.plan.changes if change.kind == "volume"]
            self._intents[name] = replace(self.intent, confirmed_volumes=volumes)
        for index, batch in enumerate(_batches(self._unfinished(), serial)):
            self._look_again(batch if index else [])
            self._converge(batch, canary=not serial)
            if serial and self._has_failed(batch):
                self._skip(self._unfinished())
                return
        # What a later batch has brought about, such as its keys for the peers.
        self._converge(self._unfinished(), canary=True)
        self._hide_what_is_exposed()

    def _hide_what_is_exposed(self) -> None:
        """Any plan rewrites applied.json, but a host with nothing to change has had none."""
        names = [name for name, report in self.reports.items() if not (report.failure or report.skipped)]
        if self._is_apply and (exposed := [name for name in names if _is_exposed(self._hosts[name])]):
            self.fleet.carry_out({name: self._host_plan(name, Plan()) for name in exposed}, {})
            for name in exposed:
                self.reports[name].failure = self.fleet.failures.get(name)

    def _converge(self, names: list[str], canary: bool) -> None:
        for reboots in range(MOST_REBOOTS + 1):
            for _ in range(MOST_ROUNDS):
                self._apply_to([name for name in self._unfinished(names) if not self._is_due_to_reboot(name)])
            due = list(filter(self._is_due_to_reboot, self._unfinished(names)))
            if not due or reboots == MOST_REBOOTS:
                break
            self._reboot([due[:1], *_batches(due[1:], _REBOOTS_AT_ONCE)] if canary else [due])
        for name in self._unfinished(names):
            self._fail_over_leftovers(name, self.reports[name].plan.changes)

    def _reboot(self, batches: list[list[str]]) -> None:
        for index, batch in enumerate(batches):
            self._look_again(batch if index else [])
            batch = list(filter(self._is_due_to_reboot, self._unfinished(batch)))
            reasons = {name: self._reboot_reasons(name) for name in batch}
            self._apply_to(batch)
            for name in batch:
                if not self.reports[name].failure and (left := reasons[name] & self._reboot_reasons(name)):
                    self._fail(
                        name,
                        HostFailure(f"the reboot did not help: {min(left)}", "`hostprep doctor` says why."),
                    )
            if any(self.reports[name].failure for name in batch):
                self._skip([name for later in batches[index + 1 :] for name in later])
                return

    def _look_again(self, names: Collection[str]) -> None:
        """Work may have started there while other hosts had their turn."""
        if names:
            self.fleet.probe(names, self.request)
            self._plan()

    def _pause_work(self, plans: Mapping[str, Plan]) -> set[str]:
        """To extend: pause what must stop on several hosts at one moment. Returns those hosts."""
        return set()

    def _reboot_reasons(self, name: str) -> set[str]:
        return {
            f"{note.subject}: {note.reason}" for note in self.reports[name].notes if note.kind == "reboot"
        }

    def _is_due_to_reboot(self, name: str) -> bool:
        return self.reports[name].plan.has("reboot")

    def _has_failed(self, names: list[str]) -> bool:
        return any(self.reports[name].status in ("failed", "unreachable") for name in names)

    def _skip(self, names: list[str]) -> None:
        for name in names:
            self.reports[name].skipped = True

    def _unfinished(self, among: Collection[str] | None = None) -> list[str]:
        reports = (report for report in self.reports.values() if among is None or report.name in among)
        return [
            report.name
            for report in reports
            if report.plan.changes and not (report.failure or report.skipped)
        ]

    def _plan(self) -> None:
        self._hosts = {
            name: replace(host, intent=self._intents.get(name, self.intent))
            for name, host in hosts_of(self.fleet).items()
        }
        self._plan_hosts([name for name in self.reports if name in self._hosts])

    def _plan_hosts(self, names: list[str]) -> None:
        """To extend: with parts that depend on what the hosts have answered."""
        self._plan_each({name: self._hosts[name] for name in names}, self.parts)

    def _plan_each(self, hosts: Mapping[str, Host], parts: Sequence[Part]) -> None:
        for name, host in hosts.items():
            try:
                require_supported(host.snapshot[system])
                self.reports[name].plan = plan_host(host, parts)
            except InputError:
                raise
            except HostprepError as error:
                self.reports[name].plan = Plan()
                self.fleet.failures.setdefault(name, HostFailure.of(error))
        for name, report in self.reports.items():
            report.failure = self.fleet.failures.get(name)

    def _apply_to(self, names: list[str]) -> None:
        if not names:
            return
        plans = {name: self.reports[name].plan.without_forecasts() for name in names}
        paused = self._pause_work(plans)
        begun = self.fleet.carry_out(
            {name: self._host_plan(name, plan) for name, plan in plans.items()}, self._uploads()
        )
        # Failed hosts too, to learn how far they got.
        silent = {name for name, failure in self.fleet.failures.items() if failure.unreachable}
        self.fleet.probe((paused | set(names) | clients_of(self.fleet, names)) - silent, self.request)
        self._plan()
        for name, plan in plans.items():
            report, changes = self.reports[name], plan.changes
            if name not in begun:
                changes = [change for change in changes if change.kind == "pause" and name in paused]
            report.taken_back += taken_back(changes, self.fleet.snapshots[name], self.intent.run)
            changes = [change for change in changes if change not in report.taken_back]
            still_wanted = {change.key: change.after for change in report.plan.changes}
            left = [c for c in changes if c.key in still_wanted and still_wanted[c.key] == c.after]
            # A further reboot or refresh is for a new reason; their own limits end those.
            left = [change for change in left if report.failure or change.kind not in ("reboot", "refresh")]
            report.made += [change for change in changes if change not in left]
            if plan.has("refresh"):
                # A driver that dpkg cannot finish may be what the next round replaces.
                left = [change for change in left if change.kind != "dpkg"]
            if left and not report.failure:
                self._fail_over_leftovers(name, report.plan.changes)

    def _fail_over_leftovers(self, name: str, left: Sequence[Change]) -> None:
        shown = [
            f"{c.name} is {c.before}, not {c.after}"
            if isinstance(c.before, str) and "\n" not in c.before
            else c.name
            for c in left
        ]
        failure = HostFailure(
            f"a difference is left after applying: {some_of(shown, 3)}",
            "Something else may be setting it, or the kernel adjusts the value. `hostprep plan` shows it.",
        )
        self._fail(name, failure)

    def _fail(self, name: str, failure: HostFailure) -> None:
        self.reports[name].failure = self.fleet.failures[name] = failure

    def _host_plan(self, name: str, plan: Plan) -> HostPlan:
        host = self._hosts[name]
        host_plan = host_plan_for(self.fleet, host, plan)
        if not self._is_apply:
            return host_plan
        record = _applied(self.fleet, host)
        if not any(part.topic == "access" for part in self.parts):
            # This run does not exempt a new address from bans, so doctor must not expect that.
            record["controllers"] = replace(host, only_looking=True).controllers or record["controllers"]
        return replace(host_plan, applied=dict(record))

    def _uploads(self) -> dict[str, bytes]:
        needed = {
            c.after for report in self.reports.values() for c in report.plan.changes if c.kind == "upload"
        }
        contents = self._contents() if needed else []
        return {digest: data for data in contents if (digest := sha256(data).hexdigest()) in needed}

    def _contents(self) -> list[bytes]:
        """To extend: every file that a plan may upload."""
        return [node_program()]


def _applied(fleet: Fleet, host: Host) -> Applied:
    config = host.config.model_dump_json(include=set(HostConfig.model_fields), exclude_defaults=True)
    return Applied(
        run=fleet.invocation.id,
        name=host.name,
        config=json.loads(config),
        peers=host.cluster.peers if host.has_peers else {},
        controllers=host.controllers,
    )


def _is_exposed(host: Host) -> bool:
    try:
        last = host.snapshot[applied]
    except HostprepError:
        return False
    return last is not None and is_exposed(last)


def _batches(names: list[str], size: int | None) -> Iterator[list[str]]:
    step = size or len(names) or 1
    return (names[start : start + step] for start in range(0, len(names), step))
