"""Free nodes and the queue's order, through the in-process transport. tests/e2e/test_queue.py runs them."""

import pytest

from hostprep.node.jobs import queue
from hostprep.protocol.paths import JobPaths
from tests.stand_ins.fleet import reasons


def give_gpus(node, model="H100", count=2):
    gpus = [{"name": model, "uuid": f"GPU-{at}abc", "address": None, "capability": 9} for at in range(count)]
    node.sections["nvml"] = {"fault": None, "driver": "580.65.06", "gpus": gpus}


@pytest.fixture
def gpus(fleet):
    for node in fleet.nodes.values():
        give_gpus(node)
    fleet.write_job()


def hosts_of(fleet, *names, **options):
    return [host for name in names for host in fleet.start(name=name, **options)]


def ahead_of(node, name):
    return queue.job_ahead(node, name, queue.entry_of(node, name))


def test_new_jobs_take_the_free_nodes_and_then_the_shortest_queues(fleet, gpus):
    assert hosts_of(fleet, *"abc") == ["node1", "node2", "node3"]
    assert reasons(fleet.start(name="d")["node1"], "error") == ["job a has GPU 0, 1"]
    assert hosts_of(fleet, *"def", queue=True) == ["node1", "node2", "node3"]
    fleet.stop("a")
    fleet.stop("e")
    assert hosts_of(fleet, "a", queue=True) == ["node1"]


def test_a_free_node_that_is_not_like_the_first_is_not_preferred(fleet, gpus):
    del fleet["node2"].sections["nvml"]
    give_gpus(fleet["node3"], "T4")
    assert hosts_of(fleet, *"ab", queue=True) == ["node1", "node1"]
    give_gpus(fleet["node3"])
    fleet["node3"].path("/opt/venv/bin/python").unlink()
    assert hosts_of(fleet, "c", queue=True) == ["node1"]


def test_a_node_is_free_for_a_job_whose_gpus_are(fleet, gpus):
    for name, gpu in {"a": "0", "b": "GPU-1abc", "c": "1"}.items():
        fleet.write_job(f"env: {{CUDA_VISIBLE_DEVICES: '{gpu}'}}")
        assert hosts_of(fleet, name) == ["node2" if name == "c" else "node1"]


def test_a_job_waits_where_its_output_folder_already_is(fleet, gpus):
    fleet["node1"].put({"/data/runs/b/checkpoint-9/weights": ""})
    assert hosts_of(fleet, *"ab", queue=True) == ["node1", "node1"]


def test_named_hosts_are_taken_as_they_stand(fleet, gpus):
    fleet.write_job("hosts: [node2, node3]")
    assert hosts_of(fleet, *"ab", queue=True) == ["node2", "node2"]


def test_the_order_is_that_of_the_starts_and_a_restart_keeps_its_turn(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    hosts_of(fleet, "z")
    hosts_of(fleet, *"yx", queue=True)
    for name in "yx":
        node.set_state(name, "running", is_queued=True)
    assert [ahead_of(node, name) for name in "yx"] == ["z", "y"]

    meanwhile = []
    node.after_step = lambda step: meanwhile.append(ahead_of(node, "y"))
    assert fleet.start("restart", name="z")["node1"].status == "changed"
    assert set(meanwhile) == {"z"}
    node.after_step = lambda step: None
    fleet.start("restart", name="y", queue=True)
    assert [ahead_of(node, name) for name in "xy"] == ["z", "x"]
    fleet.stop("z")
    assert ahead_of(node, "x") is None


def test_a_restart_that_fails_lets_the_queue_go_on(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    hosts_of(fleet, *"ab", queue=True)
    node.set_state("b", "running", is_queued=True)

    def interrupt(step):
        raise KeyboardInterrupt

    node.after_step = interrupt
    with pytest.raises(KeyboardInterrupt):
        fleet.start("restart", name="a")
    assert ahead_of(node, "b") is None


def test_a_job_that_an_earlier_release_started_is_waited_for(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    hosts_of(fleet, "old")
    node.put({JobPaths("old").unit_file: "[Service]\n"})
    hosts_of(fleet, "new", queue=True)
    assert ahead_of(node, "new") == "old"
