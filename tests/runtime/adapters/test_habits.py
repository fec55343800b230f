"""Scripts that do more than one plain train()."""

import re
from pathlib import Path

import pytest

from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.runtime.runs import make_spec

pytestmark = [pytest.mark.training, pytest.mark.full]


def habit(root, name, crashes):
    return make_spec(
        root, None, processes=1, script=str(Path(__file__).with_name("habits.py")), args=[name, crashes]
    )


def trained(run, folder):
    return [int(step) for step in re.findall(rf"trained {folder}:(\d+)", run.output)]


def test_a_new_folder_at_each_launch_is_not_a_fresh_start(tmp_path, supervisors):
    state = supervisors.start(habit(tmp_path, "stamped", "run:7")).wait(EXIT_GAVE_UP).state
    assert (state.cause, "the same folder at every launch" in state.reason) == ("no-checkpoint", True)


def test_beginning_again_reaches_a_later_stage_across_a_crash(tmp_path, supervisors):
    supervisors.start(habit(tmp_path, "stages", "")).wait()
    run = supervisors.start(habit(tmp_path, "stages", "first:7,second:7"), "again from-step=0").wait()
    assert trained(run, "first") == trained(run, "second") == [*range(1, 8), *range(7, 21)]


def test_early_stopping_keeps_its_patience_and_its_decision(tmp_path, supervisors):
    run = supervisors.start(habit(tmp_path, "early", "out:5,after")).wait()
    assert (trained(run, "out"), run.state.restarts) == ([1, 2, 3, 4, 5, 5, 6, 7, 8], 2)
