"""Where a job's folders go among volumes, through the in-process transport."""

import json
import shutil
from dataclasses import replace

import pytest

from hostprep.jobs.fetching import fetch
from hostprep.node.jobs import outputs as outputs_module
from hostprep.protocol import paths
from hostprep.protocol.paths import JobPaths
from hostprep.provision.host import Part
from hostprep.provision.resources import Resource
from tests.stand_ins import fleet as fleet_module
from tests.stand_ins.fleet import reasons, statuses

ROOT = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n"
NFS = "2 1 0:50 / /shared rw - nfs4 filer:/export rw\n"
DISK = "3 1 259:0 / /data rw - xfs /dev/nvme0n1 rw\n"
SHARED = "storage: {shared: {source: 'filer:/export'}}\n"
SCRATCH = "storage: {scratch: {}}\n"


def mount(fleet, table, hosts=None):
    for host in hosts or fleet.nodes:
        fleet[host].put({"/proc/self/mountinfo": ROOT + table})
        fleet[host].path("/shared/runs").mkdir(parents=True, exist_ok=True)


def share(fleet, training=""):
    mount(fleet, NFS)
    fleet.configure(SHARED, training)


def outputs(fleet):
    return {host: fleet[host].spec("demo")["output_dir"] for host in fleet.states()}


def both(folder):
    return dict.fromkeys(["node1", "node2"], folder)


def remarks(reports):
    return [note.reason for report in reports.values() for note in report.notes]


@pytest.mark.parametrize(
    ("job", "training", "wanted"),
    [
        ("nodes: 2", "", both("/shared/runs/demo")),
        ("", "", {"node1": "/data/runs/demo"}),
        ("nodes: 2\noutput_dir: /data/mine", "", both("/data/mine")),
        ("nodes: 2", "runs_dir: /data/runs", both("/data/runs/demo")),
    ],
)
def test_a_job_on_several_nodes_saves_in_the_shared_folder_unless_told_otherwise(
    fleet, job, training, wanted
):
    share(fleet, training)
    fleet.write_job(job)
    assert remarks(fleet.start()) == []
    assert outputs(fleet) == wanted


def test_without_a_configuration_file_a_start_goes_by_what_was_applied(fleet, monkeypatch):
    mount(fleet, NFS)
    config = {"storage": {"shared": {"source": "filer:/export"}}}
    for host, node in fleet.nodes.items():
        applied = {"version": 1, "run": "1", "name": host, "config": config, "peers": {}, "controllers": []}
        node.put({paths.APPLIED: json.dumps(applied)})
    found = fleet_module.load_settings(fleet.folder / "hostprep.yaml")
    monkeypatch.setattr(fleet_module, "load_settings", lambda _: replace(found, path=None))
    fleet.write_job("nodes: 2")
    fleet.start()
    assert outputs(fleet) == both("/shared/runs/demo")


@pytest.mark.parametrize("history", ["running", "finished", "removed", "forgotten", "grown", "replaced"])
def test_a_run_from_before_the_shared_folder_stays_where_it_is(fleet, history):
    fleet.write_job("" if history == "grown" else "nodes: 2")
    fleet.start()
    for host in fleet.states():
        fleet[host].put({"/data/runs/demo/checkpoint-4/weights": "4"})
        if history == "finished":
            fleet[host].set_state("demo", "finished")
    if history in ("removed", "forgotten"):
        fleet.stop(remove=True)
    if history == "forgotten":  # as an earlier release removed it
        for host in ("node1", "node2"):
            fleet[host].path(JobPaths("demo").removed).unlink()
    if history == "replaced":
        fleet.listed.remove("node1")
    share(fleet)
    fleet.write_job("nodes: 2")
    told = remarks(fleet.start("restart"))
    assert list(outputs(fleet).values()) == ["/data/runs/demo"] * 2
    assert "it keeps its output folder /data/runs/demo (not /shared/runs/demo)" in told[0]


def test_a_shared_run_stays_there_when_it_shrinks_and_when_the_key_is_taken_away(fleet):
    share(fleet)
    fleet.write_job("nodes: 2")
    fleet.start()
    fleet.write_job()
    assert remarks(fleet.start("restart")) == ["it has left node2; what it wrote there stays on that disk"]
    assert outputs(fleet) == {"node1": "/shared/runs/demo"}
    fleet.configure()
    fleet.write_job("nodes: 2\nhosts: [node1, node3]")
    fleet.start("restart")
    assert outputs(fleet) == dict.fromkeys(["node1", "node3"], "/shared/runs/demo")


def test_a_new_node_finds_the_run_of_a_lost_one_in_the_shared_folder(fleet):
    share(fleet)
    fleet["node1"].put({"/shared/runs/demo/checkpoint-4/weights": "4"})
    fleet.write_job()
    fleet.start()
    assert outputs(fleet) == {"node1": "/shared/runs/demo"}


def test_two_jobs_on_other_nodes_do_not_share_an_output_folder(fleet):
    share(fleet)
    fleet.write_job("output_dir: /shared/out", name="first")
    fleet.start()
    fleet.write_job("output_dir: /shared/out\nhosts: [node2]")
    assert reasons(fleet.start()["node2"], "error") == ["job first on node1 is writing to /shared/out"]


def test_a_shared_result_is_fetched_although_a_node_is_lost(fleet, tmp_path, monkeypatch):
    monkeypatch.setattr(outputs_module, "_as_user_of", lambda machine, name, work: work())
    share(fleet)
    fleet.write_job("nodes: 2")
    fleet.start()
    fleet["node2"].put({"/shared/runs/demo/final/model": "weights"})
    fleet["node1"].is_up = False
    with fleet.command("job fetch") as reached:
        fetch(reached, "demo", tmp_path / "results", None)
    assert (tmp_path / "results/final/model").read_text() == "weights"


def test_no_node_starts_while_one_lacks_the_shared_folder(fleet):
    share(fleet)
    mount(fleet, "", ["node2"])
    fleet.write_job("nodes: 2")
    reason = "/shared/runs/demo belongs on /shared, where nothing is mounted"
    assert remarks(fleet.start()) == [f"{reason} on node2", reason]
    assert fleet.transport.puts == []


@pytest.mark.parametrize(
    ("files", "job", "said"),
    [
        ({"/etc/fstab": "UUID=1 /data xfs nofail 0 0\n"}, "", "/data/jobs/demo belongs on /data"),
        (
            {"/etc/fstab": "UUID=1 /data/datasets xfs noauto\n"},
            "",
            "/data/datasets belongs on /data/datasets",
        ),
        ({"/etc/fstab": "UUID=1 /opt/venv xfs nofail\n"}, "", "/opt/venv/bin/python belongs on /opt/venv"),
        (
            {"/etc/systemd/system/hf.mount": "[Mount]\nWhat=filer:/hf\nWhere=/hf\n"},
            "env: {HF_HOME: /hf/cache}",
            "/hf/cache belongs on /hf",
        ),
    ],
)
def test_a_start_is_refused_for_any_folder_that_lacks_its_volume(fleet, files, job, said):
    fleet["node1"].put(files)
    fleet.write_job(job)
    assert reasons(fleet.start()["node1"], "error") == [f"{said}, where nothing is mounted"]
    assert fleet.transport.puts == []


def test_before_the_scratch_volume_is_made_apply_holds_the_job_back_and_start_refuses(fleet):
    fleet.write_job()
    fleet.configure(SCRATCH + "jobs: [job/job.yaml]")
    reason = "/data/jobs/demo belongs on /data, where nothing is mounted"
    assert reasons(fleet.apply()["node1"], "waiting") == [reason]
    (refusal,) = fleet.start()["node1"].notes
    assert (refusal.kind, refusal.reason, "--format" in refusal.remedy) == ("error", reason, True)
    assert fleet.transport.puts == []


def test_a_job_comes_in_the_round_after_the_mount(fleet):
    node, rounds = fleet["node1"], []
    run = node.run

    def with_mount(*argv, **options):
        if argv[0] != "mount":
            return run(*argv, **options)
        rounds.append(node.exists(JobPaths("demo").folder) or node.exists("/data/jobs"))
        mount(fleet, DISK, ["node1"])
        return run("sync")

    node.run = with_mount
    mounted = Resource("mounted", "/data", "mounted", "as the scratch volume's part has it")
    part = Part("storage.volume", lambda _: True, lambda _: [mounted.key], lambda _: [mounted])
    fleet.write_job()
    fleet.configure(SCRATCH + "jobs: [job/job.yaml]")
    assert statuses(fleet.apply(parts=[part], limit=["node1"])) == {"node1": "changed"}
    assert (rounds, fleet.states()) == ([False], {"node1": "running"})


@pytest.mark.parametrize("command", ["apply", "start"])
def test_a_waiting_job_gets_its_folders_back_only_once_the_new_volume_is_mounted(fleet, command):
    node = fleet["node1"]
    again = fleet.start if command == "start" else lambda: fleet.apply("job")
    node.put({"/etc/fstab": "UUID=1 /data xfs nofail 0 0\n"})
    mount(fleet, DISK)
    fleet.write_job()
    fleet.start()
    before = node.contents("/data/jobs", "/data/runs")
    shutil.rmtree(node.path("/data"))
    node.set_state("demo", "waiting", cause="volume", reason="/data is not mounted")
    node.active.add(JobPaths("demo").unit)

    mount(fleet, "")
    assert bool(reasons(again()["node1"], "error")) == (command == "start")
    assert not node.exists("/data")

    if command == "apply":  # as for a disk that is mounted by hand
        node.put({"/etc/fstab": ""})
        assert (again()["node1"].status, node.exists("/data")) == ("unchanged", False)

    mount(fleet, DISK)
    assert again()["node1"].status == "changed"
    assert node.contents("/data/jobs", "/data/runs") == before
    assert node.events == ["start demo"]
