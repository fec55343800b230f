"""Jobs that wait for their turn, with no controller running."""

import pytest

from tests.e2e.jobs import state_of, wait_for_phase, write_job
from tests.e2e.operator import findings
from tests.lab import wait_until
from tests.stand_ins.gpu_node import give_gpus, set_gpus

pytestmark = pytest.mark.lab

# A trial goes on until it is told to end.
TRIAL = (
    "echo $HOSTPREP_JOB >> /var/tmp/order; until test -e /var/tmp/end-$HOSTPREP_JOB; do sleep 0.1; done; "
    "echo $LR > $HOSTPREP_OUTPUT_DIR/result"
)


def launches(node, count):
    def noted():
        return node.run("cat /var/tmp/order", check=False).stdout.split()

    wait_until(lambda: len(noted()) >= count, 60, f"launch {count}")
    return noted()


def wait_behind(node, name, reason):
    wait_until(lambda: reason in state_of(node, name)["reason"], 60, f"{name}: {reason}")


def finish(name, *nodes):
    for node in nodes:
        node.run(f"touch /var/tmp/end-{name}")
    for node in nodes:
        wait_for_phase(node, name, "finished")


def test_three_trials_run_one_after_another_through_a_reboot(operator, node):
    give_gpus(node, 2)
    write_job(operator, "sweep", "ignore_checks: [all]", TRIAL)
    # Neither in the order of their names, nor in its reverse.
    rates = {"mid": "3e-4", "low": "0.00010", "top": "1e-3"}
    for name, rate in rates.items():
        said = operator.run(f"job start sweep/job.yaml --queue --name {name} --set env.LR={rate}").stdout
    assert "top on node1: queued" in said
    assert "behind job low" in said
    assert "job low is queued for GPU 0, 1" in operator.run("job start sweep/job.yaml", status=1).said
    assert findings(operator.hosts("doctor", status=None)["node1"])["jobs.failed"]["status"] == "pass"

    node.reboot()
    assert launches(node, 2) == ["mid", "mid"]
    operator.run("job restart sweep/job.yaml --name mid --set env.LR=3e-4")
    assert launches(node, 3) == ["mid"] * 3
    assert "--set env.LR=3e-4, which" in operator.run("job restart sweep/job.yaml --name mid", status=2).said
    finish("mid", node)
    (ended,) = operator.hosts("job status mid")["node1"]["jobs"]
    assert launches(node, 4)[3:] == ["low"]
    node.power_off()
    node.power_on()
    assert launches(node, 5)[3:] == ["low", "low"]
    finish("low", node)
    finish("top", node)

    assert launches(node, 6)[5:] == ["top"]
    assert {name: node.run(f"cat /data/runs/{name}/result").stdout.strip() for name in rates} == rates
    assert operator.hosts("job status mid")["node1"]["jobs"][0]["ended"] == ended["ended"]
    assert "set         env.LR=0.00010" in operator.run("job status low").stdout
    last = state_of(node, "top")
    assert (last["restarts"], last["failures_in_a_row"]) == (0, 0)
    assert last["wall_seconds"] < state_of(node, "mid")["wall_seconds"]


@pytest.mark.full
def test_a_trial_waits_for_a_process_on_its_gpu_and_for_none_on_another(operator, node):
    give_gpus(node, 2)
    set_gpus(node, [0], pid=1, mebibytes=20000)
    write_job(operator, "sweep", "ignore_checks: [all]", TRIAL)
    for gpu in (0, 1):
        operator.run(f"job start sweep/job.yaml --queue --name on{gpu} --set env.CUDA_VISIBLE_DEVICES={gpu}")
    assert launches(node, 1) == ["on1"]
    wait_behind(node, "on0", "systemd (pid 1) is using GPU 0")
    set_gpus(node, [0], mebibytes=300)
    assert launches(node, 2) == ["on1", "on0"]


@pytest.mark.full
def test_jobs_on_two_nodes_take_turns_with_one_port_and_a_stopped_one_leaves_the_queue(lab, operator):
    first, second = nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    write_job(operator, "sweep", script=TRIAL)
    for name, count in {"a": 1, "b": 1, "both": 2, "dropped": 2, "again": 2}.items():
        operator.run(f"job start sweep/job.yaml --queue --name {name} --set nodes={count}")
    assert (launches(first, 1), launches(second, 1)) == (["a"], ["b"])

    finish("b", second)
    wait_behind(second, "both", "its turn has come here, but not on node1")
    operator.run("job stop dropped")
    finish("a", first)
    assert (launches(first, 2), launches(second, 2)) == (["a", "both"], ["b", "both"])
    first.reboot()
    assert (launches(first, 3)[2:], launches(second, 3)[2:]) == (["both"], ["both"])
    finish("both", *nodes)
    finish("again", *nodes)
    assert launches(first, 4)[3:] == launches(second, 4)[3:] == ["again"]


@pytest.mark.full
def test_two_jobs_never_each_keep_a_node_that_the_other_waits_for(lab, operator):
    first, second = nodes = [lab.container(name, preinstalled=True) for name in ("node1", "node2")]
    operator.manage(*nodes)
    write_job(operator, "sweep", "nodes: 2", TRIAL)
    for name in ("early", "late"):
        operator.run(f"job start sweep/job.yaml --queue --name {name}")
    launches(second, 1)
    # The later one gets the first node, and then the earlier one is back there.
    first.run("systemctl stop hostprep-job@early")
    wait_behind(first, "late", "not on node2")
    first.run("systemctl start hostprep-job@early")

    assert launches(first, 2) == launches(second, 2) == ["early", "early"]
    finish("early", *nodes)
    finish("late", *nodes)
    assert state_of(first, "late")["restarts"] == 0
