"""A Ray actor that outlives the workers, and carries word between them and the driver."""

from dataclasses import dataclass

from hostprep.node.supervisor.failure import Failure
from hostprep.protocol.job_state import JobState, Phase

_MOST_FALSE_STARTS = 5


@dataclass(frozen=True)
class News:
    must_stop: bool
    endings: dict[int, Failure | None]  # of the current launch, by rank, in the order they came
    hang: str


@dataclass(frozen=True)
class Meeting:
    """From the first worker to the others, before a launch."""

    state: JobState
    address: str
    port: int
    mark: str  # a file that it has made in the output folder


class Referee:
    def __init__(self, secrets: dict[str, str]) -> None:
        # Here and not in the run's configuration, which Ray stores and shows on its dashboard.
        self._secrets = secrets
        self._must_stop = self._is_launched = False
        self._endings: dict[int, Failure | None] = {}
        self._hang = ""
        self._false_starts = 0
        self._meeting: Meeting | None = None
        self._verdict: tuple[Phase, Failure] | None = None

    def secrets(self) -> dict[str, str]:
        return self._secrets

    def admit_group(self) -> bool:
        """Ray Train would start new workers for ever, and `retries` counts only those that launch."""
        self._false_starts += 1
        if self._false_starts > _MOST_FALSE_STARTS and not self._verdict:
            self._verdict = (
                "failed",
                Failure("unknown", "the workers keep failing before the launch; see above"),
            )
        return self._verdict is None

    def begin_launch(self) -> None:
        self._false_starts = 0
        self._endings, self._hang, self._is_launched = {}, "", True

    def call_meeting(self, meeting: Meeting | None) -> None:
        self._meeting = meeting

    def meeting(self) -> Meeting | None:
        return self._meeting

    def end_launch(self) -> None:
        self._is_launched = False

    def news(self) -> News:
        return News(self._must_stop, self._endings, self._hang)

    def tell_ending(self, rank: int, failure: Failure | None) -> None:
        self._endings[rank] = failure

    def tell_hang(self, reason: str) -> None:
        self._hang = self._hang or reason

    def request_stop(self) -> bool:
        """Whether there are ranks that may have something to save."""
        self._must_stop = True
        return self._is_launched

    def give_verdict(self, phase: Phase, why: Failure) -> None:
        self._verdict = phase, why

    def verdict(self) -> tuple[Phase, Failure] | None:
        return self._verdict
