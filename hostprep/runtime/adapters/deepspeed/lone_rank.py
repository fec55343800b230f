"""DeepSpeed in a job of one process, which no launcher has given a rank. It would ask MPI for one."""

import os
from typing import Any

from hostprep.runtime.adapters.patching import patch

_OF_MPI = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def become_lone_rank() -> bool:
    """Whether it has. The supervisor has set MASTER_ADDR and MASTER_PORT."""
    is_launched = any(name in os.environ for name in ("LOCAL_RANK", "RANK", *_OF_MPI))
    if is_launched or os.environ.get("HOSTPREP_NODES") != "1":
        return False
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    return True


def hook_discovery(module: Any) -> None:
    @patch(module, "mpi_discovery")
    def discover(original: Any, *positional: Any, **named: Any) -> None:
        if not become_lone_rank():
            original(*positional, **named)
