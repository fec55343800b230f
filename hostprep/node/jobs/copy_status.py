"""What `job status` may say of a job's copies."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from hostprep.errors import UnreadableError
from hostprep.node.system.deadline import within
from hostprep.node.system.machine import Machine
from hostprep.protocol.job_spec import JobSpec, is_folder
from hostprep.protocol.job_state import JobState
from hostprep.runtime.checkpoints.copy_place import NO_BACKUP, CopyPlace
from hostprep.runtime.checkpoints.disks import Disks

_LOOK_SECONDS = 3


def copy_fields(machine: Machine, spec: JobSpec | None, state: JobState) -> dict[str, Any]:
    """A stored state may tell of a copy in a folder that no supervisor has judged."""
    fields = {"copy_warning": state.copy_warning or None}
    if refused := state.reason.partition(f"{NO_BACKUP}: ")[2]:  # by a rank or another node, too
        return fields | {"copied_step": None, "copy_problem": f"no backup: {refused.partition('. ')[0]}"}
    if not (state.copy_warning is None and state.copied_step and spec and is_folder(spec.copy_to or "")):
        return fields
    place = CopyPlace(spec, disks=Disks(machine.root))
    folder = Path(state.checkpoint).parent if state.checkpoint else Path(spec.output_dir)
    with suppress(UnreadableError):
        overlap, doubt = within(
            _LOOK_SECONDS,
            "the copies",
            lambda: (place.overlap(folder), place.absence() or place.doubt(folder)),
        )
        if overlap:
            return fields | {"copied_step": None, "copy_problem": f"no backup: {overlap}"}
        return {"copy_warning": doubt}
    return fields
