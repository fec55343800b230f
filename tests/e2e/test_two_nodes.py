"""A real job on two nodes under systemd, with no shared storage."""

import re
import shutil

import pytest

from hostprep.assets import STARTER
from tests.e2e.jobs import state_of, wait_for_checkpoint, wait_for_phase, weights
from tests.e2e.webdav import COPY, new_node
from tests.lab import wait_until

pytestmark = pytest.mark.lab

JOB = """
name: {name}
script: train.py
python: /opt/venv
args: [--steps, {steps}, --save_steps, 4, --pause, {pause}]
nodes: 2
retries: 1
deadlines: {{peer: 10}}
{more}
"""


def wait_for_more_steps(node):
    def sealed():
        return int(re.sub(r".*-", "", state_of(node, "pair")["checkpoint"] or "0"))

    wait_for_checkpoint(node, "pair", sealed() + 8)


def after_a_calm_run(lab, operator):
    first, second = (lab.container(name, preinstalled=True, training=True) for name in ("node1", "node2"))
    operator.manage(first, second)
    shutil.copytree(STARTER / "job", operator.folder / "job")
    operator.run("apply --only training")
    operator.write("job/job.yaml", JOB.format(name="calm", steps=24, pause=0, more=""))
    operator.run("job start job/job.yaml")
    return first, second, weights(first, "calm")


def test_a_power_cut_on_one_node_leaves_the_weights_unchanged(lab, operator):
    first, second, undisturbed = after_a_calm_run(lab, operator)
    operator.write("job/job.yaml", JOB.format(name="pair", steps=24, pause=0.4, more=""))
    operator.run("job start job/job.yaml")
    wait_for_checkpoint(second, "pair", 4)
    second.power_off()
    assert "node2" in wait_for_phase(first, "pair", "waiting", timeout=120)["reason"]
    second.power_on()

    assert weights(first, "pair") == undisturbed
    assert "resuming from" in operator.run("job logs pair --limit node2 -n 2000").stdout


@pytest.mark.full
def test_the_first_node_is_replaced_and_the_other_has_the_only_checkpoints(lab, operator):
    first, second, undisturbed = after_a_calm_run(lab, operator)
    operator.write("job/job.yaml", JOB.format(name="pair", steps=24, pause=0.5, more=""))
    assert "loses the run" not in operator.run("job start job/job.yaml").stdout
    wait_for_checkpoint(second, "pair", 8)
    first.remove()
    before = wait_for_phase(second, "pair", "waiting", timeout=120)
    third = lab.container("node3", preinstalled=True, training=True)
    operator.manage(second, third)
    operator.run("apply --only training")
    operator.run("job start job/job.yaml")

    assert weights(third, "pair") == undisturbed
    log = operator.run("job logs pair --limit node3 -n 2000").stdout
    assert "from node2 to node3" in log
    assert int(re.search(r"resuming from \S+-(\d+)", log)[1]) >= 8
    assert state_of(third, "pair")["run_ids"] == before["run_ids"]


@pytest.mark.full
@pytest.mark.parametrize("strategy", ["", "deepspeed: zero2", "deepspeed: zero3"])
def test_a_power_cut_a_cut_link_a_reboot_and_a_replaced_node(lab, operator, webdav, strategy):
    first, second = (new_node(lab, name) for name in ("node1", "node2"))
    operator.manage(first, second)
    shutil.copytree(STARTER / "job", operator.folder / "job")
    operator.run("apply")
    assert "Status: active" in second.run("ufw status").stdout
    operator.write("job/job.yaml", JOB.format(name="calm", steps=60, pause=0, more=strategy))
    assert ("one lost node loses the run" in operator.run("job start job/job.yaml").stdout) is bool(strategy)
    undisturbed = weights(first, "calm")

    operator.write(
        "job/job.yaml",
        JOB.format(name="pair", steps=60, pause=0.5, more=strategy + COPY % lab.controller_address),
    )
    operator.run("job start job/job.yaml")
    wait_for_more_steps(second)
    second.power_off()
    assert "node2" in wait_for_phase(first, "pair", "waiting", timeout=120)["reason"]
    second.power_on()

    wait_for_more_steps(second)
    first.cut_link()
    wait_for_phase(second, "pair", "waiting", timeout=120)
    first.restore_link()

    wait_for_more_steps(second)
    second.reboot()
    assert "saved at step" in wait_until(
        lambda: state_of(second, "pair")["history"][-1]["reason"], 30, "a start"
    )

    wait_for_more_steps(second)
    third = new_node(lab, "node3")
    first.remove()
    operator.manage(second, third)
    operator.run("apply")
    operator.run("job start job/job.yaml")

    assert weights(third, "pair") == undisturbed
    log = operator.run("job logs pair --limit node3 -n 20000").stdout
    # Under DDP, the node that is left may have a newer step than the copy.
    assert "restored checkpoint-" in log or (not strategy and "from node2 to node3" in log)
    assert wait_for_phase(second, "pair", "finished")["copied_step"] == 60
    operator.run("job fetch pair --step 60")
    assert len(list(operator.folder.glob("pair/checkpoint-60/rng_state_*"))) == 2


@pytest.mark.full
def test_queued_trials_of_a_trainer_each_resume_their_own_run_through_a_reboot(lab, operator):
    first, second, undisturbed = after_a_calm_run(lab, operator)
    more = "output_dir: /data/runs/exp"
    operator.write("job/job.yaml", JOB.format(name="pair", steps=12, pause=0.4, more=more))
    for steps in (16, 24):
        operator.run(f"job start job/job.yaml --queue --name s{steps} --set args.1={steps}")
    wait_for_checkpoint(second, "s24", 4)
    first.reboot()

    assert wait_for_phase(first, "s24", "finished", "failed", timeout=400)["step"] == 24
    assert [state_of(first, "s16")[key] for key in ("phase", "step", "restarts")] == ["finished", 16, 0]
    model = "sha256sum < /data/runs/exp.trials/{}/final/model.safetensors"
    assert first.run(model.format("s24")).stdout == undisturbed != first.run(model.format("s16")).stdout
    assert "resuming from /data/runs/exp.trials/s24/" in operator.run("job logs s24 -l node1 -n 2000").stdout
