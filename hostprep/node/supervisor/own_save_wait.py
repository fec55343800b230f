"""Holds a stop back while a script is in a save of its own. It does not wait for any that begins later."""

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.launcher import Launcher
from hostprep.node.supervisor.output import say
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat, SaveInProgress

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
        if saves != self._seen or any(save.is_writing for save in saves.values()):
            self._seen, self._since = saves, now
        patience: float = _NEXT_FILE_SECONDS
        if any(save.is_owed for save in saves.values()):
            patience = max(
                _NEXT_STEP_SECONDS, _STEPS_AWAITED * ((heartbeat and heartbeat.seconds_per_step) or 0)
            )
        return bool(saves) and now - self._since < patience

    def is_writing(self) -> bool:
        return any(save.is_writing for save in self._saves().values())

    def _saves(self) -> dict[int, SaveInProgress]:
        announced = self._channel.announced_saves()
        return {pid: announced[pid] for pid in self._launcher.running(announced)} if announced else {}
