"""Why a training run died, read from its last output."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from hostprep.protocol.job_options import Action

LINES_READ = 2000
_MOST_EVIDENCE = 3
_LONGEST_EVIDENCE = 300
_DOCTOR = "Run `hostprep doctor`; if a reboot does not clear it, ask your provider for another node."


@dataclass(frozen=True)
class Cause:
    name: str
    action: Action
    summary: str
    remedy: str
    signs: tuple[str, ...] = ()  # patterns, each for one line
    evidence: list[str] = field(default_factory=list)


def _logged(name: str, action: Action, summary: str, remedy: str, *signs: str) -> Cause:
    return Cause(name, action, summary, remedy, signs)


# The first that fits wins, so causes come before the symptoms that they bring about on other ranks.
CAUSES = [
    _logged(
        "driver-mismatch",
        "repair",
        "the driver's libraries do not match its loaded module",
        "Reboot, or run `hostprep apply --reboot`.",
        r"Driver/library version mismatch",
        r"NVRM: API mismatch",
        r"Error 803\b",
        r"unsupported display driver",
    ),
    _logged(
        "fabric-manager",
        "repair",
        "the NVSwitch fabric is not up",
        "`hostprep apply` installs and starts Fabric Manager at the driver's version.",
        r"[Ee]rror 802\b",
        r"system not yet initialized",
        r"cudaErrorSystemNotReady",
    ),
    _logged(
        "gpu-memory-fault",
        "repair",
        "a GPU's memory has an uncorrectable error",
        _DOCTOR,
        r"uncorrectable ECC error",
        r"cudaErrorECCUncorrectable",
        r"NVRM: Xid \S+ (48|64|94|95|140)\b",
    ),
    _logged(
        "gpu-lost",
        "repair",
        "a GPU has hung or dropped out",
        _DOCTOR,
        r"fallen off the bus|GPU is lost|Unable to determine the device handle",
        r"NVRM: Xid \S+ (62|74|79|119|120)\b|uncorrectable NVLink error",
        r"amdgpu.*(GPU reset|is hung|ring \S+ timeout)|HW Exception by GPU",
    ),
    _logged(
        "no-gpu",
        "repair",
        "CUDA finds no usable GPU",
        "Run `hostprep doctor`.",
        r"Found no NVIDIA driver|No (CUDA|HIP) GPUs are available",
        r"CUDA unknown error|no CUDA-capable device",
    ),
    _logged(
        "wrong-build",
        "stop",
        "this build of torch does not suit the GPU or its driver",
        "Install a build for this GPU's architecture and the driver's CUDA version.",
        r"no kernel image is available",
        r"is not compatible with the current PyTorch",
        r"driver .*(too old|is insufficient)",
    ),
    _logged(
        "no-cuda-toolkit",
        "repair",
        "there is no CUDA toolkit that DeepSpeed can compile with",
        "Set driver.cuda_toolkit to torch's CUDA version, and run `hostprep apply`.",
        r"MissingCUDAException|CUDAMismatchException",
        r"CUDA_HOME (does not exist|environment variable is not set)",
    ),
    _logged(
        "shared-memory",
        "repair",
        "/dev/shm is too small",
        "Enlarge or empty it. In Docker, pass --shm-size or --ipc=host.",
        r"Error while (creating|attaching to) shared memory",
        r"(insufficient|out of) shared memory",
        r"unable to \w+ .*</torch_",
    ),
    _logged(
        "memlock",
        "repair",
        "RDMA may not lock enough memory",
        "Make memlock unlimited: `hostprep apply` does, as does Docker's --ulimit memlock=-1.",
        r"ibv_(reg_mr|create_cq|create_qp)\w* failed.*Cannot allocate memory",
        r"RLIMIT_MEMLOCK",
    ),
    _logged(
        "disk-full",
        "repair",
        "a disk is full",
        "Free space where the checkpoints and HF_HOME are, or lower save_total_limit.",
        r"No space left on device|Disk quota exceeded",
        r"PytorchStreamWriter failed|unexpected pos \d+ vs \d+",
    ),
    _logged(
        "gpu-out-of-memory",
        "stop",
        "the GPU ran out of memory",
        "Lower the batch size or sequence length, use gradient checkpointing, or take a higher ZeRO stage.",
        r"(CUDA|HIP)( error:| failure \d+)? '?out of memory",
        r"CUBLAS_STATUS_ALLOC_FAILED",
    ),
    _logged(
        "host-out-of-memory",
        "stop",
        "the node ran out of memory",
        "Offload less to the CPU, or use fewer data loader workers.",
        r"Out of memory: Killed process|oom-kill:",
        r"DefaultCPUAllocator: (can't allocate|not enough)|\bMemoryError\b",
        r"exits with return code = -9|DataLoader worker .* signal: Killed",
    ),
    _logged(
        "port-in-use",
        "repair",
        "the port where the ranks meet is taken",
        "End what holds it (`ss -ltnp`), or give the job another `port`.",
        r"EADDRINUSE|[Aa]ddress already in use",
    ),
    _logged(
        "world-size-changed",
        "stop",
        "the checkpoint was saved by another number of ranks",
        "Resume on as many as saved it. With all its shards in one folder, hostprep's runtime converts it.",
        r"checkpoint being loaded used a DP world size",
    ),
    _logged(
        "hub-access",
        "stop",
        "the hub has no such model or data set, or refuses it to this job",
        "Check the name, accept its terms, and list HF_TOKEN in the job's `secrets`.",
        r"GatedRepoError|gated repo|(Repository|Revision|Dataset)NotFoundError",
        r"40[13] Client Error|is not a valid model identifier",
    ),
    _logged(
        "diverged",
        "stop",
        "the loss has diverged",
        "Lower the learning rate or use bf16 in place of fp16, and go back with `job restart --from-step`.",
        r"loss scale already at minimum",
        r"(?i)\bloss (is|became) (nan|inf|not finite)",
        r"'loss': '?(nan|inf)\b",
    ),
    _logged(
        "damaged-checkpoint",
        "retry",
        "a checkpoint could not be read",
        "Resume from the one before it; hostprep's runtime does that by itself.",
        r"PytorchStreamReader failed|Error while deserializing header",
        r"No such file.*checkpoint-\d+|Can't find a valid checkpoint",
    ),
    _logged(
        "infiniband",
        "repair",
        "the nodes' RDMA adapters do not reach each other",
        "Check the links with `ibstat`, and that NCCL_IB_HCA names only adapters on one fabric.",
        r"NET/IB ?: Got (completion|async)",
        r"ibv_modify_qp failed",
    ),
    _logged(
        "peers-unreachable",
        "repair",
        "the nodes cannot connect to each other",
        "A firewall or the wrong interface is the usual reason; `hostprep apply` sets both.",
        r"NCCL WARN.*(No route to host|Network is unreachable|Connection timed out)",
        r"NCCL WARN.*no socket interface",
    ),
    _logged(
        "hub-unreachable",
        "retry",
        "the hub did not answer",
        "Try again; if it keeps happening, download beforehand.",
        r"(429|50[0-4]) (Client|Server) Error",
        r"couldn't connect to '?https://huggingface|Error.*huggingface\.co.*(timed out|Max retries)",
    ),
    _logged(
        "script-error",
        "stop",
        "the script raised an error",
        "Fix the script or its arguments, and run `hostprep job restart`.",
        r"\b(Type|Value|Key|Index|Name|Attribute|Import|ModuleNotFound|FileNotFound|Syntax|Indentation"
        r"|Assertion|ZeroDivision|UnboundLocal|NotImplemented)Error\b(:|$)",
        r": error: (unrecognized arguments|argument |the following arguments)",
        r"device-side assert triggered|RuntimeError: .*(shape|size of tensor|same device|dtype|mat1)",
    ),
    _logged(
        "hang",
        "retry",
        "it made no progress before its deadline",
        "The ranks' stacks follow in the log. If it was only slow, raise the job's `deadlines`.",
        r"hostprep: it hung",
    ),
    _logged(
        "collective-timeout",
        "retry",
        "a rank waited too long for the others",
        "Look at the other nodes' logs. If one rank prepares data for long, raise ddp_timeout.",
        r"collective operation timeout|Timed out waiting \d+ms",
        r"DistStoreError|RendezvousTimeoutError",
    ),
    _logged(
        "killed",
        "retry",
        "it was ended by a signal",
        "SIGHUP comes from a closed terminal. For SIGKILL, look for the OOM killer in `sudo dmesg`.",
        r"SignalException|closing signal SIGHUP",
        # Only the first failure: the launcher's summary also lists the ranks that were ended after it.
        r"failed \(exitcode: -(1|9|15)\)|<Signals\.SIG(KILL|TERM)",
    ),
    _logged(
        "exception",
        "retry",
        "the script raised an error of no known kind",
        "Its traceback is in the log.",
        # Neither the launcher's own, nor one that a lost peer brings about.
        r"^(?!.*(ChildFailed|CalledProcess|Dist\w+Error|BrokenPipe|Connection|gloo|NCCL|nccl))"
        r"(\[rank\d+\]: )?[\w.]*(Error|Exception): ",
    ),
    _logged(
        "peer-lost",
        "retry",
        "another rank went away",
        "The cause is in that rank's log.",
        r"Connection (closed|reset) by (remote )?peer",
        r"remote process exited|ncclRemoteError|DistNetworkError",
    ),
]
# No log shows these: the supervisor or the runtime finds them itself.
OBSERVED = [
    Cause("supervisor-killed", "retry", "the supervisor was killed", "Look for the OOM killer in its log."),
    Cause("machine-down", "retry", "the machine went down", "`journalctl --boot=-1` may say why."),
    Cause("shutdown", "retry", "the machine shut down", "It goes on at the next boot."),
    Cause("peer", "retry", "another node ended its attempt or fell silent", "See that node's status."),
    Cause("signalled", "retry", "a rank or another node was told to stop", "All ranks saved first."),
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
UNKNOWN = Cause("unknown", "retry", "no known cause shows in the log", "Read the log's last lines.")
BY_NAME = {cause.name: cause for cause in (*CAUSES, *OBSERVED, UNKNOWN)}

# What a node sees of a failure on another.
SYMPTOMS = ("peer", "peer-lost", "collective-timeout", "hang", "peers-unreachable", "infiniband", "unknown")

# What a library got over by itself, and hostprep's own words about an earlier attempt.
_BESIDE_THE_POINT = re.compile(r"Retrying|\bhostprep: (?!it hung)")
_IN_A_TRACEBACK = re.compile(r"Traceback \(most|(^|: )  +\S")
_VERDICT = re.compile(r"\bhostprep: .* \[cause: ([\w-]+)\]$")


def explain(lines: Sequence[str]) -> Cause:
    # The supervisor has also seen the exit status, the ranks' heartbeats and the kernel's log.
    if lines and (verdict := _VERDICT.search(lines[-1])) and verdict[1] in BY_NAME.keys() - {UNKNOWN.name}:
        return _with_evidence(BY_NAME[verdict[1]], [lines[-1]])
    said = [line.strip() for line in _heeded(lines) if line.strip() and not _BESIDE_THE_POINT.search(line)]
    for cause in CAUSES:
        signs = [re.compile(sign) for sign in cause.signs]
        if found := [line for line in said if any(sign.search(line) for sign in signs)]:
            return _with_evidence(cause, list(dict.fromkeys(found))[:_MOST_EVIDENCE])
    return _with_evidence(UNKNOWN, said[-_MOST_EVIDENCE:])


def _heeded(lines: Sequence[str]) -> Iterator[str]:
    """Without the tracebacks that Python prints and ignores, as it does for a destructor or at its exit."""
    is_ignored = False
    for line in lines:
        if "Exception ignored" in line or not is_ignored:
            is_ignored = "Exception ignored" in line
        elif not _IN_A_TRACEBACK.search(line):
            is_ignored = False
            continue  # its last line
        if not is_ignored:
            yield line


def _with_evidence(cause: Cause, lines: list[str]) -> Cause:
    return replace(cause, evidence=[line[:_LONGEST_EVIDENCE] for line in lines])
