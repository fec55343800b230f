"""Spares and `job replace` on the controller, through the in-process transport."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.errors import HostprepError, InputError, UnreachableError
from hostprep.jobs import control
from hostprep.jobs.fetching import fetch
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.file.stored import restored, stored
from hostprep.jobs.launch.spec import Placement, job_spec, with_template
from hostprep.node.checks.metrics import _of_job
from hostprep.node.jobs import outputs
from hostprep.node.jobs.status import status
from hostprep.protocol.assignment import FILE_NAME, Assignment, placed
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.paths import JobPaths
from hostprep.protocol.queue import shown_state
from tests.stand_ins.fleet import StandInFleet, pretend_to_chown, statuses

PAIR = "nodes: 2\nspares: [node3]\n"
OWN = "resume: {checkpoints: out/ckpt.pt, args: [--resume]}\n"
DEMO = JobPaths("demo")
EXAMPLES = sorted(
    path for path in Path(__file__).parents[2].glob("examples/**/*.yaml") if "name:" in path.read_text()
)


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(outputs, "_as_user_of", lambda machine, name, work: work())
    pretend_to_chown(monkeypatch)
    return StandInFleet(tmp_path, 5)


def start(fleet, text, command="start", **options):
    fleet.write_job(f"resume: self\n{text}")
    return fleet.start(command, **options)


def start_script(fleet, text):
    (fleet.folder / "job/train.py").write_text("from transformers import Trainer\nTrainer().train()\n")
    (fleet.folder / "job/job.yaml").write_text(f"name: demo\nscript: train.py\npython: /opt/venv\n{text}")
    return fleet.start()


def step_in(fleet, old, new, on):
    """As the supervisors on those hosts would have it."""
    spec = JobSpec.loads(fleet[new].text(DEMO.spec), "")
    made = {"time": 5, "old": old, "new": new, "rank": spec.hosts.index(old), "reason": "it was gone"}
    for host in on:
        fleet[host].put({f"{DEMO.state_dir}/{FILE_NAME}": Assignment.of(spec, None).after([made]).dumps()})


def lineup(fleet, host):
    spec = fleet[host].spec("demo")
    return spec["hosts"], spec["spares"]


def said(reports):
    return "\n".join(f"{note.kind}: {note.reason}" for report in reports.values() for note in report.notes)


def test_a_spare_gets_the_job_and_its_key_and_is_never_taken_for_a_node(fleet):
    start(fleet, "nodes: 2\nspares: [node1]")
    assert lineup(fleet, "node1") == (["node2", "node3"], ["node1"])
    assert len({fleet[host].text(DEMO.peer_key) for host in ("node1", "node2", "node3")}) == 1
    assert statuses(fleet.start()) == dict.fromkeys(("node2", "node3", "node1"), "unchanged")
    with fleet.command("job fetch") as now:
        assert list(control.of_nodes(now, "demo")) == ["node2", "node3"]


@pytest.mark.parametrize(
    "keys",
    [
        "script: train.py\nargs: ['1000000000000000', address-0-1]",
        "script: train.py\nlauncher: torchrun\ndeepspeed: zero3",
        "script: train.py\nsetup: [make]\naccelerate: later.yaml",
        "command: [sh, -c, 'echo $DSTACK_NODES_IPS']\ndstack_env: true",
    ],
)
def test_a_host_works_out_the_launch_that_the_controller_would_have_given_it(tmp_path, keys):
    (tmp_path / "train.py").touch()
    (tmp_path / "job.yaml").write_text(f"name: demo\nnodes: 3\npython: /opt/venv\n{keys}")
    job, addresses = load_job(tmp_path / "job.yaml"), {name: f"10.0.0.{ord(name)}" for name in "abcd"}

    def place(hosts, host):
        own = [addresses[name] for name in hosts]
        return Placement(
            list(hosts), max(hosts.find(host), 0), own[0], [], "python", "/w", "/o", "/s", addresses=own
        )

    for host, hosts in (("d", "dbc"), ("d", "abd"), ("b", "dbc"), ("a", "dac")):
        spec = replace(job_spec(job, place("abc", host)), host=host, spares=["d"], addresses=addresses)
        moved = placed(with_template(spec, job, place("abc", host)), Assignment("", 1, list(hosts)))
        wanted = job_spec(job, place(hosts, host))
        for name in ("command", "env", "files", "setup", "hosts", "rank"):
            assert getattr(moved, name) == getattr(wanted, name)


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_job_that_is_stored_comes_back_the_same(path):
    job = load_job(path)
    again = restored(json.loads(json.dumps(stored(job))), job.folder)
    place = Placement(["a"] * job.settings.nodes, 0, "10.0.0.1", [], "python", "/w", "/o", "/s")
    assert (again.settings, again.requirements) == (job.settings, job.requirements)
    if job.settings.deepspeed != "auto":
        assert job_spec(again, place) == job_spec(job, place)


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (PAIR + "deepspeed: zero3", "error: no spare could go on with it"),
        ("spares: [node2]", "error: no spare could go on with it"),
        (PAIR + "runtime: false", "error: a spare could not go on with it, since hostprep cannot resume it"),
        (PAIR + "env: {MASTER_ADDR: head}", "error: a spare changes MASTER_ADDR"),
        (PAIR + OWN, "warning: the loss of its first node is not covered, since /data/jobs/demo/out is"),
        (PAIR + OWN, "chosen: node3 takes over when a node other than node1 is gone"),
        (
            PAIR + OWN + "deepspeed: zero3\ncheckpoints: {copy_to: 's3://b/r'}",
            "warning: a spare gets only its own",
        ),
        ("nodes: 2\nhosts: [node1, node2]\nspares: [node2]", "warning: it has no spare"),
        (PAIR, "warning: its checkpoints are neither shared nor copied"),
        (
            PAIR + "deepspeed: zero3\ncheckpoints: {copy_to: 's3://b/r'}",
            "chosen: node3 takes over when a node is",
        ),
        ("nodes: 2\nspares: [node3, node4]", "warning: node4 will take over only at `hostprep job replace`"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_start_says_which_losses_are_covered_or_refuses(fleet, text, told):
    assert told in said(start_script(fleet, text))
    assert bool(fleet.states()) is not told.startswith("error")


def test_the_loss_of_the_node_that_serves_the_shared_folder_is_not_covered(fleet):
    fleet.configure("storage: {shared: {mount: /shared, server: node1}}")
    for node in fleet.nodes.values():
        node.put({"/shared/runs/.keep": ""})
    told = said(start_script(fleet, PAIR))
    assert "the loss of node1 is not covered, since it serves /shared" in told
    assert "node3 takes over when a node other than node1 is gone for 15 min" in told


def test_a_grace_that_is_too_short_is_refused(fleet):
    with pytest.raises(InputError, match="at least 10s"):
        start(fleet, PAIR + "deadlines: {replace: 2}")


def test_a_spare_that_cannot_be_one_does_not_hold_the_job_back(fleet):
    start(fleet, "nodes: 2\nspares: [node4]")
    fleet["node3"].path("/opt/venv/bin/python").unlink()
    fleet["node4"].is_up = False
    told = said(start(fleet, "nodes: 2\nspares: [node3, node4]", "restart"))
    assert "warning: it cannot be a spare: there is no /opt/venv" in told
    assert "it starts without the spare node4" in told
    assert fleet.states() == {"node1": "running", "node2": "running"}


def test_a_spare_that_was_away_joins_the_running_job_unless_its_files_have_changed(fleet):
    start(fleet, PAIR)
    fleet["node3"].is_up = False
    start(fleet, PAIR, "restart")
    fleet["node3"].is_up = True
    (extra := fleet.folder / "job/extra.py").touch()
    fleet.start()
    assert "node3" not in fleet.states()
    extra.unlink()
    fleet.start()
    first, spare = (fleet[host].spec("demo") for host in ("node1", "node3"))
    assert (spare["deployment"], spare["spares_port"]) == (first["deployment"], first["spares_port"])
    assert first["addresses"]["node3"] == "10.0.0.3"
    assert fleet["node3"].text(DEMO.peer_key) == fleet["node1"].text(DEMO.peer_key)
    assert fleet["node1"].events == ["start demo", "stop demo", "start demo"]


@pytest.mark.parametrize("hosts", ["", "hosts: [node1, node2]"])
def test_the_latest_assignment_counts_and_outlasts_restarts(fleet, hosts):
    start(fleet, PAIR + hosts)
    step_in(fleet, "node1", "node3", on=["node2", "node3"])
    assert "have changed" not in said(fleet.start())
    for _ in range(2):
        fleet.start("restart")
        assert lineup(fleet, "node1") == lineup(fleet, "node3") == (["node3", "node2"], ["node1"])
    job = status(fleet["node3"], "demo")
    assert (job["rank"], job["replacements"][0]["old"]) == (0, "node1")

    fleet.listed.remove("node1")
    start(fleet, PAIR, "restart")
    assert lineup(fleet, "node3") == (["node3", "node2"], [])


def test_a_spare_that_the_file_no_longer_names_loses_the_job(fleet):
    start(fleet, PAIR)
    start(fleet, "nodes: 2", "restart")
    assert fleet.states() == {"node1": "running", "node2": "running"}


def test_two_jobs_can_have_one_spare(fleet):
    start(fleet, "nodes: 2\nspares: [node5]")
    fleet.write_job("resume: self\nnodes: 2\nspares: [node5]", name="other")
    fleet.start()
    assert fleet["node5"].spec("other")["hosts"] == ["node3", "node4"]
    assert [fleet["node5"].spec(name)["spares_port"] for name in ("demo", "other")] == [31500, 31501]


def test_the_metrics_tell_who_was_replaced_and_what_is_left(fleet):
    start(fleet, PAIR)
    step_in(fleet, "node1", "node3", on=["node2"])
    fleet["node2"].set_state("demo", "running", spares=[{"host": "node1", "problem": "it does not answer"}])
    samples = {
        name: (labels, value) for name, labels, value in _of_job("demo", status(fleet["node2"], "demo"))
    }
    assert [samples[f"hostprep_job_{name}"][1] for name in ("spares", "spares_ready", "replacements")] == [
        1,
        0,
        1,
    ]
    labels = {"name": "demo", "old": "node1", "new": "node3", "reason": "it was gone"}
    assert samples["hostprep_job_replaced_timestamp_seconds"] == (labels, 5)


def test_replace_takes_the_job_as_it_was_deployed_and_a_restart_keeps_the_new_node(fleet, monkeypatch):
    monkeypatch.setenv("TOKEN", "at the start")
    start(fleet, "nodes: 2\nhosts: [node1, node2]\nsecrets: [TOKEN]", sets=["env.LR=3"])
    monkeypatch.setenv("TOKEN", "now")
    (fleet.folder / "job/job.yaml").rename(fleet.folder / "job.yaml")
    fleet["node1"].is_up = False
    assert statuses(fleet.replace("node1", "node4")) == {"node4": "changed", "node2": "changed"}
    spec = fleet["node4"].spec("demo")
    assert (spec["rank"], spec["env"]["MASTER_ADDR"], spec["env"]["LR"]) == (0, "10.0.0.4", "3")
    assert json.loads(fleet["node4"].text(DEMO.secrets)) == {"TOKEN": "at the start"}

    (fleet.folder / "job.yaml").rename(fleet.folder / "job/job.yaml")
    for host in ("node2", "node4"):
        fleet[host].set_state("demo", "running", assignments=["env.LR=3"])
    assert "have changed" not in said(fleet.start(sets=["env.LR=3"]))
    fleet.start("restart", sets=["env.LR=3"])
    assert lineup(fleet, "node4") == (["node4", "node2"], [])


def test_replace_stops_a_node_that_answers_and_prefers_a_ready_spare(fleet):
    start(fleet, "nodes: 2\nspares: [node5]")
    fleet["node5"].set_state("demo", "waiting", cause="spare")
    fleet["node5"].active.add(DEMO.unit)
    fleet.replace("node2")
    assert (lineup(fleet, "node5"), fleet["node2"].events[-1]) == ((["node1", "node5"], []), "stop demo")
    assert fleet.states() == {"node1": "running", "node5": "running"}


@pytest.mark.parametrize(
    ("old", "new", "down", "error", "told"),
    [
        ("node4", "node5", "", InputError, "node4 has no rank in job demo"),
        ("node1", "node2", "", InputError, "node2 already has a rank"),
        ("node1", "nod4", "", InputError, "nod4 is not in the inventory"),
        ("node1", "node4 node5", "", InputError, "as many hosts"),
        ("node1", "node4", "node4", UnreachableError, "no answer from node4"),
        ("node1", "node4", "node1 node2", UnreachableError, "no answer from node2 either"),
        ("node1", "node4", "node1 node3", UnreachableError, "together they may be running the job"),
        ("node1", "", "node1", InputError, "needs 1 host, and has none to take"),
        ("node1", "node4", "node1 node2 node3", UnreachableError, "no host that answers has job demo"),
    ],
)
def test_replace_refuses_before_it_stops_anything(fleet, old, new, down, error, told):
    start(fleet, PAIR)
    for host in down.split():
        fleet[host].is_up = False
    with pytest.raises(error, match=told):
        fleet.replace(old, new)
    assert not any("stop demo" in node.events for node in fleet.nodes.values())


@pytest.mark.parametrize("text", ["", "nodes: 2\ndeepspeed: zero3"])
def test_replace_does_not_leave_the_only_checkpoint_behind(fleet, text):
    start_script(fleet, text)
    for host in fleet.states():
        fleet[host].set_state("demo", "running", checkpoint="/data/checkpoint-8", is_folder_shared=False)
    with pytest.raises(InputError, match="only node1 has what job demo would go on from"):
        fleet.replace("node1", "node4")


def test_replace_does_not_pass_on_code_that_was_changed_on_the_node(fleet):
    start(fleet, "nodes: 2")
    fleet["node2"].path(DEMO.code).write_bytes(b"other")
    with pytest.raises(HostprepError, match="could not be got from node2 as it was"):
        fleet.replace("node1", "node4")


def test_a_start_names_replace_for_a_silent_node_and_follows_a_new_address(fleet):
    start(fleet, "nodes: 2")
    for host in ("node1", "node2"):
        fleet[host].set_state("demo", "waiting", cause="peer", reason="waiting")
        fleet[host].active.add(DEMO.unit)
    fleet["node1"].sections["addresses"] = [{"interface": "eth0", "address": "10.0.0.99/24"}]
    fleet.start()
    assert fleet["node2"].spec("demo")["env"]["MASTER_ADDR"] == "10.0.0.99"

    fleet["node1"].is_up = False
    (note,) = (it for it in fleet.start("restart")["node2"].notes if "may be running" in it.reason)
    assert "`hostprep job replace demo node1`" in note.remedy


def test_the_hosts_of_the_file_get_the_ranks_although_its_spares_name_them_too(fleet):
    start(fleet, "nodes: 2\nhosts: [node4, node5]\nspares: [all]")
    assert lineup(fleet, "node4") == (["node4", "node5"], ["node1", "node2", "node3"])


def test_a_host_that_has_stepped_in_can_be_renamed(fleet):
    start(fleet, PAIR)
    step_in(fleet, "node1", "node3", on=["node1", "node2", "node3"])
    fleet.nodes["gpu3"], fleet.listed[2] = fleet["node3"], "gpu3"
    start(fleet, "nodes: 2\nspares: [gpu3]", "restart")
    assert lineup(fleet, "node2") == (["gpu3", "node2"], ["node1"])


@pytest.mark.parametrize("phase", ["running", "waiting"])
def test_a_node_that_has_yet_to_hear_of_its_replacement_shows_as_a_spare(fleet, phase):
    start(fleet, PAIR)
    step_in(fleet, "node1", "node3", on=["node2", "node3"])
    fleet["node1"].set_state("demo", phase, cause="peer", reason="waiting for node2", remedy="Replace it.")
    fleet["node1"].active.add(DEMO.unit)
    with fleet.command("job status") as now:
        job = control.statuses(now, "demo")["node1"]["demo"]
    assert (job["is_spare"], shown_state(job), job["remedy"]) == (True, "spare", "")


def test_a_stop_tells_of_hosts_that_can_go_on_without_it(fleet):
    start(fleet, PAIR)
    fleet["node1"].is_up = False
    assert control.may_go_on(fleet.stop(), "demo") == []
    fleet["node3"].is_up = False
    assert control.may_go_on(fleet.stop(), "demo") == ["node1", "node3"]


def as_spare(node, **of_nodes):
    told = {"heard": [], "checkpoint": None, "copied_step": None} | of_nodes
    node.set_state("demo", "waiting", cause="spare", of_nodes=told)
    node.active.add(DEMO.unit)


def test_replace_refuses_while_the_spare_hears_the_nodes_that_seem_gone(fleet):
    start(fleet, PAIR)
    as_spare(fleet["node3"], heard=["node1", "node2"])
    fleet["node1"].is_up = fleet["node2"].is_up = False
    with pytest.raises(UnreachableError, match="still at work on node1, node2"):
        fleet.replace("node1 node2", "node3 node4")
    as_spare(fleet["node3"])
    fleet.replace("node1 node2", "node3 node4")
    assert lineup(fleet, "node4") == (["node3", "node4"], [])


def test_replace_does_not_begin_again_a_run_whose_checkpoint_only_the_spare_knows_of(fleet):
    start_script(fleet, "spares: [node2]\ncheckpoints: {copy_to: 's3://b/r'}")
    fleet["node1"].is_up = False
    as_spare(fleet["node2"], checkpoint="/data/runs/demo/checkpoint-8")
    with pytest.raises(InputError, match=r"only node1 has .* /data/runs/demo/checkpoint-8"):
        fleet.replace("node1")
    as_spare(fleet["node2"], checkpoint="/data/runs/demo/checkpoint-8", copied_step=4)
    assert statuses(fleet.replace("node1")) == {"node2": "changed"}


def test_replace_looks_at_where_a_scripts_own_checkpoint_lies(fleet):
    start_script(fleet, f"nodes: 2\n{OWN}")
    told = {"checkpoint": "/data/jobs/demo/out/.hostprep-checkpoints/a/checkpoint-8", "resume": "option"}
    fleet["node1"].set_state("demo", "running", is_folder_shared=False, **told)
    with pytest.raises(InputError, match="only node1 has"):
        fleet.replace("node1", "node4")
    assert statuses(fleet.replace("node2", "node4")) == {"node1": "changed", "node4": "changed"}


def test_replace_does_not_leave_behind_the_weights_of_a_command_that_resumes_itself(fleet):
    start(fleet, "")
    fleet["node1"].put({"/data/runs/demo/last.pt": ""})
    with pytest.raises(InputError, match=r"only node1 has .*/last.pt"):
        fleet.replace("node1", "node4")


def test_a_step_of_a_scripts_own_that_the_new_first_node_lacks_is_refused_before_the_stop(fleet):
    start_script(fleet, PAIR + OWN)
    step_in(fleet, "node1", "node3", on=["node1", "node2", "node3"])
    store = "/data/jobs/demo/out/.hostprep-checkpoints/a"
    for host, steps in {"node3": [8], "node2": [4, 8]}.items():
        fleet[host].put({f"{store}/checkpoint-{step}/ckpt.pt": "" for step in steps})
        fleet[host].set_state("demo", "running", folders=[store], resume="option")
    with pytest.raises(InputError, match="no checkpoint of step 4"):
        fleet.start("restart", from_step=4)
    assert not any("stop demo" in node.events for node in fleet.nodes.values())
    assert {*statuses(fleet.start("restart", from_step=8)).values()} == {"changed"}


@pytest.mark.parametrize("held", [None, 4, 8], ids=["none", "one that it was once sent", "a part"])
def test_replace_does_not_go_back_from_what_a_dead_first_node_had_saved(fleet, held):
    start_script(fleet, f"nodes: 2\n{OWN}")
    store = "/data/jobs/demo/out/.hostprep-checkpoints/a"
    told = {"checkpoint": held and f"{store}/checkpoint-{held}", "folders": [store], "resume": "option"}
    fleet["node2"].set_state("demo", "running", is_folder_shared=False, first_nodes_step=8, **told)
    fleet["node1"].is_up = False
    with pytest.raises(InputError, match=r"only node1 has .*/checkpoint-8") as refusal:
        fleet.replace("node1", "node4")
    assert ("an older checkpoint" in refusal.value.remedy) is bool(held)


@pytest.mark.parametrize("hosts", ["", "hosts: [node1, node2]"])
@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_job_that_was_removed_goes_on_where_it_ran_last(fleet, hosts, is_by_hand):
    start(fleet, PAIR + hosts)
    if is_by_hand:
        fleet.replace("node1", "node3")
    else:
        step_in(fleet, "node1", "node3", on=["node2", "node3"])
    fleet.stop(remove=True)
    fleet.start()
    assert lineup(fleet, "node2") == (["node3", "node2"], [] if is_by_hand else ["node1"])


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_replaced_node_that_missed_the_removal_does_not_stand_for_the_finished_job(fleet, tmp_path, nodes):
    start(fleet, f"nodes: {nodes}\nspares: [node3]\noutput_dir: /data/out")
    fleet["node1"].is_up = False
    if nodes == 1:
        fleet.replace("node1", "node3")
    else:
        step_in(fleet, "node1", "node3", on=["node2", "node3"])
    for host in ("node3", "node2")[:nodes]:
        fleet[host].set_state("demo", "finished")
    fleet.stop(remove=True)
    fleet["node1"].is_up = True
    if nodes == 1:
        fleet["node1"].set_state("demo", "failed", cause="taken")

    with fleet.command("job fetch") as now:
        (told,) = control.removal_missed(now, control.statuses(now, None))
        assert told.startswith("Job demo has been removed from its nodes, but not from node1.")
        with pytest.raises(InputError, match="is older on node1"):
            fetch(now, "demo", tmp_path / "fetched", None)
    starts = [node.events.count("start demo") for node in fleet.nodes.values()]
    assert "held: it has finished on node3" in said(fleet.start())
    assert [node.events.count("start demo") for node in fleet.nodes.values()] == starts
