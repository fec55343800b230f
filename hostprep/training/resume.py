"""Choosing the checkpoint that all ranks resume from."""

from collections.abc import Callable
from dataclasses import dataclass

from .checkpoints import SET_ASIDE, Checkpoints, is_unfinished, steps_in
from .manifest import Manifest, RefusalError, read_manifest
from .structure import structural_problem


@dataclass(frozen=True)
class _Verdict:
    problem: str | None = None
    unfinished: bool = False
    sealed: bool = False


def choose_step(checkpoints: Checkpoints, say: Callable[[str], None]) -> int | None:
    """The newest step that is good on every node, or None to begin at 0. Newer ones are set aside."""
    steps = {step for listed in checkpoints.ranks.gather(steps_in(checkpoints.folder)) for step in listed}
    rejected: dict[int, _Verdict] = {}
    for step in sorted(steps, reverse=True):
        verdict = _agreed_verdict(checkpoints, step)
        if verdict.problem is not None:
            rejected[step] = verdict
            continue
        _set_aside(checkpoints, rejected, say)
        if not verdict.sealed:
            checkpoints.seal(step)
            say(f"adopted {checkpoints.path(step)}, which has no manifest but looks complete")
        return step
    if not all(verdict.unfinished for verdict in rejected.values()):
        # Nothing is moved, or the next start would find an empty folder and begin at step 0.
        problems = "; ".join(f"checkpoint-{step}: {verdict.problem}" for step, verdict in rejected.items())
        raise RefusalError(
            f"no checkpoint in {checkpoints.folder} is usable ({problems}). "
            "Restore one, or give the job another output folder to begin at step 0."
        )
    _set_aside(checkpoints, rejected, say)
    if rejected:
        say("starting over from step 0, since the first save never finished")
    return None


def _set_aside(checkpoints: Checkpoints, rejected: dict[int, _Verdict], say: Callable[[str], None]) -> None:
    for step, verdict in rejected.items():
        checkpoints.set_aside(step)
        say(f"set checkpoint-{step} aside in {checkpoints.folder / SET_ASIDE}: {verdict.problem}")


def _agreed_verdict(checkpoints: Checkpoints, step: int) -> _Verdict:
    found = _inspect(checkpoints, step)
    # Sharers divide the files of one manifest, so all go by what the first of them found.
    findings = checkpoints.ranks.gather(found)
    for finding in findings:
        if isinstance(finding, RefusalError):
            raise finding
    found = findings[checkpoints.sharers[0]]
    damage = checkpoints.damage(step, found.files if isinstance(found, Manifest) else {})
    verdicts = checkpoints.ranks.gather(
        found if isinstance(found, _Verdict) else _Verdict(damage, sealed=True)
    )
    for rank, verdict in enumerate(verdicts):
        if verdict.problem is not None:
            where = "" if len(checkpoints.sharers) == len(verdicts) else f" on the node of rank {rank}"
            return _Verdict(verdict.problem + where, unfinished=any(each.unfinished for each in verdicts))
    return _Verdict(sealed=all(verdict.sealed for verdict in verdicts))


def _inspect(checkpoints: Checkpoints, step: int) -> Manifest | _Verdict | RefusalError:
    """A refusal is returned, not raised, since the other ranks must learn of it."""
    path = checkpoints.path(step)
    if is_unfinished(checkpoints.folder, step):
        return _Verdict("its save never finished", unfinished=True)
    if not path.is_dir():
        return _Verdict("it is missing")
    try:
        manifest = read_manifest(path)
    except FileNotFoundError:
        return _Verdict(structural_problem(path, step, checkpoints.sharers))
    except ValueError as error:
        return _Verdict(str(error))
    except RefusalError as refusal:
        return refusal
    if manifest.train_call > 1:
        return RefusalError(
            f"{path} comes from a later train() call than the first in that folder, so it is unclear where "
            "to resume. Give each train() call an output_dir of its own."
        )
    return manifest
