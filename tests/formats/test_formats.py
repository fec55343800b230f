"""What each release has stored still opens. The samples are from real runs, and are never edited."""

import json
from pathlib import Path

import pytest

from hostprep.bench.results_file import read_run
from hostprep.errors import HostprepError, RefusalError
from hostprep.fleet.saved import read_snapshot
from hostprep.node.supervisor import supervise
from hostprep.node.supervisor.folder_claim import read_claim
from hostprep.node.system import scratch
from hostprep.node.writer import applied, journal, steps
from hostprep.node.writer.ledger import Ledger
from hostprep.protocol import paths
from hostprep.protocol.assignment import Assignment
from hostprep.protocol.host_plan import HostPlan
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState
from hostprep.protocol.manifest import FILE_NAME, read_manifest
from hostprep.protocol.results_record import ResultsRecord
from hostprep.runtime.adapters.lightning import layout as lightning

V1 = Path(__file__).with_name("v1")
LIMITS = "/etc/security/limits.d/90-hostprep.conf"


def plan_in(path):
    return HostPlan.from_json(json.loads(path.read_bytes()))


def hosts_in(path):
    spec = JobSpec.loads((V1 / "job.json").read_bytes(), "")
    spec.hosts, spec.spares = ["node1", "node2"], ["node3"]
    spec.deployment = json.loads(path.read_bytes())["deployment"]
    return Assignment.of(spec, path.read_bytes()).hosts


# By sample: where it lies, what is read from it, and what that is.
FORMATS = {
    "journal.jsonl": (
        f"{paths.JOURNAL}/00000001_a.jsonl",
        lambda machine, _: [(run["outcome"], len(run["entries"])) for run in journal.runs(machine)],
        [("done", 11)],
    ),
    "ledger.json": (
        paths.LEDGER,
        lambda machine, _: Ledger.load(machine).owned["directory:/data/runs"]["written"],
        {"mode": "0755", "owner": "trainer", "group": "trainer"},
    ),
    "applied.json": (paths.APPLIED, lambda machine, _: applied.load(machine)["controllers"], ["10.77.1.1"]),
    "scratch.json": (
        paths.SCRATCH,
        lambda machine, _: [disk["serial"] for disk in scratch.load(machine)["volume"]["disks"]],
        ["lab1", "lab2"],
    ),
    "snapshot.json": ("/node1.json", lambda _, path: read_snapshot(path)["host"]["name"], "node1"),
    "plan.json": ("/hosts/node1.json", lambda _, path: plan_in(path).names("file")[0], LIMITS),
    "job.json": (
        "/job.json",
        lambda _, path: JobSpec.loads(path.read_bytes(), "").output_dir,
        "/data/runs/demo",
    ),
    "state.json": (
        "/state.json",
        lambda _, path: JobState.loads(path.read_bytes(), "").checkpoint,
        "/data/runs/demo/checkpoint-4",
    ),
    FILE_NAME: (f"/checkpoint-4/{FILE_NAME}", lambda _, path: len(read_manifest(path.parent).files), 8),
    lightning.STATE: (
        f"/checkpoint-4/{lightning.STATE}",
        lambda _, path: lightning.read_state(path.parent)["files"],
        ["hostprep-rank-0.pt", "model.ckpt"],
    ),
    "hostprep-results.json": (
        "/hostprep-results.json",
        lambda _, path: ResultsRecord.loads(path.read_bytes(), "").files["final/model.safetensors"]["size"],
        7,
    ),
    "hosts.json": ("/.hostprep-calm.hosts", lambda _, path: read_claim(path)["hosts"], ["node1", "node2"]),
    "assignment.json": ("/assignment.json", lambda _, path: hosts_in(path), ["node3", "node2"]),
    "bench.json": ("/bench.json", lambda _, path: list(read_run(path)["node1"]["values"]), ["matmul"]),
}


def newer(sample):
    return (V1 / sample).read_text().replace('"version": 1', '"version": 2')


@pytest.mark.parametrize("sample", FORMATS)
def test_version_1_opens(machine, sample):
    place, read, expected = FORMATS[sample]
    machine.put({place: (V1 / sample).read_text()})
    assert read(machine, machine.path(place)) == expected


@pytest.mark.parametrize("sample", FORMATS)
def test_a_newer_version_is_refused_by_name(machine, sample):
    place, read, _ = FORMATS[sample]
    machine.put({place: newer(sample)})
    with pytest.raises((HostprepError, RefusalError), match="format version 2") as refusal:
        read(machine, machine.path(place))
    assert "Upgrade hostprep" in f"{refusal.value} {getattr(refusal.value, 'remedy', '')}"
    assert machine.path(place).read_text() == newer(sample)


@pytest.mark.parametrize("sample", ["journal.jsonl", "ledger.json"])
def test_the_writer_changes_nothing_on_a_node_that_a_newer_release_has_written_to(machine, sample):
    machine.put({FORMATS[sample][0]: newer(sample)})
    plan = plan_in(V1 / "plan.json")
    machine.put({"/etc/machine-id": plan.machine_id})
    with pytest.raises(HostprepError, match="format version 2"):
        steps.perform(machine, plan, "begin", b"")
    assert machine.path(FORMATS[sample][0]).read_text() == newer(sample)
    assert not machine.exists(LIMITS)


def test_the_supervisor_leaves_a_newer_state_as_it_is(tmp_path):
    (tmp_path / "state.json").write_text(newer("state.json"))
    spec = JobSpec.loads(
        (V1 / "job.json").read_text().replace("/var/lib/hostprep/jobs/demo/state", str(tmp_path)), ""
    )
    with pytest.raises(HostprepError, match="format version 2"):
        supervise(spec, "start")
    assert (tmp_path / "state.json").read_text() == newer("state.json")


def test_the_snapshot_is_judged_and_planned_from_and_nothing_in_it_is_nonsense(hostprep):
    (judged,) = json.loads(hostprep("doctor", "--json", "--from", V1 / "snapshot.json").stdout)["hosts"]
    statuses = {finding["id"]: finding["status"] for finding in judged["findings"]}
    assert (statuses["disk.space"], statuses["jobs.failed"], statuses["kernel.xid"]) == (
        "pass",
        "pass",
        "unknown",
    )
    assert not any("no sense" in finding["summary"] for finding in judged["findings"])

    planned = hostprep("plan", "--json", "--only=training", "--from", V1 / "snapshot.json")
    assert json.loads(planned.stdout)["hosts"][0]["status"] == "unchanged"
