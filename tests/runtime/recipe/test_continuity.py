"""Which launches of a recipe go on from its checkpoints, and what they do to its results."""

import shutil

import pytest

from tests.models.toys import CHAT_TEMPLATE, save_toy
from tests.runtime.recipe.runs import (
    OFFLINE,
    digest,
    forget_records,
    logged,
    run_job,
    sums,
    write_job,
    write_rows,
)

pytestmark = [pytest.mark.training, pytest.mark.full]

RECIPE = {"model": "toy", "data": "sums.jsonl", "steps": 2}


@pytest.fixture
def out(tmp_path):
    save_toy(tmp_path / "toy", "llama")
    write_rows(tmp_path / "sums.jsonl", sums(8))
    return tmp_path / "runs/job"


def test_one_edited_row_deep_in_a_stream_is_refused_and_new_times_or_evaluation_rows_are_not(tmp_path, out):
    # More than the shuffle buffer, so no sample of the stream's start has the last.
    rows = [{"text": f"Row {number}."} for number in range(12_000)]
    write_rows(tmp_path / "sums.jsonl", rows)
    write_rows(tmp_path / "eval.jsonl", sums(2))
    recipe = RECIPE | {"data": {"path": "sums.jsonl", "streaming": True, "eval": "eval.jsonl"}}
    run_job(write_job(tmp_path, recipe))
    longer = write_job(tmp_path, recipe | {"steps": 4})

    write_rows(tmp_path / "sums.jsonl", [*rows[:-1], rows[-2]])
    said = run_job(longer, status=1)
    assert all(words in said for words in ("(recipe.data: ", "--accept-changes", "--from-step 0")), said

    write_rows(tmp_path / "sums.jsonl", rows)
    write_rows(tmp_path / "eval.jsonl", sums(3))
    assert "resuming from" in run_job(longer)


def test_a_chat_template_that_tells_the_date_resumes_on_another_day(tmp_path, out):
    dated = "{{ strftime_now('%A %d %b') * 8 }}" + CHAT_TEMPLATE
    (tmp_path / "toy/chat_template.jinja").write_text(dated)
    recipe = RECIPE | {"data": {"path": "sums.jsonl", "streaming": True}}
    run_job(write_job(tmp_path, recipe), env=OFFLINE | {"TZ": "WEST+12"})

    said = run_job(write_job(tmp_path, recipe | {"steps": 4}), env=OFFLINE | {"TZ": "EAST-12"})

    assert "resuming from" in said
    assert (out / "final/chat_template.jinja").read_text() == dated


def test_a_refusal_names_the_keys_of_the_job_file(tmp_path, out):
    run_job(write_job(tmp_path, RECIPE))
    shutil.copytree(tmp_path / "toy", tmp_path / "other")
    (tmp_path / "other/chat_template.jinja").write_text(
        "Hello. " + (out / "final/chat_template.jinja").read_text()
    )
    changed = {"model": "other", "sequence_length": 64, "packing": True}
    changed["data"] = {"path": "sums.jsonl", "eval": "25%"}

    said = run_job(write_job(tmp_path, RECIPE | changed), status=1)

    for difference in (
        "recipe.model: toy -> other",
        "recipe.sequence_length: 2048 -> 64",
        "recipe.packing: false -> true",
        "recipe.data.eval: nothing held out -> 25% held out",
        "chat template: sha256 ",
    ):
        assert difference in said


@pytest.mark.parametrize("settings", [{}, {"deepspeed": "zero2", "processes": 2}], ids=["ddp", "zero2"])
def test_an_accepted_learning_rate_is_in_force(tmp_path, out, settings):
    recipe = RECIPE | {
        "learning_rate": 1e-2,
        "trainer": {"logging_steps": 1, "lr_scheduler_type": "constant"},
    }
    run_job(write_job(tmp_path, recipe, **settings))
    lowered = write_job(tmp_path, recipe | {"learning_rate": 1e-5, "steps": 4}, **settings)

    run_job(lowered, "--accept-changes")

    assert logged(out / "checkpoint-4", "learning_rate") == [1e-2, 1e-2, 1e-5, 1e-5]


def test_another_method_needs_a_new_run_which_keeps_the_old_result_and_has_its_own_wandb_id(tmp_path, out):
    recipe = RECIPE | {"report_to": "wandb"}
    run_job(write_job(tmp_path, recipe))
    first, changed = digest(out / "final"), write_job(tmp_path, recipe | {"method": "lora"})

    said = run_job(changed, "--accept-changes", status=1)
    assert "(recipe.method: full -> lora). Not even --accept-changes can load it" in said
    assert "hostprep: loading" not in said
    run_job(changed, "--from-step", "0")

    assert (out / "final/adapter_config.json").exists()
    assert [digest(folder) for folder in out.glob("_set_aside/*/final")] == [first]
    assert len({path.name for path in out.rglob("run-*.wandb")}) == 2


def test_a_finished_run_keeps_its_result_but_one_that_is_behind_the_checkpoint_is_replaced(tmp_path, out):
    run_job(write_job(tmp_path, RECIPE))
    assert "the run had finished at step 2" in run_job(write_job(tmp_path, RECIPE))
    assert not list(out.glob("_set_aside/*"))

    shutil.copytree(out / "final", tmp_path / "early")
    longer = write_job(tmp_path, RECIPE | {"steps": 4})
    run_job(longer)
    # As after a crash between the last checkpoint and the result.
    shutil.copytree(tmp_path / "early", out / "final", dirs_exist_ok=True)
    shutil.rmtree(tmp_path / ".private/hostprep")
    run_job(longer)

    assert digest(out / "final") == digest(out / "checkpoint-4")


def test_checkpoints_without_a_record_are_held_against_the_file_beside_them(tmp_path, out):
    run_job(write_job(tmp_path, RECIPE))
    forget_records(out)
    (tmp_path / "toy").rename(tmp_path / "moved")
    moved = write_job(tmp_path, RECIPE | {"model": "moved", "steps": 4})

    said = run_job(moved, status=1)
    assert all(words in said for words in ("recipe.model: toy -> moved", "--accept-changes", "--from-step 0"))
    assert "resuming from" in run_job(moved, "--accept-changes")
