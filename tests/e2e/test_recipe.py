"""A recipe under its unit, with the model and the GPUs known only to the node."""

import json
import sysconfig

import pytest

from tests.e2e.jobs import state_of, wait_for_checkpoint, wait_for_phase
from tests.models.toys import LLAMA_8B, save_toy
from tests.runtime.recipe.runs import sums, write_rows

pytestmark = [pytest.mark.lab, pytest.mark.training, pytest.mark.full]

JOB = """
name: tuned
python: /usr/bin/python3
env: {PYTHONPATH: /opt/packages, HF_HUB_OFFLINE: 1}
processes: 2
deepspeed: %s
recipe: {model: /opt/models/%s, data: sums.jsonl, steps: 150, trainer: {save_steps: 10}}
"""


def test_a_recipe_is_refused_or_settled_on_the_node_and_keeps_to_its_checkpoints(
    lab, operator, tmp_path_factory
):
    models = tmp_path_factory.mktemp("models")
    save_toy(models / "toy", "llama")
    (models / "huge").mkdir()
    (models / "huge/config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": 2000}))
    for path in (models, *models.rglob("*")):
        path.chmod(0o755)
    binds = {models: "/opt/models", sysconfig.get_path("purelib"): "/opt/packages"}
    node = lab.container("node1", preinstalled=True, binds=binds)
    operator.manage(node)
    write_rows(operator.folder / "job/sums.jsonl", sums(40))

    operator.write("job/job.yaml", JOB % ("auto", "huge"))
    assert "the model does not fit" in operator.run("job start job/job.yaml", status=1).said
    assert not node.host.file("/var/lib/hostprep/jobs/tuned").exists
    assert "there is no GPU on node1" in operator.run(f"model fit {models / 'toy'}", status=1).said

    operator.write("job/job.yaml", JOB % ("zero2", "toy"))
    operator.run("job start job/job.yaml")
    wait_for_checkpoint(node, "tuned", 10)
    operator.run("job stop tuned")
    assert state_of(node, "tuned")["step"] < 150

    operator.write("job/job.yaml", JOB % ("auto", "toy"))
    assert "`deepspeed: auto` is zero1" in operator.run("job restart job/job.yaml").said
    assert wait_for_phase(node, "tuned", "finished", "failed", timeout=400)["phase"] == "finished"
    assert "resuming from" in operator.run("job logs tuned -n 1000").stdout
    operator.run("job fetch tuned results")
    assert (operator.folder / "results/final/model.safetensors").exists()
