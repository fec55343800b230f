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
