"""A real two-rank job on two virtual machines, of which the first serves the shared folder over NFS."""

import json
import re

import pytest

from tests.e2e.jobs import state_of, wait_for_phase
from tests.lab import training, wait_until

pytestmark = [pytest.mark.lab, pytest.mark.vm, pytest.mark.full]

# Importing torch takes a minute there, on idle cores.
PATIENCE = 900
DEADLINE = 120
CONFIG = "storage: {shared: {server: node1}}\n"
SCRIPT = """
import os
import time

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from hostprep_loop import Loop
from torch.utils.data import DataLoader, TensorDataset

accelerator = Accelerator(cpu=True)
assert accelerator.num_processes == 2
set_seed(0)
x = torch.linspace(-3, 3, 256).unsqueeze(1)
loader = DataLoader(TensorDataset(x, x.sin()), batch_size=8, shuffle=True)
model = torch.nn.Sequential(torch.nn.Linear(1, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
with Loop(accelerator, steps=60, save_steps=5, keep=2) as loop:
    for inputs, targets in loop.batches(loader):
        loss = torch.nn.functional.mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        loop.advance(loss)
        time.sleep(4 if os.path.exists("/run/slowly") else 0)
accelerator.save_model(model, os.path.join(os.environ["HOSTPREP_OUTPUT_DIR"], "final"))
"""
# Without a launcher, which would import torch a second time.
JOB = """
name: {name}
command: [sh, -c, 'RANK=$HOSTPREP_NODE_RANK LOCAL_RANK=0 WORLD_SIZE=2 exec python train.py']
python: /opt/venv
nodes: 2
retries: 1
deadlines: {{step: {deadline}, save: {deadline}}}
"""


def boot(lab, name):
    drive = training.drive("bookworm")
    # NumPy needs SSE 4.2, which qemu64 lacks.
    node = lab.vm(name, networks=("cluster",), disks=[], drives=[drive], cpu="Nehalem")
    training.mount_drive(node)
    # A supervisor can take longer to start there than systemd's 90 seconds.
    drop_in = "/etc/systemd/system/hostprep-job@.service.d/lab.conf"
    node.run(f"install -D -m 644 /dev/stdin {drop_in}", input=f"[Service]\nTimeoutStartSec={PATIENCE}\n")
    return node


def prepare(operator, *nodes):
    operator.manage(*nodes, ansible_timeout=120)
    operator.configure(CONFIG)
    operator.run("apply --only storage,network,training", timeout=2 * PATIENCE)
    operator.write("job/train.py", SCRIPT)


def start(operator, name, deadline="null"):
    operator.write("job/job.yaml", JOB.format(name=name, deadline=deadline))
    return operator.run("job start job/job.yaml").said


def weights(node, name):
    state = wait_for_phase(node, name, "finished", "failed", timeout=PATIENCE)
    assert state["phase"] == "finished", state
    return node.run(f"sha256sum < /shared/runs/{name}/final/model.safetensors").stdout


def wait_for_seal(node):
    def sealed():
        state = state_of(node, "pair")
        assert state["phase"] != "failed", state
        return state["checkpoint"]

    before = sealed()
    return wait_until(lambda: (now := sealed()) != before and now, PATIENCE, "a further checkpoint")


def ranks_on(node):
    return node.run("pgrep -u trainer -fx 'python train.py'").stdout.split()


def kill_a_rank(server, client):
    sealed = wait_for_seal(server)
    assert re.fullmatch(r"/shared/runs/pair/checkpoint-\d+", sealed)
    assert {"random_states_0.pkl", "random_states_1.pkl"} <= set(server.run(f"ls {sealed}").stdout.split())
    client.run(f"kill -KILL {ranks_on(client)[0]}")
    wait_until(lambda: state_of(server, "pair")["restarts"], PATIENCE, "a relaunch")
    wait_for_seal(server)


def lose_the_server(operator, server, client):
    """For longer than the job's deadlines."""
    server.run("systemctl stop nfs-server")
    report = "/var/lib/hostprep/jobs/pair/state/report.json"
    age = f"echo $(($(date +%s) - $(stat -c %Y {report})))"
    wait_until(lambda: int(server.run(age).stdout) > DEADLINE + 15, PATIENCE, "the ranks to block")

    found = operator.hosts("job status pair")
    on_server, on_client = (found[node.name]["jobs"][0] for node in (server, client))
    silence = f"the NFS server node1 ({server.address}) does not answer for /shared"
    assert (on_client["state"], on_client["cause"], on_client["reason"]) == ("waiting", "volume", silence)
    assert (on_server["state"], on_server["reason"]) == ("waiting", f"waiting for node2, where {silence}")
    assert silence in operator.run("job logs pair --limit node2").stdout
    assert silence in " ".join(operator.run("job checkpoints pair", status=1).said.split())


@pytest.mark.timeout(6 * PATIENCE)
def test_a_job_outlives_a_killed_rank_and_a_lost_server_and_ends_with_the_same_weights(lab, operator):
    server, client = boot(lab, "node1"), boot(lab, "node2")
    prepare(operator, server, client)
    assert "one lost node" not in start(operator, "calm")
    undisturbed = weights(server, "calm")
    assert client.run("findmnt -no FSTYPE -T /shared/runs/calm").stdout.strip() == "nfs4"

    for node in (server, client):
        node.run("touch /run/slowly")
    start(operator, "pair", DEADLINE)
    kill_a_rank(server, client)

    ranks = ranks_on(server), ranks_on(client)
    lose_the_server(operator, server, client)
    server.run("systemctl start nfs-server")
    wait_for_seal(client)
    assert (ranks_on(server), ranks_on(client)) == ranks

    for node in (server, client):
        node.run("rm /run/slowly")
    assert weights(server, "pair") == undisturbed
    assert [state_of(node, "pair")["restarts"] for node in (server, client)] == [1, 1]
    assert "resuming from" in operator.run("job logs pair --limit node1 -n 2000").stdout

    # Root is squashed there, and the folder is closed to others.
    operator.run("job fetch pair --step 60 --limit node2")
    sealed = json.loads((operator.folder / "pair/checkpoint-60/hostprep-manifest.json").read_text())
    assert sealed["world_size"] == 2
    operator.run("job remove pair")
    assert weights_are_kept(client) == undisturbed


def weights_are_kept(node):
    return node.run(
        "runuser -u trainer -- sh -c 'sha256sum < /shared/runs/pair/final/model.safetensors'"
    ).stdout
