"""Whose account of the run counts. A new node knows nothing of it, and one that returns knows its past."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from hostprep.protocol.heartbeat import StageLog
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.runtime_config import RuntimeConfig
from hostprep.runtime.checkpoints import lineage
from hostprep.runtime.run.stage_folders import found_in


def last_launches(folder: Path) -> dict[str, int]:
    """The time of the last one that has left a checkpoint here, by run."""
    found = [each.manifest for each in found_in(folder) if each.manifest]
    return {
        run_id: lineage.time_of(lineage.latest(sealed for sealed in found if sealed.run_id == run_id))
        for run_id in {sealed.run_id for sealed in found}
    }


def best_informed(configs: list[RuntimeConfig], launched: list[dict[str, int]]) -> list[RuntimeConfig]:
    """Those of the nodes that saw the most of the latest run. Both lists are by rank."""
    told = [rank for rank, each in enumerate(configs) if each.state.run_ids or each.state.stages]
    if not told:
        return configs

    def claim(rank: int) -> tuple[float, ...]:
        """--from-step 0 ends the runs before it. Of runs that never met, the one that got further counts."""
        state = configs[rank].state
        has_work = state.is_new_run or any(stage["is_sealed"] for stage in state.stages.values())
        began = (state.began or math.inf) if state.is_new_run else 0
        return has_work, bool(state.run_ids), began, len(state.stages), state.step or 0

    run_ids = set(configs[max(told, key=claim)].state.run_ids)

    def extent(rank: int) -> tuple[int, int]:
        last = max((launched[rank].get(run_id, 0) for run_id in run_ids), default=0)
        return last, len(configs[rank].state.stages)

    of_run = [rank for rank in told if not run_ids or run_ids.intersection(configs[rank].state.run_ids)]
    most = max(map(extent, of_run))
    informed = [configs[rank] for rank in of_run if extent(rank) == most]
    return sorted(informed, key=lambda each: -sum(it["has_ended"] for it in each.state.stages.values()))


def as_seen_here(config: RuntimeConfig, own: JobSpec) -> RuntimeConfig:
    """Stages go by their folders, and an inventory may give each host other folders."""
    stages = {_path_here(key, config.job, own): stage for key, stage in config.state.stages.items()}
    stale = [_path_here(key, config.job, own) for key in config.state.stale]
    return replace(config, state=replace(config.state, stages=stages, stale=stale))


def logged_here(stage: StageLog, there: JobSpec, own: JobSpec) -> StageLog:
    return replace(stage, key=_path_here(stage.key, there, own), folder=_path_here(stage.folder, there, own))


def _path_here(path: str, there: JobSpec, own: JobSpec) -> str:
    for old, new in ((there.output_dir, own.output_dir), (there.workdir, own.workdir)):
        if Path(path).is_relative_to(old):
            return path if old == new else str(Path(new).resolve() / Path(path).relative_to(old))
    return path
