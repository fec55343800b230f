"""Outputs on a disk that the provider erases are pointed out: in the plan, at a job's start and by doctor."""

import pytest

from hostprep.jobs.file.loading import load_job
from hostprep.jobs.targets import foreground
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import run_checks
from hostprep.protocol.job_spec import Start
from hostprep.protocol.snapshot import ProbeRequest
from hostprep.provision.planner import PARTS, plan_host
from tests.provision.plans import notes, wanted
from tests.stand_ins.fleet import reasons
from tests.stand_ins.images import aws, azure, dgx, gcp, lambda_stack, runpod
from tests.stand_ins.images.image import Disk, lay_out_disks, link

STORE = "/opt/dlami/nvme"
OVERLAY = ("/", "overlay", "overlay")
VOLUME = ("/workspace", "xfs", "/dev/md0")


@pytest.fixture(autouse=True)
def outside_any_provider(monkeypatch):
    monkeypatch.delenv("RUNPOD_POD_ID", raising=False)
    monkeypatch.delenv("VAST_CONTAINERLABEL", raising=False)


def give_disks(machine, image, *more_mounts):
    lay_out_disks(machine, image.disks, [*image.mounts, *more_mounts])
    for path, target in image.links.items():
        link(machine, path, target)


def warning(machine, training=""):
    plan = machine.plan("training.user", f"training: {{{training}}}")
    return next((note for note in plan.notes if note.subject == "outputs"), None)


@pytest.mark.parametrize(
    ("image", "root", "said"),
    [
        (aws.EFA, STORE, "the instance store, which AWS erases"),
        (aws.EFA, "/data", None),
        (aws.EFA, f"{STORE}2", None),
        (azure.HPC, "/mnt", "the resource disk, which Azure erases"),
        (azure.HPC, "/data", None),
        (gcp.A3_ULTRA, "/mnt/localssd/me", "a local SSD, which GCP erases"),
        (gcp.A3_ULTRA, "/data", None),
        (lambda_stack.ON_DEMAND, "/data", "they belong on /lambda/nfs/work"),
        (lambda_stack.ON_DEMAND, "/lambda/nfs/work", None),
        (runpod.POD, "/data", "RunPod erases when the pod stops; they belong on /workspace"),
        (runpod.POD, "/workspace", None),
        (dgx.H100, "/raid", None),
    ],
)
def test_the_plan_says_when_outputs_are_on_a_disk_that_does_not_last(machine, image, root, said):
    give_disks(machine, image)
    note = warning(machine, f"root: {root}")
    assert note is None if said is None else said in note.reason and "training.runs_dir" in note.remedy


def test_a_disk_is_known_by_its_model_wherever_it_is_mounted(machine):
    give_disks(machine, azure.HPC, ("/data", "xfs", "/dev/nvme3n1"))
    assert "a local NVMe disk, which Azure erases" in warning(machine).reason


def test_a_link_to_such_a_disk_is_followed(machine):
    give_disks(machine, aws.EFA)
    machine.put({f"{STORE}/.keep": ""})
    link(machine, "/data", STORE)
    assert "instance store" in warning(machine).reason


def test_a_disk_or_a_jobs_volume_that_does_not_answer_hides_nothing(machine):
    give_disks(machine, aws.EFA)
    machine.path("/sys/block/nvme1n1/device/model").unlink()
    machine.put({"/sys/block/nvme1n1/device/model/unreadable": ""})
    host = machine.host(f"training: {{root: {STORE}}}")
    host.snapshot.sections["job_losses"] = {"error": "the jobs' file systems did not answer within 5 s"}
    plan = plan_host(host, [part for part in PARTS if part.name == "training.user"])
    assert "instance store" in notes(plan, "warning")["outputs"]
    assert f"{STORE}/runs" in wanted(plan, "directory")
    assert checkpoints(host.snapshot).status == "unknown"


def test_data_sets_and_caches_may_be_there(machine):
    give_disks(machine, aws.EFA)
    assert warning(machine, f"root: {STORE}, runs_dir: /data/runs") is None


@pytest.mark.parametrize(("level", "is_lost"), [("raid0", True), ("raid1", False)])
def test_an_array_lasts_only_if_it_is_mirrored_onto_a_disk_that_does(machine, level, is_lost):
    disks = [*aws.EFA.disks[:2], Disk("md0", below=("nvme0n1p1", "nvme1n1"))]
    lay_out_disks(machine, disks, [("/", "ext4", "/dev/md0")])
    machine.put({"/sys/block/md0/md/level": level})
    assert bool(warning(machine)) == is_lost


@pytest.mark.parametrize(
    ("sign", "mounts", "reason", "place"),
    [
        ("/etc/rp_environment", [OVERLAY], "RunPod erases", "a disk that lasts"),
        ("/etc/rp_environment", [OVERLAY, VOLUME], "RunPod erases", "/workspace/runs"),
        ("/root/.vast_containerlabel", [OVERLAY], "Vast erases", "a disk that lasts"),
        ("/root/.vast_containerlabel", [OVERLAY, VOLUME], "Vast erases", "/workspace/runs"),
        ("/.dockerenv", [OVERLAY, VOLUME], "erased with the container", "/workspace/runs"),
    ],
)
def test_a_containers_workspace_lasts_only_if_it_is_a_volume(machine, sign, mounts, reason, place):
    machine.put({sign: ""})
    lay_out_disks(machine, [], mounts)
    assert reason in warning(machine).reason
    assert f"training.runs_dir to {place}," in warning(machine).remedy
    assert (warning(machine, "root: /workspace") is None) == (VOLUME in mounts)


def test_no_owner_is_asked_of_runpods_volume(machine):
    give_disks(machine, runpod.POD)
    plan = machine.plan("training.user", "training: {runs_dir: /workspace/runs}")
    assert set(wanted(plan, "directory")) == {"/data/datasets", "/data/huggingface"}
    assert "keeps no owners" in notes(plan, "not_applicable")["/workspace/runs"]


def test_an_unused_disk_that_a_stop_erases_is_offered_for_data_sets_alone(machine):
    give_disks(machine, azure.HPC)
    (note,) = machine.plan("storage.mounts").notes
    assert "`storage: {scratch: {mount: /data/datasets}}`" in note.remedy
    assert note.remedy.endswith("A stop erases it, so keep checkpoints elsewhere.")
    assert machine.plan("storage.mounts", "training: {data_dir: /mnt/datasets}").notes == []


def test_a_snapshot_that_an_earlier_release_saved_is_still_judged(machine):
    give_disks(machine, aws.EFA)
    host = machine.host(f"training: {{root: {STORE}}}")
    for name in ("ephemeral", "job_losses", "login_only_settings"):
        del host.snapshot.sections[name]
    plan = plan_host(host, [part for part in PARTS if part.topic in ("training", "storage")])
    assert [note for note in plan.notes if note.is_failure] == []
    assert checkpoints(host.snapshot).status == "pass"


def checkpoints(snapshot):
    return run_checks(snapshot, CheckPolicy(runs_dir="/data/runs"), ["disk.checkpoints"])["disk.checkpoints"]


@pytest.mark.parametrize(
    ("copy_to", "is_lost"),
    [(None, True), ("/data/copies", False), ("remote:b", False)],
)
def test_a_job_is_warned_at_its_start_and_by_doctor_unless_its_copies_last(fleet, copy_to, is_lost):
    node, fleet.listed = fleet["node1"], ["node1"]
    give_disks(node, aws.EFA)
    fleet.configure(training=f"root: {STORE}")
    fleet.write_job(f"checkpoints: {{copy_to: '{copy_to}'}}" if copy_to else "")
    said = f"{STORE}/runs/demo is on the instance store, which AWS erases when the instance stops"

    assert (said in reasons(fleet.start()["node1"], "warning")) == is_lost
    assert fleet.states() == {"node1": "running"}
    verdict = checkpoints(node.snapshot(ProbeRequest()))
    assert (verdict.status, f"job demo: {said}" in verdict.evidence) == (
        "warn" if is_lost else "pass",
        is_lost,
    )
    assert bool(warning(node, f"root: {STORE}")) == is_lost


def test_a_copy_on_the_outputs_file_system_is_refused_before_the_job_is_stopped(fleet):
    node, fleet.listed = fleet["node1"], ["node1"]
    give_disks(node, aws.EFA)
    fleet.configure(training=f"root: {STORE}")
    fleet.write_job()
    fleet.start()
    fleet.write_job(f"checkpoints: {{copy_to: {STORE}/copies}}")
    (reason,) = reasons(fleet.start("restart")["node1"], "error")
    assert reason.endswith(f"{STORE}/copies and {STORE}/runs/demo are on the same file system")
    assert (fleet.states(), node.spec("demo")["copy_to"]) == ({"node1": "running"}, None)


def test_a_job_that_has_started_is_warned_and_not_moved(fleet):
    node, fleet.listed = fleet["node1"], ["node1"]
    give_disks(node, aws.EFA)
    fleet.configure(training=f"root: {STORE}")
    fleet.write_job()
    fleet.start()
    fleet.configure()
    assert any("instance store" in reason for reason in reasons(fleet.start("restart")["node1"], "warning"))
    assert node.spec("demo")["output_dir"] == f"{STORE}/runs/demo"


@pytest.mark.parametrize(("output_dir", "is_lost"), [("/root/out", True), ("/workspace/out", False)])
def test_job_run_warns_in_a_pod(fleet, machine, monkeypatch, capsys, output_dir, is_lost):
    give_disks(machine, runpod.POD)
    monkeypatch.setattr(foreground, "Machine", lambda: machine)
    monkeypatch.setattr(foreground, "become_supervisor", lambda spec, token: None)
    job = load_job(fleet.write_job(f"output_dir: {output_dir}"))
    foreground.run_here(job, Start(force=True), CheckPolicy())
    said = capsys.readouterr().err
    assert ("RunPod erases when the pod stops" in said and "under /workspace" in said) == is_lost
