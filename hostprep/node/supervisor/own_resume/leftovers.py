"""What a host that has stepped in may still hold from an earlier time in the job. Nobody is there to ask."""

from collections.abc import Iterable

from hostprep.node.supervisor.output import say
from hostprep.node.supervisor.own_resume.sending import is_whole
from hostprep.node.supervisor.own_resume.store import Store
from hostprep.protocol.checkpoint_folder import SET_ASIDE, set_aside
from hostprep.protocol.manifest import Manifest
from hostprep.protocol.runtime_config import RuntimeConfig


def has_just_stepped_in(config: RuntimeConfig) -> bool:
    job = config.job
    return config.state.checkpoint is None and any(each["new"] == job.own_name for each in job.replacements)


def set_leftovers_aside(
    config: RuntimeConfig, store: Store, copied: Iterable[Manifest], can_get_first_nodes: bool
) -> None:
    """The run may have begun again meanwhile, or gone back and taken another course."""
    run_ids, rank, copied = config.state.run_ids, config.job.rank, list(copied)
    has_own_part = rank in map(_rank_of, copied)
    for step, sealed in store.manifests().items():
        is_other_run = bool(run_ids) and sealed.run_id not in run_ids
        # The ids of starts sort by time.
        is_given_up = any(
            (each.run_id, each.start_id > sealed.start_id, each.step <= step) == (sealed.run_id, True, True)
            for each in copied
        )
        is_other_shard = _rank_of(sealed) != rank and (has_own_part or not is_whole(sealed))
        is_of_earlier_start = can_get_first_nodes and sealed.start_id != config.start.id
        if is_other_run or is_given_up or is_other_shard or is_of_earlier_start:
            set_leftover_aside(store, step)


def set_leftover_aside(store: Store, step: int) -> None:
    set_aside(store.folder, step)
    say(f"set step {step} aside in {store.folder / SET_ASIDE}: it is from before this host stepped in")


def steps_only_here(store: Store, copied: Iterable[Manifest]) -> list[int]:
    saves = {part.save_id for part in copied}
    return [step for step, sealed in store.manifests().items() if sealed.save_id not in saves]


def _rank_of(sealed: Manifest) -> int | None:
    """Of the node that saved it."""
    return (sealed.progress or {}).get("node")
