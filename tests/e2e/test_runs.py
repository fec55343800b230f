"""A run with several stages on a node, through the job commands."""

import pytest

from hostprep.protocol.manifest import read_manifest
from tests.e2e.jobs import wait_for_phase
from tests.runtime.toy_job import HERE, PRELUDE

pytestmark = pytest.mark.lab

SCRIPT = """
model = None
for tag, folder in enumerate(["sft/checkpoints", "dpo/checkpoints", "dpo/checkpoints"]):
    rate = float(sys.argv[1]) if tag == 2 else 0.01
    model = train(folder, tag=tag, model=model, learning_rate=rate, at={7: kill} if tag == 2 else {})
    Path(folder, "result").write_text(folder)
"""
JOB = "name: demo\npython: /opt/venv\ncommand: [python, train.py]\nretries: 0\nargs: [{}]\n"


@pytest.mark.full
def test_status_a_changed_rate_and_a_fetch_of_each_stage(lab, operator):
    operator.manage(node := lab.container("node1", preinstalled=True, training=True))
    operator.write("job/toy.py", (HERE / "toy.py").read_text())
    operator.write("job/train.py", PRELUDE + SCRIPT)
    operator.write("job/job.yaml", JOB.format(0.01))
    operator.run("job start job/job.yaml")
    wait_for_phase(node, "demo", "failed")

    operator.write("job/job.yaml", JOB.format(0.001))
    operator.run("job start job/job.yaml", status=None)
    wait_for_phase(node, "demo", "failed")
    (job,) = operator.hosts("job status demo", status=1)["node1"]["jobs"]
    assert (job["cause"], job["resume"], job["step"] < 10) == ("settings-changed", "hostprep", True)
    operator.run("job start job/job.yaml --accept-changes")
    wait_for_phase(node, "demo", "finished")

    listed = operator.hosts("job checkpoints demo")["node1"]["checkpoints"]
    assert [(each["stage"], each["run_id"]) for each in listed[::5]] == [
        (n, job["run_id"]) for n in (1, 2, 3)
    ]
    fetched = operator.hosts("job fetch demo")["node1"]["files"]
    assert fetched == ["sft/checkpoints/result", "dpo/checkpoints/result"]
    for flags, call, rate in (("", 2, "0.001"), ("--stage 2", 1, "0.01")):
        operator.run(f"job fetch demo --step 10 {flags}")
        sealed = read_manifest(operator.folder / "demo/checkpoint-10")
        assert (sealed.train_call, sealed.record["settings"]["learning_rate"]) == (call, rate)

    node.run("rm /data/jobs/demo/*/checkpoints/result")
    nothing = " ".join(operator.run("job fetch demo other", status=1).stdout.split())
    assert "found no result in /data/runs/demo, /data/jobs/demo/sft/checkpoints" in nothing


OWN_JOB = """
name: demo
python: /opt/venv
command: [python, train.py, --kind, dcp]
env: {KILL_IN_SAVE: "12"}
resume: {checkpoints: out/step_*, args: [--resume_from, "{checkpoint}"]}
checkpoints: {keep: 2}
outputs: [KILL_*.log]
"""


@pytest.mark.full
def test_status_checkpoints_and_fetch_of_a_script_with_its_own_resume(lab, operator):
    operator.manage(node := lab.container("node1", preinstalled=True, training=True))
    operator.write("job/train.py", (HERE / "own_resume/loops.py").read_text())
    operator.write("job/job.yaml", OWN_JOB)
    operator.run("job start job/job.yaml")
    wait_for_phase(node, "demo", "finished")

    (job,) = operator.hosts("job status demo")["node1"]["jobs"]
    assert (job["level"], job["resume"], job["step"], job["restarts"]) == (2, "option", 16, 1)
    listed = operator.hosts("job checkpoints demo")["node1"]["checkpoints"]
    assert [(each["step"], each["state"], each["run_id"]) for each in listed] == [
        (step, "sealed", job["run_id"]) for step in (12, 16)
    ]
    fetched = operator.hosts("job fetch demo")["node1"]["files"]
    assert sorted(fetched) == ["KILL_IN_SAVE-12.log", "out/step_16/.metadata", "out/step_16/__0_0.distcp"]
    operator.run("job fetch demo --step 12")
    assert sorted(read_manifest(operator.folder / "demo/checkpoint-12").files) == [
        "step_12/.metadata",
        "step_12/__0_0.distcp",
    ]
