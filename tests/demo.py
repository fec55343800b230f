"""What scripts/demo shows. It fails if the killed job does not resume and finish."""

import json
import shlex
import sys
import tempfile
from pathlib import Path

from tests.e2e.operator import Operator
from tests.lab import Lab, missing_requirements, wait_until

JOB = """\
name: example
script: train.py
args: [--steps, 60, --save_steps, 10, --pause, 0.5]
requirements: [torch, transformers, accelerate]
processes: 2
"""
STATE = "/var/lib/hostprep/jobs/example/state/state.json"


def heading(text):
    print(f"\n=== {text}", flush=True)


def show(operator, command):
    print(f"\n$ hostprep {command}", flush=True)
    argv = [operator.program, *shlex.split(command)]
    if operator.lab.popen(argv, cwd=operator.folder, env=operator.env, stdout=None, stderr=None).wait():
        sys.exit(f"hostprep {command} failed")


def wait_for(node, what, is_reached):
    def look():
        state = json.loads(node.run(f"cat {STATE}").stdout)
        return (state["phase"] == "failed" or is_reached(state)) and state

    state = wait_until(look, 600, what)
    if state["phase"] == "failed":
        sys.exit("\n".join([f"the job failed: {state['reason']}", *state["last_output"]]))


def demonstrate(lab, operator):
    heading("Booting a throwaway Debian node with only SSH, sudo and python3")
    node = lab.container("node1", training=True)
    show(operator, "init")
    operator.manage(node)
    operator.write("job/job.yaml", JOB)

    heading("Preparing and checking it")
    show(operator, "apply -i hosts.ini --yes")
    show(operator, "doctor -i hosts.ini")

    heading("Training on two CPU ranks")
    show(operator, "job start job/job.yaml -i hosts.ini")
    wait_for(node, "a checkpoint", lambda state: state["checkpoint"])
    show(operator, "job status example -i hosts.ini")

    heading("Killing the supervisor and every rank with SIGKILL, then waiting")
    node.run("systemctl kill --signal=KILL hostprep-job@example")
    wait_for(node, "the job's end", lambda state: state["phase"] == "finished")
    told = [
        line for line in operator.run("job logs example -n 2000").stdout.splitlines() if "hostprep:" in line
    ]
    print("\n$ hostprep job logs example -i hosts.ini | grep hostprep:", *told, sep="\n")
    show(operator, "job status example -i hosts.ini")
    if not any("resuming from" in line for line in told):
        sys.exit("the job finished without resuming")


def main():
    if reasons := missing_requirements():
        sys.exit("\n".join(reasons))
    with Lab() as lab, tempfile.TemporaryDirectory() as folder:
        demonstrate(lab, Operator(lab, Path(folder)))
    heading("The node is gone again")


if __name__ == "__main__":
    main()
