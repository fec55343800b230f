"""The deadline for a step where the job file sets none: it follows the steps that were seen."""

import statistics
from collections import deque

from hostprep.protocol.job_state import JobState

_USUAL_STEPS = 10  # may pass without a sign of life
_LONGEST_STEPS = 3
_LEAST_SEEN = 3


class StepDeadline:
    def __init__(self, shortest: int, usual: int, state: JobState) -> None:
        self._shortest, self._usual, self._state = shortest, usual, state
        self._gaps: deque[float] = deque(maxlen=99)

    def see_gap(self, seconds: float, unexplained: float) -> None:
        """Between two signs of life. For `unexplained` of them, the ranks looked stuck."""
        self._gaps.append(seconds)
        if (needed := round(_LONGEST_STEPS * unexplained)) > self._shortest:
            self._grow_to(needed)

    @property
    def patient(self) -> int:
        """For ranks that may be at work."""
        return max(self._usual, self._by_steps)

    def when_stuck(self, step: int | None) -> int:
        return self._early if len(self._gaps) >= _LEAST_SEEN and self.may_guess(step) else self.patient

    def may_guess(self, step: int | None) -> bool:
        """Not twice at the same step, and not for ever."""
        guessed = self._state.guessed_step
        return (guessed is None or (step or 0) > guessed) and self._early < self.patient

    def note_guess(self, step: int | None) -> None:
        """The ranks are killed without proof, so the next launch gets time to show that it was wrong."""
        self._grow_to(2 * self._early)
        self._state.guessed_step = (step or 0) + 1

    def _grow_to(self, seconds: int) -> None:
        self._state.step_deadline = max(self._state.step_deadline, min(seconds, self._usual))

    @property
    def _early(self) -> int:
        return max(self._shortest, self._state.step_deadline, self._by_steps)

    @property
    def _by_steps(self) -> int:
        return round(_USUAL_STEPS * statistics.median(self._gaps)) if self._gaps else 0
