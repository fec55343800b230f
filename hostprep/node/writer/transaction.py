"""Making changes so that a crash after any step leaves something the next run can finish or undo."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from hostprep.errors import HostprepError
from hostprep.node.system import files, nfs_folders
from hostprep.node.system.machine import Machine
from hostprep.node.writer import journal
from hostprep.node.writer.journal import Entry, Journal
from hostprep.node.writer.kinds import WRITABLE
from hostprep.node.writer.kinds.filesystem import Directory
from hostprep.node.writer.ledger import Ledger
from hostprep.node.writer.reloads import RELOADS
from hostprep.protocol.changes import Change, State


def check(machine: Machine, change: Change) -> State:
    """The present state, which must be the one that the plan saw, or already the wanted one."""
    found = WRITABLE[change.kind].read(machine, change.name)
    # A service may start or stop by itself, and switching it overwrites nothing.
    if not (change.unchecked or change.is_switch) and found not in (change.before, change.after):
        raise HostprepError(
            f"{change.name} has changed since the plan was made, so it was left as it is",
            "Run the command again to plan from what is there now.",
        )
    return found


def sweep_drafts(machine: Machine) -> None:
    """Only the last announced change can have been under way when a writer died or failed."""
    run = journal.last_run(machine)
    if run and run["entries"] and run["outcome"] != "done":
        change = Change(**run["entries"][-1]["change"])
        path = WRITABLE[change.kind].path(change.name) if change.kind in WRITABLE else None
        if path and not nfs_folders.is_on_nfs(machine, path):  # its server may be dead
            files.sweep(machine, path)


class Transaction:
    """The caller holds the lock. `witness` hears of each change before it is made."""

    def __init__(
        self, machine: Machine, log: Journal, guarded: bool, witness: Callable[[Entry], None] | None = None
    ) -> None:
        self._machine = machine
        self._log = log
        self._guarded = guarded
        self._witness = witness
        self._ledger = Ledger.load(machine)
        self._due: set[str] = set()

    def carry_out(self, changes: Sequence[Change], forget: Iterable[str] = ()) -> None:
        for change in changes:
            self._due.update(change.reloads)
            if change.kind == "reload":
                self._due.add(change.name)
                self._ledger.queue_reloads([change.name])
                continue
            if change.switches_on:
                self._reload()
            self._make(change)
        self._reload()
        for key in forget:
            self._ledger.owned.pop(key, None)
        self._ledger.save(self._machine)

    def _make(self, change: Change) -> None:
        kind = WRITABLE[change.kind]
        found = check(self._machine, change)
        # If a package of this run has just started its service, that is this run's doing, to be undone.
        prior = change.before if change.unchecked and change.is_switch else found
        if prior != change.after:
            if change.after is not None and (path := kind.path(change.name)):
                self._make_parents(change, path)
            self._announce(replace(change, before=prior))
        if found != change.after:
            kind.write(self._machine, change.name, change.after)
        if change.release:
            self._ledger.owned.pop(change.key, None)

    def _make_parents(self, change: Change, path: str) -> None:
        for parent in files.missing_parents(self._machine, path):
            # In a shared folder, no other node could make anything under one of root's.
            like = os.path.dirname(parent) if nfs_folders.is_shared(self._machine, parent) else "/"
            state = {**Directory().read(self._machine, like), "mode": "0755"}
            self._make(Change(change.part, "directory", parent, None, state, f"holds {path}", release=True))

    def _announce(self, change: Change) -> None:
        entry = journal.entry(change, was_owned=change.key in self._ledger.owned)
        self._log.announce(entry)
        if self._witness:
            self._witness(entry)
        self._ledger.expect(change)
        self._ledger.save(self._machine)

    def _reload(self) -> None:
        for name, reload in RELOADS.items():
            # One that is pending and not in the plan is being held back for running work.
            is_due = reload.guarded if self._guarded else name in self._due and not reload.guarded
            if is_due and name in self._ledger.pending_reloads:
                reload.run(self._machine)
                self._ledger.pending_reloads.remove(name)
                self._ledger.save(self._machine)
