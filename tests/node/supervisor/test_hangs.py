import re

import pytest

from hostprep.protocol.job_spec import EXIT_GAVE_UP

pytestmark = pytest.mark.slow

RANK = """
from _hostprep_runtime.reporter import offer_stacks, this_rank
reporter = this_rank()
offer_stacks()

def wait_for_a_peer():
    %s

reporter.mark_alive("%s")
wait_for_a_peer()
"""
DEADLINES = {"start": 2, "step": 2, "save": None}


@pytest.mark.parametrize(
    ("stuck", "state"),
    [("time.sleep(600)", "sleeping"), ("os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)", "stopped")],
)
def test_a_hang_shows_its_stack_and_spends_a_retry(supervisors, job, stuck, state):
    run = supervisors.start(job(RANK % (stuck, "step"), deadlines=DEADLINES)).wait(EXIT_GAVE_UP)
    assert run.output.count(f"was {state}:") == run.output.count("in wait_for_a_peer") == 2
    assert run.state.reason.startswith("it hung in a step for 2 s (deadlines.step)")


def test_the_runtimes_heartbeats_count_as_life(supervisors, job):
    code = RANK % ("[(reporter.mark_alive('step'), time.sleep(0.2)) for _ in range(15)]", "step")
    assert "it hung" not in supervisors.start(job(code, deadlines=DEADLINES, retries=0)).wait().output


def test_a_script_that_has_loaded_the_runtime_can_hang_before_it_trains(supervisors, job):
    code = RANK.replace('reporter.mark_alive("%s")', 'reporter.sign_in("outside")') % "time.sleep(600)"
    run = supervisors.start(job(code, deadlines=DEADLINES, retries=0)).wait(EXIT_GAVE_UP)
    assert (run.state.cause, "in wait_for_a_peer" in run.output) == ("hang", True)


def test_any_command_can_be_given_a_deadline_for_its_silence(supervisors, job):
    spec = job(command=["sleep", "600"], deadlines={"silence": 1}, retries=0)
    assert re.search(r"sleep \(pid \d+\) was sleeping", supervisors.start(spec).wait(EXIT_GAVE_UP).output)
