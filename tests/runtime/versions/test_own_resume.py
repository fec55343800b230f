"""Scripts that resume through an option of their own, or that guard their output folder, on each set."""

import pytest

from tests.runtime.own_resume.loop_job import kill_during_saves

pytestmark = [pytest.mark.training, pytest.mark.full]


@pytest.mark.parametrize(
    ("kind", "processes"), [("plain", 2), ("accelerate", 1), ("deepspeed", 1), ("dcp", 1)]
)
def test_a_loop_that_is_killed_during_its_saves_ends_with_the_same_weights(
    interpreter, tmp_path, supervisors, kind, processes
):
    kill_during_saves(tmp_path, supervisors, kind, processes, interpreter)


def test_a_script_that_refuses_a_folder_with_files_is_put_off_only_by_the_users(toy):
    script = """
        args = TrainingArguments(OUT, use_cpu=True, report_to=[])
        if os.listdir(OUT) and not getattr(args, "overwrite_output_dir", os.listdir(OUT) == ["_set_aside"]):
            sys.exit("the output folder is not empty")
        train()
    """
    toy.finish(script).finish(from_step=0)
    (toy.out / "mine.txt").write_text("the user's")
    assert "is not empty" in toy.start(from_step=0).output
