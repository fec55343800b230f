"""Free space, looked at before each save rather than found out in the middle of one."""

import itertools
import time
from collections.abc import Callable

from hostprep.atomic import free_bytes
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.reporter import this_rank

_MARGIN = 1.05
_LOOK_EVERY_SECONDS = 1


class DiskSpace:
    def __init__(self, checkpoints: Checkpoints, least_size: int) -> None:
        self._checkpoints = checkpoints
        self._least_size = least_size
        self._has_warned = False

    def wait_for(
        self, last_size: int, is_stopping: Callable[[], bool], make_room: Callable[[], None]
    ) -> None:
        """The ranks keep their state meanwhile, so no step is lost. A stop tries its luck with the save."""
        needed, reporter = int((last_size or self._least_size) * _MARGIN), this_rank()
        for look in itertools.count():
            answers = self._checkpoints.ranks.gather((self._shortage(needed), is_stopping()))
            shortage = next((shortage for shortage, _ in answers if shortage), "")
            if shortage and not look:
                make_room()
                continue
            if not shortage or any(stopping for _, stopping in answers):
                break
            if not reporter.heartbeat.waiting:
                reporter.heartbeat.waiting = f"{shortage}. Free some, and the job goes on by itself"
                reporter.say(f"waiting: {reporter.heartbeat.waiting}")
            reporter.mark_alive()
            time.sleep(_LOOK_EVERY_SECONDS)
        if reporter.heartbeat.waiting:
            reporter.mark_alive()
            reporter.heartbeat.waiting = ""
            reporter.send()

    def _shortage(self, needed: int) -> str:
        checkpoints = self._checkpoints
        if (free := free_bytes(checkpoints.folder)) is None or free >= 2 * needed:
            return ""
        where = "" if checkpoints.is_shared else f" on the node of rank {checkpoints.ranks.rank}"
        told = f"{checkpoints.folder}{where} has {megabytes(free)} free, and a save takes {megabytes(needed)}"
        if free >= needed and not self._has_warned:
            self._has_warned = True
            this_rank().say(f"WARNING: there is room for only one more checkpoint: {told}")
        return "" if free >= needed else f"the disk is full: {told}"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f} MB"
