"""A real job in a container of the real Docker, on a lab node."""

import json
import shutil

import pytest

from hostprep.assets import STARTER
from tests.e2e.jobs import state_of, wait_for_checkpoint, weights
from tests.lab import images

pytestmark = [pytest.mark.lab, pytest.mark.full]

# A lab node has no keyring and no device filter to give, so its Docker runs containers without them.
RUNTIME = """#!/bin/bash
for word; do words+=("$word"); [[ $word == create ]] && words+=(--no-new-keyring); done
exec crun --cgroup-manager=disabled "${words[@]}"
"""
NESTED = {
    "storage-driver": "vfs",
    "bridge": "none",
    "iptables": False,
    "ip-forward": False,
    "runtimes": {"nested": {"path": "/usr/local/bin/nested"}},
    "default-runtime": "nested",
    "exec-opts": ["native.cgroupdriver=cgroupfs"],
}
# The node's own Python as the image; torch comes in as a volume.
IMAGE = """
cd / && tar -c --no-recursion . etc tmp usr usr/bin usr/lib --recursion bin lib lib64 usr/lib64 \
    usr/bin/dash usr/bin/sh usr/bin/python3* usr/lib/python3.11 usr/lib/x86_64-linux-gnu |
    docker import - lab/python
"""
JOB = """
name: {name}
script: train.py
args: [--steps, 24, --save_steps, 4, --pause, {pause}]
processes: 2
image: lab/python
python: /opt/venv/bin/python
volumes: /opt/venv
secrets: HF_TOKEN
"""


def test_a_job_in_an_image_is_killed_stopped_and_resumed_like_any_other(lab, operator):
    archive = images.repository("bookworm", "docker.io crun", "nested-docker")
    node = lab.container("node1", preinstalled=True, training=True, binds={archive: "/srv/more"})
    operator.manage(node)
    operator.env["HF_TOKEN"] = "hf_hush_hush"
    shutil.copytree(STARTER / "job", operator.folder / "job")
    operator.write("job/job.yaml", JOB.format(name="calm", pause=0))
    assert "needs Docker" in operator.run("job start job/job.yaml", status=1).stdout
    node.run("echo 'deb [trusted=yes] file:/srv/more ./' >> /etc/apt/sources.list")
    node.run("install -Dm644 /dev/stdin /etc/docker/daemon.json", input=json.dumps(NESTED))
    node.run("install -m755 /dev/stdin /usr/local/bin/nested", input=RUNTIME)
    node.run("apt-get update && apt-get install -y --no-install-recommends crun")
    operator.configure("containers: true")
    operator.run("apply --only containers,training")
    node.run(IMAGE)
    operator.run("job start job/job.yaml")
    undisturbed = weights(node, "calm")

    operator.write("job/job.yaml", JOB.format(name="boxed", pause=1))
    operator.run("job start job/job.yaml")
    wait_for_checkpoint(node, "boxed", 4)
    assert "hf_hush_hush" not in node.run("ps -eww -o args").stdout
    node.run("systemctl kill --signal=KILL hostprep-job@boxed")
    wait_for_checkpoint(node, "boxed", 12)
    assert len(node.run("docker ps --quiet").stdout.split()) == 1
    operator.run("job stop boxed")
    assert "saved at step" in state_of(node, "boxed")["reason"]
    assert node.run("docker ps --all --quiet").stdout == ""
    operator.run("job start job/job.yaml")

    assert weights(node, "boxed") == undisturbed
    assert node.host.file("/data/runs/boxed/final/model.safetensors").user == "trainer"
