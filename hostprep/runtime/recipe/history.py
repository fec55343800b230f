"""What earlier launches of the run have recorded, as far as any node knows."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

from hostprep.protocol.manifest import Manifest
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints, Ranks
from hostprep.runtime.stages import found_in


@dataclass(frozen=True)
class History:
    sealed: list[dict[str, str]]  # the settings of its checkpoints, newest first
    launched: list[dict[str, str]]  # those in the job's state, which may have no checkpoint yet
    has_unrecorded: bool  # whether it goes on from checkpoints that have no record

    @classmethod
    def gather(cls, folder: Path, own: RuntimeConfig, ranks: Ranks) -> "History":
        """All ranks call it and get the same. A replaced node learns from the others or the copy."""
        checkpoints = Checkpoints(folder.resolve(), ranks)
        configs = ranks.gather(own)
        run_ids = {run_id for each in configs for run_id in each.state.run_ids}
        is_new_run = any(each.state.is_new_run for each in configs)

        def of_this_run(found: list[Manifest | None]) -> list[Manifest | None]:
            everywhere = [each for part in ranks.gather(found) for each in part]
            ours = [each for each in everywhere if each and each.run_id in run_ids]
            # Whether others may be taken over is for the runtime to say.
            return [*ours] if ours or is_new_run else everywhere

        is_leader = checkpoints.sharers[0] == ranks.rank
        found = of_this_run([each.manifest for each in found_in(checkpoints.folder)] if is_leader else [])
        if not found and own.job.copy_to:
            found = of_this_run(_copied(own, checkpoints) if is_leader else [])
        newest_first = sorted(filter(None, found), key=lambda each: each.step, reverse=True)
        sealed = [each.record["settings"] for each in newest_first if each.record]
        stages = [stage for each in configs for stage in each.state.stages.values()]
        launched = [stage["record"]["settings"] for stage in stages if stage["record"]]
        return cls(sealed, launched, has_unrecorded=bool(found) and not sealed)

    def recorded(self, name: str) -> str | None:
        return next((each[name] for each in (*self.sealed, *self.launched) if name in each), None)


def _copied(config: RuntimeConfig, checkpoints: Checkpoints) -> list[Manifest | None]:
    # The runtime reports a copy that it cannot reach, and compares what it finds there.
    with contextlib.suppress(OSError):
        return list(Copies(config, checkpoints).all_parts().values())
    return []
