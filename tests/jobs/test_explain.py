import csv
import json

import pytest

from hostprep.jobs.logs import last_failure
from hostprep.node.jobs.causes import CAUSES, explain

PEER_LOST = "[rank1]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:5"
SAMPLES = {
    "driver-mismatch": "UserWarning: CUDA initialization: Error 803: system has unsupported display driver",
    "fabric-manager": "NCCL WARN Cuda failure 'system not yet initialized'",
    "gpu-memory-fault": "kernel: NVRM: Xid (PCI:0000:3b:00): 95, pid=7, Uncontained: FBHUB. RST: Yes",
    "gpu-lost": "kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.",
    "no-gpu": "RuntimeError: No CUDA GPUs are available",
    "wrong-build": "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "no-cuda-toolkit": "OSError: CUDA_HOME environment variable is not set.",
    "shared-memory": "RuntimeError: unable to write to file </torch_41_7>: No space left on device (28)",
    "memlock": "NCCL WARN Call to ibv_create_cq failed with error Cannot allocate memory",
    "disk-full": "SafetensorError: Error while serializing: I/O error: No space left on device",
    "gpu-out-of-memory": "torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB.",
    "host-out-of-memory": "kernel: Out of memory: Killed process 4180 (python) total-vm:91kB",
    "port-in-use": "OSError: [Errno 98] Address already in use",
    "world-size-changed": "The checkpoint being loaded used a DP world size of 8",
    "hub-access": "OSError: org/typo is not a local folder and is not a valid model identifier",
    "diverged": "Exception: Current loss scale already at minimum - cannot decrease scale anymore.",
    "damaged-checkpoint": "FileNotFoundError: [Errno 2] No such file: 'out/checkpoint-40/trainer_state.json'",
    "infiniband": "NCCL WARN Call to ibv_modify_qp failed with error Connection timed out",
    "peers-unreachable": "NCCL WARN Connect to 10.0.0.1<4> failed : Network is unreachable",
    "hub-unreachable": "HfHubHTTPError: 503 Server Error: Service Unavailable",
    "script-error": "[rank0]: KeyError: 'labels'",
    "hang": "node1: hostprep: it hung in a step for 1800 s (deadlines.step); its ranks:",
    "collective-timeout": "RuntimeError: Timed out waiting 1800000ms for recv operation to complete",
    "killed": "E1225 api.py:1002] failed (exitcode: -9) local_rank: 1 (pid: 7)",
    "exception": "[rank0]: RuntimeError: something new",
    "peer-lost": PEER_LOST,
}


@pytest.mark.parametrize("cause", [cause.name for cause in CAUSES])
def test_a_cause_is_found_behind_the_symptoms_on_other_ranks(cause):
    found = explain([SAMPLES[cause], PEER_LOST, "  exitcode  : -15 (pid: 7)"])
    assert (found.name, found.evidence[0]) == (cause, SAMPLES[cause])


def test_what_a_library_got_over_is_not_the_cause():
    lines = ["HTTP Error 503 Server Error thrown while requesting HEAD. Retrying in 1s", "NameError: x"]
    assert explain(lines).name == "script-error"


def test_an_exception_that_python_ignores_is_not_the_cause():
    ignored = [
        "Exception ignored in: <function f>",
        "Traceback (most recent call last):",
        '  File "a.py"',
        "    x",
        "AssertionError: no",
    ]
    for prefix in ("", "[rank1]: "):
        lines = [prefix + line for line in ignored]
        assert explain([*lines, SAMPLES["collective-timeout"], *lines]).name == "collective-timeout"


def test_in_its_own_log_the_supervisors_verdict_stands(tmp_path):
    verdict = "node1: hostprep: demo failed: the loss has not been finite in steps 9 to 14. [cause: diverged]"
    (tmp_path / "log").write_text(f"{PEER_LOST}\n{verdict}\n")
    found = explain(last_failure(tmp_path / "log"))
    assert (found.name, found.action, found.evidence) == ("diverged", "stop", [verdict])


def test_real_failures_get_their_listed_action(captures):
    with (captures / "failures/index.tsv").open() as index:
        expected = {row["file"]: row["action"] for row in csv.DictReader(index, delimiter="\t")}
    assert expected
    assert {name: explain(last_failure(captures / "failures" / name)).action for name in expected} == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_only_the_last_failed_attempt_counts(hostprep, encoding):
    log = [
        SAMPLES["gpu-out-of-memory"],
        "hostprep: attempt failed because ...",
        f"\x1b[31m{SAMPLES['disk-full']}",
    ]
    text = "\r\n".join([*log, "hostprep: attempt failed because ...", "step 40, loss 0.3"])
    (hostprep.folder / "job.log").write_text(text, encoding=encoding)
    found = json.loads(hostprep("job", "explain", "job.log", "--json").stdout)
    assert (found["cause"], found["action"], found["evidence"]) == (
        "disk-full",
        "repair",
        [SAMPLES["disk-full"]],
    )


def test_a_log_without_a_known_cause_says_so(hostprep):
    (hostprep.folder / "job.log").write_bytes(b"all was well\n\xff\n")
    assert "no known cause" in hostprep("job", "explain", "job.log").stdout
    assert "'job.log'?" in hostprep("job", "explain", "jobs.log", status=2).stderr
