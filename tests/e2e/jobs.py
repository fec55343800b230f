"""Following a job on a lab node, without hostprep."""

import json
import re

from tests.lab import wait_until


def state_of(node, name):
    return json.loads(node.run(f"cat /var/lib/hostprep/jobs/{name}/state/state.json").stdout)


def wait_for_phase(node, name, *phases, timeout=60):
    return wait_until(lambda: (state := state_of(node, name))["phase"] in phases and state, timeout, phases)


def weights(node, name):
    state = wait_for_phase(node, name, "finished", "failed", timeout=400)
    assert state["phase"] == "finished", state
    return node.run(f"sha256sum < /data/runs/{name}/final/model.safetensors").stdout


def wait_for_checkpoint(node, name, step):
    def is_sealed():
        return int(re.sub(r".*-", "", state_of(node, name)["checkpoint"] or "0")) >= step

    wait_until(is_sealed, 300, f"a checkpoint at step {step}")
