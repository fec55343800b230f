"""Removing the stored samples' finished job from a stand-in node."""

import json
from pathlib import Path

import pytest

from hostprep.node.jobs import removal, status
from hostprep.protocol import paths
from hostprep.protocol.paths import JobPaths

V1 = Path(__file__).parents[2] / "formats/v1"
JOB = JobPaths("demo")
STATE = f"{JOB.state_dir}/state.json"


@pytest.fixture
def node(machine):
    samples = {JOB.spec: "job.json", STATE: "state.json", paths.LEDGER: "ledger.json"}
    machine.put({path: (V1 / name).read_text() for path, name in samples.items()})
    machine.put(
        dict.fromkeys([JOB.secrets, JOB.code, JOB.peer_key, JOB.unit_file, f"{JOB.state_dir}/home/x"], "")
    )
    machine.put({JOB.start_token: json.loads(machine.text(STATE))["start_token"]})
    return machine


def test_a_removal_keeps_only_the_state_and_the_place(node):
    removal.remove(node, "demo")

    assert (node.names(JOB.folder), node.names(JOB.state_dir)) == (["removed.json", "state"], ["state.json"])
    assert (status.statuses(node), node.exists(JOB.unit_file)) == ({}, False)
    removed = removal.removed_jobs(node)["demo"]
    assert (removed["has_finished"], removed["place"]["workdir"]) == (True, "/data/jobs/demo")


def test_the_place_outlives_a_description_that_a_hand_has_broken(node):
    node.put({JOB.spec: "{"})
    place = {"workdir": "/data/jobs/demo", "runs_dir": "/data/runs", "user": "trainer"}
    assert status.status(node, "demo")["place"] == place


def test_a_removal_follows_no_link_in_the_state_folder(node):
    node.put({"/data/kept/file": ""})
    node.path(f"{JOB.state_dir}/link").symlink_to(node.path("/data/kept"))
    removal.remove(node, "demo")
    assert node.names("/data/kept") == ["file"]


@pytest.mark.parametrize(("hosts", "keeps_state"), [(["node1"], False), (["node9"], True)])
def test_a_dropped_node_keeps_its_state_only_if_the_whole_job_has_moved(node, hosts, keeps_state):
    node.put(
        {JOB.spec: json.dumps(json.loads(node.text(JOB.spec)) | {"hosts": ["node1", "node2"], "rank": 1})}
    )

    removal.leave(node, "demo", hosts, "later")

    assert node.exists(STATE) is keeps_state
    removed = removal.removed_jobs(node)["demo"]
    assert (removed["hosts"], removed["rank"], removed["deployed_by"]) == (hosts, None, "later")


def test_a_record_from_before_spares_is_of_a_job_without_replacements(node):
    removal.remove(node, "demo")
    stored = {"version": 1, "place": None, "hosts": ["node1"], "rank": 0, "deployed_by": "first"}
    node.put({JOB.removed: json.dumps(stored)})
    removed = removal.removed_jobs(node)["demo"]
    assert (removed["hosts"], removed["replacements"], removed["assignment"]) == (["node1"], [], 0)
