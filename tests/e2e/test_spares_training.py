"""A real job on two nodes loses one for good, and ends with the weights of an undisturbed run."""

import re
import shutil

import pytest

from hostprep.assets import STARTER
from tests.e2e.jobs import state_of, wait_for_checkpoint, wait_for_phase
from tests.e2e.pool import SHARED, shared_folder, wait_for_spare
from tests.e2e.webdav import COPY, new_node
from tests.lab import wait_until

pytestmark = [pytest.mark.lab, pytest.mark.full]

JOB = """
name: {name}
script: train.py
python: /opt/venv
args: [--steps, 24, --save_steps, 4, --pause, {pause}]
nodes: 2
deadlines: {{peer: 10, replace: 30s}}
{more}
"""
STRATEGIES = {"ddp": "", "zero3": "deepspeed: zero3\n"}
_undisturbed = {}


def weights(node, name):
    state = wait_for_phase(node, name, "finished", "failed", timeout=400)
    assert state["phase"] == "finished", state
    return node.run(f"sha256sum < {state['output_dir']}/final/model.safetensors").stdout


@pytest.mark.parametrize("lost", [0, 1], ids=["first", "second"])
@pytest.mark.parametrize("through", ["shared", "copy"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_spare_goes_on_to_the_same_weights(
    lab, operator, request, tmp_path_factory, strategy, through, lost
):
    shares = {shared_folder(tmp_path_factory): "/shared"} if through == "shared" else {}
    *nodes, spare = (new_node(lab, f"node{number}", shares=shares) for number in (1, 2, 3))
    operator.manage(*nodes, spare)
    operator.configure(SHARED if shares else "{}")
    shutil.copytree(STARTER / "job", operator.folder / "job")
    operator.run("apply")
    assert "Status: active" in spare.run("ufw status").stdout
    more = STRATEGIES[strategy]
    if strategy not in _undisturbed:
        operator.write("job/job.yaml", JOB.format(name="calm", pause=0, more=more))
        operator.run("job start job/job.yaml")
        _undisturbed[strategy] = weights(nodes[0], "calm")

    if through == "copy":
        request.getfixturevalue("webdav")
        more += COPY % lab.controller_address
    operator.write("job/job.yaml", JOB.format(name="pair", pause=0.5, more=f"{more}spares: [node3]"))
    assert "node3 takes over when a node is gone" in operator.run("job start job/job.yaml").said
    wait_for_spare(spare)
    survivor = nodes[1 - lost]
    wait_for_checkpoint(survivor, "pair", 8)
    if through == "copy":
        wait_until(lambda: (state_of(survivor, "pair")["copied_step"] or 0) >= 8, 60, "a copy")
    before = state_of(survivor, "pair")
    nodes[lost].remove()
    nodes[lost] = spare

    assert weights(nodes[0], "pair") == _undisturbed[strategy]
    assert wait_for_phase(spare, "pair", "finished")["run_ids"] == before["run_ids"]
    log = spare.run("journalctl -u hostprep-job@pair").stdout
    assert 8 <= int(re.search(r"resuming from \S+-(\d+)", log)[1]) < 24
