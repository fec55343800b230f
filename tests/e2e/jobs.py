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


def write_job(operator, name, more="", script="exec sleep 3000"):
    """A job in a folder of its name, whose command notes each start in its output folder."""
    command = ["sh", "-c", f"echo $HOSTPREP_NODE_RANK >> $HOSTPREP_OUTPUT_DIR/starts; {script}"]
    text = f"name: {name}\npython: /usr/bin/python3\nresume: self\ncommand: {json.dumps(command)}\n{more}"
    return operator.write(f"{name}/job.yaml", text)


def wait_for_starts(node, output_dir, count):
    def noted():
        return len(node.run(f"cat {output_dir}/starts", check=False).stdout.split())

    wait_until(lambda: noted() >= count, 60, f"start {count} in {output_dir}")
    assert noted() == count


def has_unit(node, name):
    return node.host.file(f"/etc/systemd/system/hostprep-job@{name}.service").exists


def supervisor_of(node, name):
    return node.run(f"systemctl show --value --property=MainPID hostprep-job@{name}").stdout.strip()


def peer_key(node, name):
    return node.run(f"cat /var/lib/hostprep/jobs/{name}/peer.key").stdout


def open_to_others(node, *folders):
    """Those of the folders that another user of the node can enter."""
    tries = {
        folder: node.run(f"ls {folder} && runuser -u nobody -- test ! -x {folder}", check=False)
        for folder in folders
    }
    return [folder for folder, done in tries.items() if done.returncode]
