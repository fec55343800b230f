"""What the supervisor tells the ranks on its node, before each launch."""

from __future__ import annotations

from dataclasses import dataclass

from hostprep.protocol.job_spec import JobSpec, Start
from hostprep.protocol.job_state import JobState


@dataclass(frozen=True)
class RuntimeConfig:
    job: JobSpec
    state: JobState  # as the launch began
    has_links: bool = False  # the supervisor can put back checkpoints that the script has deleted

    @property
    def start(self) -> Start:
        return Start.of(self.state.start_token)

    @property
    def accepts_changes(self) -> bool:
        return self.start.accept_changes or bool(self.start.from_step)

    @property
    def asks_new_run(self) -> bool:
        """Whether this is the start with --from-step 0, and not a later one of the run that it began."""
        return self.start.from_step == 0

    @property
    def last_stage(self) -> str | None:
        """The one that the state's `from_step` and `sound_step` are steps of."""
        stages = self.state.stages
        return next(reversed([key for key in stages if not stages[key]["has_ended"]] or stages), None)
