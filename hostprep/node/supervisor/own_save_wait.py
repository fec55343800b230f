"""Holds a stop back while a script is in a save of its own. It does not wait for any that begins later."""

import contextlib
from pathlib import Path

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.launcher import Launcher
from hostprep.node.supervisor.output import say
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat, SaveInProgress
from hostprep.runtime.checkpoints.overwrites import open_for_writing
from hostprep.runtime.checkpoints.snapshots import is_state

# A save may have further files. Only the next step shows that it has none, and an evaluation may come first.
_NEXT_FILE_SECONDS = 3
_NEXT_STEP_SECONDS = 10
_STEPS_AWAITED = 3


class OwnSaveWait:
    def __init__(self, channel: Channel, launcher: Launcher, clock: Clock) -> None:
        self._channel, self._launcher, self._clock = channel, launcher, clock
        self._awaited: set[int] | None = None  # by their steps
        self._serials: dict[int, int] = {}
        self._seen: dict[int, SaveInProgress] = {}
        self._since = 0.0

    def goes_on(self, heartbeat: Heartbeat | None) -> bool:
        saves, now = self._saves(), self._clock.monotonic()
        if self._awaited is None:
            self._awaited = {save.step for save in saves.values()}
            if self.is_writing():
                say("waiting for the script's save to end")
        for pid, save in saves.items():
            if save.step in self._awaited:  # a rank may join the save late
                self._serials.setdefault(pid, save.serial)
        saves = {pid: save for pid, save in saves.items() if self._serials.get(pid) == save.serial}
        if saves != self._seen or any(map(_is_writing, saves, saves.values())):
            self._seen, self._since = saves, now
        patience: float = _NEXT_FILE_SECONDS
        if any(save.is_owed for save in saves.values()):
            patience = max(
                _NEXT_STEP_SECONDS, _STEPS_AWAITED * ((heartbeat and heartbeat.seconds_per_step) or 0)
            )
        return bool(saves) and now - self._since < patience

    def is_writing(self) -> bool:
        return any(_is_writing(pid, save) for pid, save in self._saves().items())

    def _saves(self) -> dict[int, SaveInProgress]:
        announced = self._channel.announced_saves()
        return {pid: announced[pid] for pid in self._launcher.running(announced)} if announced else {}


def _is_writing(pid: int, save: SaveInProgress) -> bool:
    """Within a library's call, or to a file that the script has opened itself."""
    with contextlib.suppress(OSError):
        files = open_for_writing(pid) if save.matches and not save.is_writing else set()
        return save.is_writing or any(
            file.is_relative_to(match) and is_state(file, match)
            for file in files
            for match in map(Path, save.matches)
        )
    return False
