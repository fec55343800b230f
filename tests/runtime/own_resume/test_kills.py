"""Real loops, killed in the middle of their own saves."""

import pytest

from tests.runtime.own_resume.loop_job import kill_during_saves
from tests.runtime.own_resume.loops import KINDS
from tests.runtime.runs import slow

pytestmark = pytest.mark.training

CASES = [(kind, processes) for kind in KINDS for processes in (1, 2)]


@pytest.mark.parametrize(
    ("kind", "processes"), [case if case == ("plain", 1) else slow(*case) for case in CASES]
)
def test_kills_during_saves_end_with_the_weights_of_an_undisturbed_run(
    tmp_path, supervisors, kind, processes
):
    kill_during_saves(tmp_path, supervisors, kind, processes)
