"""The causes: their names, which users and stored states hold, and what is done about each."""

from dataclasses import dataclass

from hostprep.protocol.job_options import Action

DOCTOR = "Run `hostprep doctor`; if a reboot does not clear it, ask your provider for another node."


@dataclass(frozen=True)
class Cause:
    name: str
    action: Action
    summary: str
    remedy: str
    # It may be chance or a bug, so the supervisor retries until it comes twice at the same point.
    is_tried_again: bool = False


def _tried_again(name: str, action: Action, summary: str, remedy: str) -> Cause:
    return Cause(name, action, summary, remedy, is_tried_again=True)


# The catalog has entries for these.
LOGGED = [
    Cause(
        "driver-mismatch",
        "repair",
        "the driver's libraries do not match its loaded module",
        "Reboot, or run `hostprep apply --reboot`.",
    ),
    Cause(
        "fabric-manager",
        "repair",
        "the NVSwitch fabric is not up",
        "`hostprep apply` installs and starts Fabric Manager at the driver's version.",
    ),
    Cause("gpu-memory-fault", "repair", "a GPU's memory has an uncorrectable ECC error", DOCTOR),
    Cause("gpu-lost", "repair", "a GPU has hung or dropped out", DOCTOR),
    Cause(
        "no-gpu",
        "repair",
        "CUDA finds no usable GPU",
        "Run `hostprep doctor` to check the driver. Check CUDA_VISIBLE_DEVICES too, and that a container is "
        "given the GPUs.",
    ),
    Cause(
        "no-cuda-toolkit",
        "repair",
        "there is no CUDA toolkit (nvcc) that suits torch",
        "Set driver.cuda_toolkit to torch's CUDA version and run `hostprep apply`, or point CUDA_HOME at "
        "one.",
    ),
    Cause(
        "no-build-tools",
        "repair",
        "the node lacks a compiler, a header or a system library",
        "Install it with apt.",
    ),
    Cause(
        "shared-memory",
        "repair",
        "shared memory (/dev/shm) is too small",
        "Enlarge or empty it, or use fewer data loader workers. In Docker, pass --shm-size or --ipc=host.",
    ),
    Cause(
        "memlock",
        "repair",
        "RDMA may not lock enough memory",
        "Make memlock unlimited: `hostprep apply` does, as does Docker's --ulimit memlock=-1.",
    ),
    Cause(
        "process-limit",
        "repair",
        "the job has reached a limit on open files, threads or mappings",
        "`hostprep apply` raises them.",
    ),
    Cause(
        "disk-full",
        "repair",
        "a disk is full",
        "Free space where the checkpoints, HF_HOME and TMPDIR are, or lower save_total_limit.",
    ),
    Cause(
        "file-system",
        "repair",
        "a disk or a network file system fails",
        "Run `hostprep doctor`, and look in `sudo dmesg`.",
    ),
    Cause(
        "port-in-use",
        "repair",
        "the port where the ranks meet is taken",
        "End what holds it (`ss -ltnp`), or give the job another `port` (MASTER_PORT).",
    ),
    Cause(
        "infiniband",
        "repair",
        "the nodes' RDMA adapters (InfiniBand or RoCE) do not reach each other",
        "Check the links with `ibstat`, that NCCL_IB_HCA names only adapters on one fabric, and on RoCE "
        "NCCL_IB_GID_INDEX. NCCL_IB_DISABLE=1 falls back on TCP.",
    ),
    Cause(
        "gpu-peer-access",
        "repair",
        "the GPUs cannot reach each other's memory",
        "`hostprep doctor` checks ACS, the IOMMU and NVLink. NCCL_P2P_DISABLE=1 does without peer access.",
    ),
    Cause(
        "peers-unreachable",
        "repair",
        "the nodes cannot connect to each other",
        "A firewall or the wrong interface (NCCL_SOCKET_IFNAME, GLOO_SOCKET_IFNAME) is the usual reason; "
        "`hostprep apply` sets both.",
    ),
    Cause(
        "scheduler-fault",
        "repair",
        "Slurm cannot start the job on a node",
        "Have munged, the nodes' clocks, and slurmd's log and spool folder checked.",
    ),
    Cause(
        "wrong-build",
        "stop",
        "a package was built for another GPU, driver or torch",
        "Install a build of it for this GPU's architecture and the driver's CUDA version.",
    ),
    Cause(
        "gpu-out-of-memory",
        "stop",
        "the GPU ran out of memory",
        "Lower the batch size or sequence length, use gradient checkpointing, or take a higher ZeRO stage. "
        "`nvidia-smi` shows whether another process holds some of it.",
    ),
    Cause(
        "host-out-of-memory",
        "stop",
        "the node ran out of memory (RAM)",
        "Offload less to the CPU, use fewer data loader workers, or take a node with more RAM.",
    ),
    Cause(
        "wrong-launch",
        "stop",
        "the ranks were launched in a way that cannot work",
        "Check the number of processes and nodes.",
    ),
    Cause(
        "world-size-changed",
        "stop",
        "the checkpoint was saved by another number of ranks",
        "Resume on as many as saved it. With all its shards in one folder, hostprep's runtime converts it.",
    ),
    Cause(
        "hub-access",
        "stop",
        "the hub has no such model or data set, or refuses it to this job",
        "Check the name or path, accept its terms, and list HF_TOKEN in the job's `secrets`.",
    ),
    Cause(
        "credentials",
        "stop",
        "a service other than the hub refuses the job",
        "List its key in the job's `secrets`.",
    ),
    Cause(
        "diverged",
        "stop",
        "the loss has diverged",
        "Lower the learning rate or use bf16 in place of fp16, and go back with `job restart --from-step`.",
    ),
    _tried_again(
        "script-error",
        "stop",
        "the script raised an error",
        "Fix the script or its arguments, and run `hostprep job restart`.",
    ),
    _tried_again(
        "missing-package",
        "stop",
        "a package is missing, or its version does not suit the others",
        "Correct the job's `requirements`.",
    ),
    _tried_again(
        "bad-data",
        "stop",
        "the data cannot be read or batched",
        "Find the file or row that the error names, and mend or remove it.",
    ),
    _tried_again(
        "build-failed",
        "stop",
        "an extension or kernel could not be compiled",
        "The compiler's error is above it in the log. Check that nvcc's CUDA version is torch's and that "
        "nvcc supports this gcc.",
    ),
    _tried_again(
        "gpu-kernel-error",
        "stop",
        "a GPU kernel has failed",
        "Run with CUDA_LAUNCH_BLOCKING=1 to find the operation, and try another version of its library. If "
        "it keeps to one GPU, run `hostprep "
        "doctor`.",
    ),
    _tried_again(
        "crashed",
        "stop",
        "a process has crashed in native code",
        "PYTHONFAULTHANDLER=1 shows where. Reinstall that library in a version built for this torch.",
    ),
    _tried_again(
        "damaged-checkpoint",
        "retry",
        "a checkpoint is damaged or incomplete",
        "Resume from the one before it; hostprep's runtime does that by itself. If it is a downloaded model, "
        "delete it and download it again.",
    ),
    _tried_again(
        "gpu-library",
        "retry",
        "CUDA, ROCm or one of their libraries has raised an error of no known kind",
        "If it comes again, check that the driver, the CUDA version and torch suit each other, and run "
        "`hostprep doctor`.",
    ),
    _tried_again(
        "worker-died",
        "retry",
        "a worker process has died",
        "Lack of memory (RAM or /dev/shm) is the usual reason: use fewer workers.",
    ),
    _tried_again(
        "exception",
        "retry",
        "the script raised an error of no known kind",
        "One that comes twice at the same point is a bug.",
    ),
    Cause(
        "hub-unreachable",
        "retry",
        "the hub did not answer",
        "Try again; if it keeps happening, check the network and proxy, or download beforehand and set "
        "HF_HUB_OFFLINE=1.",
    ),
    Cause(
        "service-unreachable",
        "retry",
        "a network service did not answer",
        "Try again; if it keeps happening, check the network, DNS and proxy.",
    ),
    Cause(
        "scheduler",
        "retry",
        "Slurm or Kubernetes has ended the job",
        "Submit it again, and resume from its last checkpoint.",
    ),
    Cause("killed", "retry", "it was ended by a signal", "The system's log may say who sent it."),
    Cause(
        "hang",
        "retry",
        "it made no progress before its deadline",
        "The ranks' stacks follow in the log. If it was only slow, raise the job's `deadlines`.",
    ),
    Cause(
        "collective-timeout",
        "retry",
        "a rank timed out waiting for the others",
        "Look at the other ranks' logs for one that died, or that skipped a collective (uneven batches, a "
        "save on rank 0 alone). If one prepares data or saves for long, raise the timeout (ddp_timeout). If "
        "the very first collective hangs, try NCCL_P2P_DISABLE=1.",
    ),
    Cause(
        "nccl-error",
        "retry",
        "NCCL has failed without saying why",
        "Run with NCCL_DEBUG=INFO and read its first WARN. Usual reasons are the network interface "
        "(NCCL_SOCKET_IFNAME), a small /dev/shm, peer access (NCCL_P2P_DISABLE=1) and a GPU out of memory.",
    ),
    Cause(
        "peer-lost",
        "retry",
        "another rank went away",
        "The cause is in that rank's log. If it left none, look for the OOM killer on its node.",
    ),
]
# No log shows these: the supervisor or the runtime finds them itself.
OBSERVED = [
    Cause("supervisor-killed", "retry", "the supervisor was killed", "Look for the OOM killer in its log."),
    Cause("machine-down", "retry", "the machine went down", "`journalctl --boot=-1` may say why."),
    Cause("shutdown", "retry", "the machine shut down", "It goes on at the next boot."),
    Cause("peer", "retry", "another node ended its attempt or fell silent", "See that node's status."),
    Cause("queued", "retry", "it waits for its turn, after `job start --queue`", "It starts by itself."),
    Cause("spare", "retry", "the host is a spare, and waits for a rank", "It takes one by itself."),
    Cause("signalled", "retry", "a rank or another node was told to stop", "All ranks saved first."),
    Cause("volume", "retry", "a volume is not mounted or does not answer", "The job waits for it."),
    Cause("unhealthy", "repair", "a health check fails", "Run `hostprep doctor`."),
    Cause("unkillable", "repair", "a process cannot be killed", "See dmesg, and reboot."),
    Cause("copy-unreachable", "repair", "the copies cannot be read", "Check checkpoints.copy_to."),
    Cause("no-checkpoint", "stop", "the checkpoints are gone or damaged", "Mount or restore them."),
    Cause(
        "settings-changed",
        "stop",
        "its checkpoint has other settings",
        "Use --accept-changes or --from-step 0.",
    ),
    Cause("another-run", "stop", "the checkpoints are another run's", "Give it a folder of its own."),
    Cause(
        "cannot-resume", "stop", "a relaunch could overwrite its files", "Add `resume: self` if it is safe."
    ),
    Cause("has-finished", "stop", "a launch would overwrite its results", "--from-step 0 begins a new run."),
    Cause("unfinished", "retry", "the script exited before training had ended", "Its error is in the log."),
    Cause("taken", "stop", "another job has its GPUs or its folder", "Stop that one, or give it others."),
    Cause("refused", "stop", "it cannot run as it is set up", "The reason says what to change."),
]
UNKNOWN = _tried_again("unknown", "retry", "no known cause shows in the log", "Read the log's last lines.")
BY_NAME = {cause.name: cause for cause in (*LOGGED, *OBSERVED, UNKNOWN)}

# What a node sees of a failure on another.
SYMPTOMS = (
    "peer",
    "peer-lost",
    "collective-timeout",
    "nccl-error",
    "hang",
    "peers-unreachable",
    "infiniband",
    "unknown",
)
