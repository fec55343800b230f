"""`checkpoints.copy_to` with a real Trainer, wherever its script saves."""

import json
import shutil

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.results_record import FILE_NAME

pytestmark = [pytest.mark.training, pytest.mark.full]

SAVES = "torch.save(train('sft', max_steps={}).state_dict(), 'sft/model.pt')"


def test_a_script_that_saves_on_the_disk_of_its_copies_is_refused_before_a_step(toy, copy_folder):
    (copy_folder / "backup").mkdir()
    reason = toy.refuse(
        "refused", f"train({str(copy_folder / 'own')!r})", copy_to=str(copy_folder / "backup")
    )
    assert f"and {copy_folder}/own are on the same file system" in reason


def test_a_new_machine_that_trains_on_replaces_the_runs_model(toy, copy_folder):
    toy.fields, results = {"copy_to": str(copy_folder)}, copy_folder / "demo/_outputs"
    toy.finish(SAVES.format(4)).lose_the_machine()
    assert toy.finish(SAVES.format(6)).trained() == [5, 6]
    record = json.loads((results / FILE_NAME).read_text())
    assert (record["run_id"], record["step"]) == (toy.state.run_ids[0], 6)
    assert list(record["files"]) == ["_workdir/sft/model.pt"]
    assert (results / "_workdir/sft/model.pt").read_bytes() == (toy.work / "sft/model.pt").read_bytes()
    assert not (copy_folder / "demo/_set_aside").exists()


def test_another_runs_model_stays_even_where_its_checkpoints_have_been_deleted(toy, calm, copy_folder):
    toy.fields = calm.fields = {"copy_to": str(copy_folder)}
    model = copy_folder / "demo/_outputs/_workdir/sft/model.pt"
    calm.finish(SAVES.format(2))
    theirs = model.read_bytes()
    shutil.rmtree(copy_folder / "demo/_workdir")
    toy.fail("another-run", SAVES.format(4))
    assert (model.read_bytes(), steps_in(toy.work / "sft")) == (theirs, [2, 4])

    assert toy.finish(accept=True).steps == []
    assert [path.read_bytes() for path in copy_folder.glob("demo/_set_aside/*/*/sft/model.pt")] == [theirs]
    assert model.read_bytes() == (toy.work / "sft/model.pt").read_bytes()


def test_a_script_with_its_own_checkpoints_has_the_last_one_and_its_model_copied(toy, copy_folder):
    script = """
        model = Line()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 5):
            model(**torch.utils.data.default_collate(rows_of([step])))["loss"].backward()
            optimizer.step()
            torch.save(model.state_dict(), f"{OUT}/step_{step}.pt")
        torch.save(model.state_dict(), f"{OUT}/final.pt")
    """
    toy.fields = {"copy_to": str(copy_folder), "resume_checkpoints": "$HOSTPREP_OUTPUT_DIR/step_*.pt"}
    (copy_folder / "demo").mkdir()
    (copy_folder / "demo/checkpoint-4").touch()  # in the way of the last one
    toy.fail("copy-unreachable", script)
    (copy_folder / "demo/checkpoint-4").unlink()
    assert toy.finish("raise SystemExit('it must not run again')").state.copied_step == 4
    assert (copy_folder / "demo/checkpoint-4/step_4.pt").read_bytes() == (toy.out / "step_4.pt").read_bytes()
    assert {path.name for path in (copy_folder / "demo/_outputs").iterdir()} == {"final.pt", FILE_NAME}


BEST = """
    import time
    copy = Path(COPY, "demo")
    def end_the_outage():
        while "failed" not in Path("../state/report.json").read_text():
            time.sleep(0.05)
        (copy / "checkpoint-2").unlink()
    def kill_once_copied():
        while not (copy / "checkpoint-6/hostprep-manifest.json").exists():
            time.sleep(0.05)
        kill()
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    evaluation = {"eval_strategy": "steps", "eval_steps": 2, "more": {"eval_dataset": rows_of(range(30))}}
    train(at=AT, save_total_limit=2, learning_rate=0.002, **best, **evaluation)
"""


def test_a_best_checkpoint_that_missed_its_upload_is_copied_later(toy, calm, copy_folder):
    script = BEST.replace("COPY", repr(str(copy_folder)))
    toy.fields = {"copy_to": str(copy_folder)}
    (copy_folder / "demo").mkdir()
    (copy_folder / "demo/checkpoint-2").touch()  # in the way of the best one
    toy.fail("killed", script.replace("AT", "{3: end_the_outage, 7: kill_once_copied}")).lose_the_machine()
    assert toy.finish().trained() == [7, 8, 9, 10]
    assert toy.weights == calm.finish(script.replace("AT", "{}")).weights, toy.output


def test_no_folder_is_left_without_a_copy_of_its_last_checkpoint(toy, copy_folder):
    script = f"""
        (in_the_way := Path({str(copy_folder)!r}, "demo/_workdir/fold-1")).parent.mkdir(parents=True)
        train("fold-1", max_steps=2, at={{1: in_the_way.touch}})
        in_the_way.unlink()
        train("fold-2", max_steps=2)
    """
    toy.finish(script, copy_to=str(copy_folder))
    assert [steps_in(copy_folder / f"demo/_workdir/fold-{n}") for n in (1, 2)] == [[2], [2]]


def test_a_trainer_that_computes_its_folder_is_judged_by_that_folder(toy, tmp_path, copy_folder):
    (backup := tmp_path / "backup").mkdir()
    script = "from transformers import Trainer\ntrain(os.path.join({!r}, 'sft'), max_steps=2)"
    assert "is no backup" in toy.refuse("refused", script.format(str(tmp_path)), copy_to=str(backup))
    assert toy.finish(script.format(str(copy_folder)), copy_to=str(backup)).state.copied_step == 2
