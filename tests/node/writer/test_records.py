"""The journal and the lease."""

import pytest

from hostprep.errors import HostprepError
from hostprep.node.writer import journal, locking
from hostprep.protocol import paths
from hostprep.protocol.changes import Change
from hostprep.protocol.host_plan import HostPlan


def record(machine, run, before="60"):
    log = journal.Journal(machine, run, "apply", "me", [])
    log.announce(journal.entry(Change("kernel", "sysctl", "vm.swappiness", before, "10", "why"), False))
    return log


def test_the_journal_is_private(machine):
    record(machine, "a")
    modes = [mode & 0o777 for mode, _ in machine.contents(paths.HOME).values()]
    assert modes == [0o700, 0o600]


@pytest.mark.parametrize(("limit", "value", "kept"), [("MOST_RUNS", 3, "def"), ("MOST_BYTES", 100, "ef")])
def test_the_journal_is_bounded(machine, monkeypatch, limit, value, kept):
    monkeypatch.setattr(journal, limit, value)
    for run in "abcdef":
        record(machine, run)
    assert "".join(run["id"] for run in journal.runs(machine)) == kept


def test_a_torn_line_costs_only_itself(machine):
    log = record(machine, "a")
    (path,) = machine.path(paths.JOURNAL).iterdir()
    path.write_bytes(path.read_bytes() + b'\n{"change": {"par')
    log.conclude("done")
    (run,) = journal.runs(machine)
    assert (run["outcome"], len(run["entries"])) == ("done", 1)


def test_a_newer_format_is_refused_rather_than_misread(machine):
    machine.put({f"{paths.JOURNAL}/00000001_a.jsonl": '{"version": 2}\n'})
    with pytest.raises(HostprepError, match="format version 2"):
        journal.runs(machine)


@pytest.mark.parametrize("ending", ["reboot", "silence"])
def test_a_dead_runs_lease_ends(machine, monkeypatch, ending):
    first, second = (HostPlan(run, "apply", f"{run}@laptop", "", []) for run in "ab")
    locking.take_lease(machine, first)
    with pytest.raises(HostprepError, match="held by a@laptop"):
        locking.take_lease(machine, second)
    if ending == "reboot":
        machine.put({"/proc/sys/kernel/random/boot_id": "boot-2"})
    else:
        later = locking.uptime() + locking.LEASE_SECONDS
        monkeypatch.setattr(locking, "uptime", lambda: later)
    locking.take_lease(machine, second)
    assert locking.holds_lease(machine, "b")
