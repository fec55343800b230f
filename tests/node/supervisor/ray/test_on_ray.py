import gzip
import json
import re
import shutil
import sys

import psutil
import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.manifest import FILE_NAME, read_manifest
from tests.lab import Lab
from tests.models.toys import save_toy
from tests.node.supervisor.ray.cluster import Cluster
from tests.runtime.conftest import undisturbed  # noqa: F401
from tests.runtime.own_resume import loops
from tests.runtime.recipe.runs import OFFLINE, reload, sums, write_job, write_rows
from tests.runtime.runs import ARGS, SCRIPT, resumed_steps, weights

pytestmark = [pytest.mark.lab, pytest.mark.training]


@pytest.fixture(scope="module")
def ray(tmp_path_factory):
    env = OFFLINE | {"TOKEN": "hunter2-hunter2", "HF_DATASETS_CACHE": tmp_path_factory.mktemp("datasets")}
    with Lab() as lab, Cluster(lab, env).running() as cluster:
        yield cluster


def export(hostprep, *flags, **settings):
    if settings:
        (hostprep.folder / "job.yaml").write_text(
            json.dumps({"name": "job", "python": sys.executable} | settings)
        )
    storage = hostprep.folder.parent / "storage"
    exported = hostprep("job", "export", "job.yaml", "--to=ray", "--out=out", f"--storage={storage}", *flags)
    return exported, storage / "job/output"


def starter(hostprep, **settings):
    shutil.copy(SCRIPT, hostprep.folder)
    return export(hostprep, **{"script": "train.py", "args": ARGS, "processes": 2} | settings)


def test_zero2_loses_a_worker_resumes_and_ends_with_the_same_weights(ray, hostprep, undisturbed):  # noqa: F811
    exported, output = starter(hostprep, deepspeed="zero2")
    job = ray.submit(exported, hostprep.folder, "lost-worker")
    job.wait_until((output / "checkpoint-4" / FILE_NAME).exists)
    rank = ray.rank(1)
    rank.parent().kill()

    job.wait()
    assert not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE
    assert len(list(output.glob("checkpoint-18/*/*zero_pp_rank_*optim_states.pt"))) == 2
    assert "retry 1 of 3" in job.output
    assert resumed_steps(job)[0] >= 4
    assert steps_in(output) == [12, 16, 18]
    assert weights(job) == undisturbed("zero2")


@pytest.mark.full
def test_ddp_saves_when_it_is_stopped_and_a_new_submission_goes_on(ray, hostprep):
    exported, output = starter(hostprep, args=["--steps", "100000", "--save_steps", "100000"])
    state = output.parent / "state/state.json"

    def step():
        return (json.loads(state.read_text())["step"] or 0) if state.exists() else 0

    job = ray.submit(exported, hostprep.folder, "stopped")
    job.wait_until(lambda: step() > 2)
    ray.stop("stopped")
    job.wait()
    (saved,) = steps_in(output)
    assert json.loads(state.read_text())["phase"] == "stopped"
    assert read_manifest(output / f"checkpoint-{saved}").world_size == 2

    exported, _ = starter(hostprep, args=["--steps", str(saved + 2), "--save_steps", "100000"])
    again = ray.submit(exported, hostprep.folder, "again", "--accept-changes")
    assert set(resumed_steps(again.wait())) == {saved}


@pytest.mark.full
def test_a_broken_script_fails_for_good_with_its_cause_and_without_its_secret(ray, hostprep):
    (hostprep.folder / "broken.py").write_text(
        "import os, time\nprint('token', os.environ['TOKEN'], open('made').read())\n"
        "if os.environ['RANK'] == '1': import lacking\ntime.sleep(600)\n"
    )
    exported, _ = export(
        hostprep, script="broken.py", processes=2, secrets=["TOKEN"], setup=["echo x >> made"]
    )
    job = ray.submit(exported, hostprep.folder, "broken").wait(status=1)
    assert re.search(r"job failed: on rank 1, .*lacking", job.output)
    assert "token *** x\n" in job.output
    assert "hunter2" not in job.output


DIES_IN_A_COLLECTIVE = """
import os, torch, torch.distributed as ranks
ranks.init_process_group("gloo")
ranks.barrier()
if ranks.get_rank() == 1:
    print("the last words", flush=True)
    os._exit(3)
ranks.all_reduce(torch.ones(1))
"""


@pytest.mark.full
def test_the_rank_that_died_is_blamed_and_not_the_one_that_lost_it(ray, hostprep):
    (hostprep.folder / "dies.py").write_text(DIES_IN_A_COLLECTIVE)
    exported, output = export(hostprep, script="dies.py", processes=2, actions={"unknown": "stop"})
    ray.submit(exported, hostprep.folder, "dies").wait(1)
    state = json.loads((output.parent / "state/state.json").read_text())
    assert (state["reason"], state["restarts"]) == ("on rank 1, the command exited with status 3", 0)
    assert state["last_output"][-1] == "the last words"


@pytest.mark.full
def test_a_recipe_reads_its_files_through_ray_data(ray, hostprep, tmp_path):
    import pyarrow
    from pyarrow import parquet

    data = tmp_path / "data"
    write_rows(data / "a.jsonl", sums(12))
    (data / "b.jsonl.gz").write_bytes(gzip.compress((data / "a.jsonl").read_bytes() + b"{broken\n"))
    parquet.write_table(pyarrow.Table.from_pylist(sums(8)), data / "c.parquet")
    paths = [f"file://{data}/*.jsonl", f"file://{data}/b.jsonl.gz", str(data / "c.parquet")]
    recipe = {"model": str(save_toy(tmp_path / "model", "llama")), "method": "lora", "batch_size": 2}
    write_job(
        hostprep.folder, recipe | {"epochs": 1, "data": {"path": paths, "skip_bad_rows": True}}, processes=2
    )
    exported, output = export(hostprep)

    job = ray.submit(exported, hostprep.folder, "recipe").wait()
    assert f"file://{data}/b.jsonl.gz:13" in job.output
    assert steps_in(output)[-1] == 32 / (2 * 2)
    reload(output / "final")


@pytest.mark.full
def test_every_rank_is_handed_a_scripts_own_checkpoint(ray, hostprep):
    shutil.copy(loops.__file__, hostprep.folder / "train.py")
    resume = {"checkpoints": "out/ckpt.pt", "args": ["--resume_from", "{checkpoint}"]}
    exported, _ = export(hostprep, script="train.py", processes=2, resume=resume, env={"KILL_IN_SAVE": "12"})
    output = ray.submit(exported, hostprep.folder, "own-resume").wait().output
    assert re.findall(r"going on from step (\d+)", output) == ["0", "8"], output


@pytest.mark.full
def test_a_copy_on_the_storage_is_refused_and_one_elsewhere_gets_the_model(ray, hostprep, copy_folder):
    (beside := hostprep.folder.parent / "backup").mkdir()
    exported, output = starter(hostprep, checkpoints={"copy_to": str(beside)})
    job = ray.submit(exported, hostprep.folder, "copy-beside")
    job.wait(1)
    assert ("checkpoints.copy_to is no backup" in job.output, steps_in(output)) == (True, [])

    exported, output = starter(hostprep, checkpoints={"copy_to": str(copy_folder)})
    ray.submit(exported, hostprep.folder, "copy-elsewhere").wait()
    assert {path.name for path in (copy_folder / "job").iterdir()} >= {"_outputs", "checkpoint-18"}
    model = "final/model.safetensors"
    assert (copy_folder / "job/_outputs" / model).read_bytes() == (output / model).read_bytes()
