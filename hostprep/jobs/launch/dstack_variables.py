"""The DSTACK_* variables, for a job with `dstack_env`."""

import posixpath

from hostprep.jobs.launch.launchers import LaunchCommand, Shape

_HOSTFILE = "mpi-hostfile"


def provided(name: str, shape: Shape, addresses: list[str], workdir: str, state_dir: str) -> LaunchCommand:
    """On a node without GPUs the CPU ranks count as such, so that a launcher is not told to start none."""
    each = shape.processes
    values = {
        "RUN_NAME": name,
        "RUN_ID": name,
        "JOB_ID": f"{name}-{shape.rank}",
        "REPO_ID": name,
        "REPO_DIR": workdir,
        "WORKING_DIR": workdir,
        "NODES_IPS": "\n".join(addresses),
        "MASTER_NODE_IP": shape.address,
        "NODE_RANK": shape.rank,
        "NODES_NUM": shape.nodes,
        "GPUS_PER_NODE": each,
        "GPUS_NUM": shape.world_size,
        "MPI_HOSTFILE": posixpath.join(state_dir, _HOSTFILE),
    }
    return LaunchCommand(
        command=[],
        env={f"DSTACK_{key}": str(value) for key, value in values.items()},
        files={_HOSTFILE: "".join(f"{address} slots={each}\n" for address in addresses)},
    )
