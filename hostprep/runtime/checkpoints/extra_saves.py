"""The saves that hostprep adds unasked. They must never cost a job that would have done without them."""

from __future__ import annotations

from collections.abc import Callable

from hostprep.atomic import free_bytes
from hostprep.errors import RefusalError
from hostprep.runtime.checkpoints.disk_space import megabytes
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.ranks import StoreRanks
from hostprep.runtime.reporter import this_rank

# This one, the script's next, and its final model.
_SAVES_OF_ROOM = 3
_OTHER_RANKS_SECONDS = 120


class ExtraSaves:
    def __init__(self, checkpoints: Checkpoints, ranks: StoreRanks, is_on: bool) -> None:
        self._checkpoints, self._reporter = checkpoints, this_rank()
        self._ranks = ranks.subtopic("extra saves")
        self.is_on = all(ranks.gather(is_on))

    def is_objected_to(self, reason: str) -> bool:
        """A reason on any rank ends them."""
        if reason := next(filter(None, self._ranks.gather(reason)), ""):
            self.is_on = False
            self._reporter.say(f"adding no saves of its own, since {reason}")
        return bool(reason)

    def have_room(self, size: int) -> bool:
        checkpoints = self._checkpoints
        free = free_bytes(checkpoints.folder)
        if all(checkpoints.ranks.gather(free is None or free >= _SAVES_OF_ROOM * size)):
            return True
        self._reporter.warn_once(
            f"hostprep adds no saves of its own while {checkpoints.folder} has less than "
            f"{megabytes(_SAVES_OF_ROOM * size)} free, so a crash loses all steps since the last save",
            topic="room for extra saves",
        )
        return False

    def succeeds(self, step: int, work: Callable[[], object], settle: Callable[[], None]) -> bool:
        """On every rank. A script may never save because its model cannot be saved that way."""
        problem = ""
        try:
            work()
        except RefusalError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
            try:
                problems = self._ranks.gather(problem, _OTHER_RANKS_SECONDS)
            except TimeoutError:  # the others wait for this rank inside the save
                raise error from None
        else:
            problems = self._ranks.gather(problem)
        if not (problem := next(filter(None, problems), "")):
            return True
        self.give_up(problem)
        settle()
        self._checkpoints.discard(step)
        return False

    def give_up(self, problem: str) -> None:
        self.is_on = self._reporter.heartbeat.is_in_extra_save = False
        self._reporter.warn_once(
            f"hostprep's own save failed ({problem}). Training goes on without such saves, so a crash loses "
            "all steps since the last save.",
            topic=f"a failed extra save in {self._reporter.heartbeat.stage_key}",
        )
