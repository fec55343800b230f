"""What hostprep reads from the driver. The card is taken to be sound, so any alarm is a false one."""

import json
import subprocess

import pytest

from tests.models.toys import LLAMA_8B

pytestmark = pytest.mark.gpu


@pytest.fixture
def sizes(is_rehearsal):
    """Of each card's memory in MiB, by another witness than hostprep."""
    if is_rehearsal:
        return [81920, 81920]
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    return list(map(int, subprocess.check_output(query).split()))


def findings(done):
    (host,) = json.loads(done.stdout)["hosts"]
    return {finding["id"]: finding for finding in host["findings"]}


def test_doctor_reads_the_card_through_nvml(hostprep, nvml, sizes, is_rehearsal, record_property):
    found = findings(hostprep("doctor", "--json", status=None, env=nvml))
    of_gpus = {name: finding for name, finding in found.items() if name.startswith(("gpu.", "stack."))}
    for name, finding in found.items():
        if finding["status"] != "skip" and (name in of_gpus or finding["status"] == "fail"):
            evidence = [] if finding["status"] == "pass" else finding["evidence"][:3]
            record_property(name, "; ".join([finding["status"], finding["summary"], *evidence]))
    assert {found[f"gpu.{name}"]["status"] for name in ("driver", "responds", "temperature")} == {"pass"}
    assert found["gpu.count"]["summary"].startswith(f"NVML sees {len(sizes)} ")
    assert [name for name, finding in of_gpus.items() if finding["status"] == "fail"] == []
    if not is_rehearsal:  # the stand-in's library has no version in its name
        assert found["stack.versions"]["status"] == "pass"


@pytest.mark.usefixtures("card_only")
@pytest.mark.parametrize("flags", ["-q", "-q -x"])
def test_nvidia_smi_and_nvml_tell_the_same(hostprep, flags):
    printed = subprocess.check_output(["nvidia-smi", *flags.split()])
    (hostprep.folder / "sent").write_bytes(printed)
    print("\n".join(printed.decode().splitlines()[:40]))
    live = findings(hostprep("doctor", "--json", status=None))
    sent = findings(hostprep("doctor", "--json", "--from", "sent", status=None))
    assert sent.pop("capture.complete")["status"] == "pass"
    # Either may see what the other cannot, as in a container.
    judged = [name for name in sent if not {sent[name]["status"], live[name]["status"]} & {"skip", "unknown"}]
    assert "gpu.temperature" in judged
    assert [(sent[name], live[name]) for name in judged if sent[name]["status"] != live[name]["status"]] == []


def test_top_reads_the_card_through_nvml(hostprep, nvml, sizes, record_property):
    (host,) = json.loads(hostprep("top", "--json", env=nvml).stdout)["hosts"]
    record_property("top", json.dumps(gpu := host["gpus"][0]))
    assert (host["problems"], len(host["gpus"])) == ([], len(sizes))
    assert gpu["memory_total"] / 2**20 == pytest.approx(sizes[0], rel=0.02)
    assert [name for name in ("load", "temperature", "power", "throttling") if gpu[name] is None] == []


def test_fit_finds_the_cards_memory(hostprep, nvml, sizes):
    (hostprep.folder / "config.json").write_text(json.dumps(LLAMA_8B))
    done = hostprep("model", "fit", ".", "--local", "--json", status=None, env=nvml)
    assert json.loads(done.stdout)["hardware"]["gpu_memory"] / 2**20 == pytest.approx(sizes[0], rel=0.02)


def test_the_preflight_lets_a_job_start_and_start_again(new_job, nvml):
    job, fails_once = new_job(), "echo on $HOSTPREP_DEVICE; test -e tried || { touch tried; kill -9 $$; }"
    run = job.run(nvml, command=["sh", "-c", fails_once], ignore_checks=[], resume="self")
    run.wait_until(lambda: job.state and job.state.phase in ("waiting", "finished", "failed"))
    assert (job.state.phase, job.state.restarts) == ("finished", 1), job.state.reason
    assert run.wait().output.count("on gpu\n") == 2
