"""The writer, stopped at every step in turn, over generated plans. It must converge or roll back cleanly."""

import errno
import grp
import itertools
import os
import pwd
import tempfile
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hostprep.errors import HostprepError
from hostprep.fleet.cluster import Cluster
from hostprep.jobs.rollback import spare_jobs
from hostprep.node.probe import records, system
from hostprep.node.probe.collect import take_snapshot
from hostprep.node.writer import guard, steps
from hostprep.protocol import paths
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.history import START, plan_undo, runs_to_undo
from hostprep.provision.host import Host, Part
from hostprep.provision.planner import plan_host
from hostprep.provision.resources import Resource
from tests.stand_ins.machine import UFW_FILES, StandInMachine, configuration

OWNER = {"owner": pwd.getpwuid(os.geteuid()).pw_name, "group": grp.getgrgid(os.getegid()).gr_name}
WATCHED = ("/etc", "/data", "/proc/sys/vm")
ORIGINALS = UFW_FILES | {
    "/etc/theirs.conf": b"not UTF-8: \xff\n",
    "/etc/shared": "first line\nunfinished line",
    "/etc/ssh/sshd_config": "",
    "/etc/systemd/user/.keep": "",
}
CONFIG = configuration()
SECTIONS = [system.system, system.apt, records.ledger, records.journal]
WHY = "generated"


def a_file(path, **options):
    contents = st.sampled_from(["", "one\n", "{{ two }} é"])
    states = st.fixed_dictionaries({"content": contents, "mode": st.sampled_from(["0644", "0600"])})
    return states.map(lambda state: [Resource("file", path, state | OWNER, WHY, **options)])


def one_of(kind, name, *states, **options):
    return st.sampled_from([[Resource(kind, name, state, WHY, **options)] for state in states])


def firewall(ports):
    guarded = {"stage": "guarded", "reloads": ("firewall",)}
    return [
        *(
            Resource("firewall_rule", f"{port}/tcp from 0.0.0.0/0", "allow", WHY, **guarded)
            for port in sorted(ports)
        ),
        Resource("variable", "/etc/ufw/ufw.conf:ENABLED", "yes", WHY, **guarded),
        Resource("firewall", "ufw", "active", WHY, stage="guarded"),
    ]


CHOICES = [
    a_file("/etc/theirs.conf", stage="early"),
    a_file("/etc/new/deep/ours.conf"),
    a_file("/etc/systemd/user/ours.service", reloads=("systemd",)),
    a_file("/etc/ssh/ours.conf", stage="guarded", reloads=("sshd",)),
    one_of("block", "/etc/shared", "a\n", "b\nc\n"),
    one_of("block", "/etc/absent", "a\n"),
    one_of("directory", "/data/runs", {"mode": "0750", **OWNER}),
    one_of("sysctl", "vm.swappiness", "10", "20"),
    st.just([Resource("enablement", "a.timer", "enabled", WHY), Resource("unit", "a.timer", "active", WHY)]),
    st.sets(st.sampled_from([22, 80]), min_size=1).map(firewall),
]
wishes = st.sets(st.sampled_from(range(len(CHOICES))), max_size=4).flatmap(
    lambda chosen: st.tuples(*(CHOICES[index] for index in sorted(chosen))).map(
        lambda parts: [*itertools.chain(*parts)]
    )
)
LOCKDOWN = [
    *firewall({22}),
    Resource(
        "file", "/etc/ssh/ours.conf", {"content": "x", "mode": "0644", **OWNER}, WHY, "guarded", ("sshd",)
    ),
]


class Killed(BaseException):
    """No handler of the writer's catches it, as none would a SIGKILL."""


class Node(StandInMachine):
    def __init__(self, root):
        super().__init__(root, ORIGINALS)
        self.loaded |= {"sshd": self.contents("/etc/ssh"), "systemd": self.contents("/etc/systemd/user")}
        self.numbers = itertools.count()
        self.last_run = None

    def state(self):
        return self.contents(*WATCHED), self.loaded.copy(), self.active - {guard.UNIT}, set(self.enabled)

    def look(self, keys=()):
        snapshot = take_snapshot(self, ProbeRequest(list(keys), journal=True), SECTIONS)
        quiet = {"sshd": self.sections["sshd"], "jobs": {}, "containers": [], "gpu_processes": []}
        snapshot.sections.update({name: {"value": value} for name, value in quiet.items()})
        return Host("node1", CONFIG, snapshot, Cluster())

    def plan_for(self, wanted):
        part = Part("kernel.generated", lambda _: True, lambda _: (), lambda _: wanted)
        return plan_host(self.look(resource.key for resource in wanted), [part])

    def converge(self, wanted):
        self.carry_out("apply", self.plan_for(wanted), [])

    def roll_back(self):
        host = self.look()
        runs = runs_to_undo({"node1": host.snapshot[records.journal]}, START)["node1"]
        self.carry_out("rollback", plan_undo(host, runs, False, spare_jobs), [run["id"] for run in runs])

    def carry_out(self, command, plan, undoes):
        """The playbook's steps. The controller knows its own last run to be dead."""
        abandoned, self.last_run = self.last_run, f"run-{next(self.numbers)}"
        order = HostPlan(
            self.last_run,
            command,
            "me",
            "0123",
            plan.changes,
            abandoned,
            plan.forget,
            undoes,
            confirm_within=3600,
        )
        stages = {change.stage for change in plan.changes}
        steps.perform(self, order, "begin", b"")
        try:
            for step in (
                ["main"] * ("main" in stages) + ["guarded", "confirm"] * ("guarded" in stages) + ["done"]
            ):
                steps.perform(self, order, step, b"program")
        except (OSError, HostprepError):
            steps.perform(self, order, "failed", b"")
            raise

    def reboot(self):
        self.put({"/proc/sys/kernel/random/boot_id": "boot-2"})
        if guard.UNIT in self.enabled:
            assert guard.settle(self)


def stopped_at(step, fault, node, action):
    """Run `action` with its `step`-th effect replaced by `fault`. False if it has fewer."""
    calls = Counter()

    def counting(real, is_effect=lambda *_: True):
        def call(*arguments, **options):
            calls["effects"] += is_effect(*arguments)
            if calls["effects"] == step + 1 and not calls["faults"]:
                calls["faults"] += 1
                raise fault()
            return real(*arguments, **options)

        return call

    with ExitStack() as patches, suppress(Killed, OSError, HostprepError):
        for name in ("rename", "unlink", "mkdir", "rmdir", "fchmod", "fsync"):
            patches.enter_context(mock.patch.object(os, name, counting(getattr(os, name))))
        changes_state = lambda *argv: "tables" not in argv[0] and argv[1] not in ("show", "is-enabled")  # noqa: E731
        patches.enter_context(mock.patch.object(node, "run", counting(node.run, changes_state)))
        action()
    return bool(calls["faults"])


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    # A killed process loses nothing that it has written, so the syncs need only be counted.
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(guard, "ssh_login", lambda machine: None)


def nodes():
    while True:
        with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as root:
            yield Node(root)


def assert_nothing_is_torn(node, *allowed):
    for path, found in node.state()[0].items():
        if not path.endswith((".hostprep~", guard.UNIT)) and "ufw/user" not in path:
            assert found in [state[0].get(path) for state in allowed], path


FAULTS = {"kill": Killed, "full-disk": lambda: OSError(errno.ENOSPC, "No space left")}
EFFORTS = [3, pytest.param(25, marks=pytest.mark.full)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("examples", EFFORTS)
def test_an_apply_stopped_anywhere_is_finished_or_rolled_back(fault, examples):
    @settings(max_examples=examples)
    @given(first=wishes, second=wishes, rebooted=st.booleans())
    @example(first=[], second=LOCKDOWN, rebooted=True)
    @example(first=LOCKDOWN, second=firewall({80}), rebooted=False)
    def holds(first, second, rebooted):
        stop_an_apply_at_every_step(FAULTS[fault], first, second, rebooted)

    holds()


def stop_an_apply_at_every_step(fault, first, second, rebooted):
    fresh = nodes()
    node = next(fresh)
    original = node.state()
    node.converge(first)
    between = node.state()
    node.converge(second)
    finished = node.state()

    for step, goes_on in ((step, goes_on) for step in itertools.count() for goes_on in (True, False)):
        node = next(fresh)
        node.converge(first)
        if not stopped_at(step, fault, node, lambda node=node: node.converge(second)):
            break
        assert_nothing_is_torn(node, between, finished)
        if rebooted:
            node.reboot()
        if goes_on:
            node.converge(second)
            assert node.plan_for(second).changes == []
            assert node.state() == finished, step
        node.roll_back()
        assert node.state() == original, step
        assert not node.exists(paths.GUARD)
    assert step > 0


@settings(max_examples=4)
@given(wanted=wishes)
@example(wanted=LOCKDOWN)
def test_a_rollback_stopped_anywhere_is_finished_by_the_next(wanted):
    for step, node in enumerate(nodes()):
        original = node.state()
        node.converge(wanted)
        if not stopped_at(step, Killed, node, node.roll_back):
            break
        node.roll_back()
        assert node.state() == original, step
        assert node.look().owned == {}
    assert step > 0


@given(wanted=st.lists(wishes, min_size=1, max_size=4))
@settings(max_examples=40)
def test_what_is_no_longer_wanted_leaves_only_its_folders(wanted):
    fresh = nodes()
    node = next(fresh)
    original = node.state()
    for resources in [*wanted, []]:
        node.converge(resources)
    files, *daemons = node.state()
    assert {
        path: found for path, found in files.items() if found[1] is not False or path in original[0]
    } == original[0]
    assert daemons == list(original[1:])


def test_an_unconfirmed_change_is_reverted_wherever_the_writer_died():
    for step, node in enumerate(nodes()):
        original = node.state()
        with mock.patch.object(guard, "confirm", side_effect=Killed):
            died_early = stopped_at(step, Killed, node, lambda node=node: node.converge(LOCKDOWN))
        node.reboot()
        assert node.loaded == original[1], step
        assert node.contents("/etc/ufw", "/etc/ssh") == {
            p: c for p, c in original[0].items() if p.startswith(("etc/ufw/", "etc/ssh/"))
        }
        if not died_early:
            break
    assert step > 30
