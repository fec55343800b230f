"""Free nodes and the queue's order, through the in-process transport. tests/e2e/test_queue.py runs them."""

import pytest

from hostprep.errors import InputError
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


def test_a_node_with_somebody_elses_process_on_a_gpu_is_not_free(fleet, gpus):
    process = {"pid": 7, "name": "python", "only_draws": False, "job": None, "container": None}
    fleet["node1"].sections["gpu_processes"] = [process]
    fleet["node2"].sections["gpu_processes"] = [process | {"name": "Xorg"}]
    assert hosts_of(fleet, "a", queue=True) == ["node2"]


def test_a_restart_keeps_its_turn_only_for_what_it_had(fleet, gpus):
    fleet.listed = ["node1", "node2"]
    for name, (host, gpu) in {"a": ("node1", 0), "b": ("node1", 1), "c": ("node2", 0)}.items():
        fleet.start(name=name, queue=True, sets=[f"hosts={host}", f"env.CUDA_VISIBLE_DEVICES={gpu}"])

    def restart(*sets, queue=False):
        return fleet.start("restart", name="a", sets=sets, queue=queue, accept_changes=True)

    assert reasons(restart("hosts=node1")["node1"], "error") == ["job b has GPU 1"]
    wider = ("nodes=2", "env.CUDA_VISIBLE_DEVICES=0")
    (note,) = (note for note in restart(*wider)["node2"].notes if note.kind == "error")
    assert (note.reason, "job restart --queue" in note.remedy) == ("job c has GPU 0", True)
    assert fleet.states("a") == {"node1": "running"}
    restart(*wider, queue=True)
    assert ahead_of(fleet["node2"], "a") == "c"


def test_a_restart_that_was_killed_can_be_repeated(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    hosts_of(fleet, *"ab", queue=True)
    node.set_state("b", "running", is_queued=True)
    fleet.stop("a")
    queue.hold(node, "a", queue.RESTART_SECONDS)

    assert fleet.start("restart", name="a")["node1"].status == "changed"
    assert (ahead_of(node, "a"), ahead_of(node, "b")) == (None, "a")


def test_a_trial_does_not_lose_what_it_was_set_to(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    fleet.start(name="a", sets=["env.LR=2"])
    node.set_state("a", "running", assignments=["env.LR=2"])

    with pytest.raises(InputError, match=r"started with --set env\.LR=2, which this command leaves out"):
        fleet.start("restart", name="a", sets=["env.LRX=1"])
    with pytest.raises(InputError, match=r"job a is running, and was started with --set env\.LR=2"):
        fleet.start(name="a", sets=["env.LR=22"], queue=True)
    assert not fleet.start(name="a", sets=["env.LR=2"])["node1"].made
    with pytest.raises(InputError, match="which this command leaves out"):
        fleet.start(name="a")
    fleet.write_job("retries: 9")
    (note,) = (it for it in fleet.start(name="a", sets=["env.LR=2"])["node1"].notes if it.kind == "held")
    assert "job restart JOBFILE --name a --set env.LR=2`" in note.remedy
    assert fleet.start("restart", name="a", sets=["env={LR: 3}"])["node1"].made


def test_a_trial_is_not_put_beside_a_mount_point(fleet, gpus):
    fleet.listed, node = ["node1"], fleet["node1"]
    fleet.write_job("output_dir: /mnt/big")
    node.put({"/etc/fstab": "/dev/sdz /mnt/big ext4 nofail\n"})
    assert reasons(fleet.start(name="a")["node1"], "error") == [
        "/mnt/big.trials/a would not be on the volume of /mnt/big"
    ]
