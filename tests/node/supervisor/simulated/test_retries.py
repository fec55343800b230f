"""What follows a failed attempt on one node."""

import pytest

from hostprep.node.jobs.preflight import Obstacle
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_spec import Start
from tests.node.supervisor.simulated.launcher import exits, fails, idles

SICK = Obstacle("gpu.ecc", "a GPU has errors", "Reboot.")


def seals_and_fails(step):
    def command(process):
        process.seal(step)
        yield 1
        return 1

    return command


def test_retries_begin_at_once_and_their_pauses_double_up_to_a_minute(alone):
    node = alone(fails(), retries=9)
    state = node.wait()
    assert node.pauses == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert (state.phase, state.restarts, node.webhook) == ("failed", 9, [("failed", "unknown")])
    assert state.reason == "the command exited with status 1 (10 failures with no new checkpoint)"


def test_only_a_further_checkpoint_refills_the_budget(alone):
    state = alone(*map(seals_and_fails, (1, 2, 3))).wait()
    assert (state.phase, state.restarts) == ("failed", 3)


def test_a_bug_gets_one_more_try_and_is_quoted(alone):
    node = alone(fails(), fails("KeyError: 'labels'"), retries=9)
    state = node.wait()
    assert (state.phase, state.cause, len(node.launches)) == ("failed", "script-error", 3)
    assert "KeyError: 'labels'" in state.reason


def fails_at(step, saying):
    def command(process):
        process.channel.send(Heartbeat("training", step=step))
        yield 1
        process.say(saying)
        return 1

    return command


@pytest.mark.parametrize(
    "said", ["RuntimeError: new", "RuntimeError: CUDA error: misaligned address", "Segmentation fault"]
)
def test_the_same_error_twice_at_one_step_stops_the_job(alone, said):
    node = alone(fails_at(3, said), fails_at(5, said), retries=9)
    assert (node.wait().phase, len(node.launches)) == ("failed", 3)
    assert node.state.reason.endswith("the same error came twice at the same point")
    assert len(node.start().wait() and node.launches) == 5


@pytest.mark.parametrize(("steps", "phase"), [((7, 7), "failed"), ((7, 9), "finished")])
def test_without_a_heartbeat_the_printed_step_is_the_point(alone, steps, phase):
    said = "10:0{0}:00 step {1} loss 0.{0}\nRuntimeError: new"
    node = alone(*(fails(said.format(*each)) for each in enumerate(steps)), exits(), retries=9)
    assert node.wait().phase == phase


def test_a_command_that_shows_no_step_for_long_may_have_come_anywhere(alone):
    node = alone(fails("RuntimeError: new", after=1810), fails("RuntimeError: new"), exits(), retries=9)
    assert node.wait().phase == "finished"


def test_a_complaint_without_an_exception_is_quoted_and_stops_the_job_the_second_time(alone):
    node = alone(fails("run.sh: line 2: DATA: unbound variable"), retries=9)
    assert (node.wait().cause, len(node.launches)) == ("unknown", 2)
    assert "DATA: unbound variable" in node.state.reason


def test_another_error_at_the_same_step_does_not(alone):
    node = alone(*(fails_at(3, f"KeyError: '{key}'") for key in "aba"), exits(), retries=9)
    assert node.wait().phase == "finished"


@pytest.mark.parametrize(
    ("said", "changes"),
    [
        ("HfHubHTTPError: 503 Server Error", {}),
        ("OSError: [Errno 5] Input/output error", {}),
        ("RuntimeError: new", {"actions": {"exception": "retry"}}),
    ],
)
def test_an_outage_a_fault_of_the_node_or_the_jobs_own_action_keeps_its_budget(alone, said, changes):
    node = alone(*[fails_at(3, said)] * 3, exits(), retries=3, repairs=3, **changes)
    assert node.wait().phase == "finished"


def test_a_peers_stop_restarts_this_node_without_spending_a_retry(alone):
    def told_to_stop(process):
        process.channel.send(Heartbeat("stopped", step=7))
        yield from idles(process)

    state = alone(told_to_stop, idles, retries=0).until_launched(2).state
    assert (state.phase, state.failures_in_a_row) == ("running", 0)


def test_a_repair_that_no_check_sees_waits_ever_longer_on_its_own_budget(alone):
    node = alone(fails("RLIMIT_MEMLOCK"), repairs=2, retries=0)
    assert node.until_waiting().cause == "memlock"
    assert (node.wait().phase, node.pauses) == ("failed", [15, 30])
    assert node.webhook == [("waiting", "memlock"), ("waiting", "memlock"), ("failed", "memlock")]


@pytest.mark.parametrize("seconds", [3, 100])
def test_a_repair_that_a_check_sees_waits_for_as_long_as_the_fault_lasts(alone, seconds):
    node = alone(fails("GPU is lost", after=1), exits(), repairs=1).until_launched()
    node.faults.append(SICK)
    node.until_waiting()
    node.run_for(seconds).faults.clear()
    assert (node.wait().phase, node.causes) == ("finished", ["gpu-lost"])
    assert seconds <= node.pauses[0] < seconds * 1.2 + 3


def test_preflight_holds_the_launch_back_at_no_cost_and_is_told_once(alone):
    node = alone(exits(), retries=0)
    node.faults.append(SICK)
    state = node.run_for(60).state
    assert (state.phase, state.reason, node.launches) == ("waiting", "a GPU has errors (gpu.ecc)", [])
    node.faults.clear()
    assert (node.wait().phase, node.state.restarts) == ("finished", 0)
    assert node.webhook == [("waiting", "unhealthy"), ("finished", "")]


def test_force_passes_preflight_only_once(members):
    (node,) = members([fails()])
    node.faults.append(SICK)
    assert node.start(Start("first", force=True).token).until_waiting().cause == "unhealthy"
    assert len(node.launches) == 1


def test_nothing_is_launched_beside_a_process_that_cannot_be_killed(alone):
    node = alone(fails(), exits())
    node.launcher.unkillable.add(41)
    assert "process 41 of the job cannot be killed" in node.until_waiting().reason
    assert len(node.run_for(30).launches) == 1
    node.launcher.unkillable.clear()
    assert node.wait().phase == "finished"


def test_a_wait_for_disk_space_shows_and_ends_within_the_attempt(alone):
    def waits(process):
        for waiting in ("the disk is full", ""):
            process.channel.send(Heartbeat("training", waiting=waiting))
            yield 5

    node = alone(waits)
    assert node.until_waiting().cause == "disk-full"
    assert node.until(lambda: node.state.phase == "running").state.cause == ""
    assert (node.wait().phase, len(node.launches)) == ("finished", 1)


def test_setup_runs_before_the_first_launch_only(alone):
    node = alone(exits(), fails(), exits(), setup=["set-up"], command=["train"])
    assert node.wait().phase == "finished"
    assert [launch.spec.command for launch in node.launches] == [["set-up"], ["train"], ["train"]]


def test_a_node_that_runs_out_of_memory_goes_on_without_standbys_once(members):
    (node,) = members(
        [fails("MemoryError: std::bad_alloc; Cannot allocate memory", after=5)],
        retries=0,
        resumes_itself=True,
    )
    node.launcher.keep_standby = lambda ranks: 2**30
    assert (node.start().wait().cause, node.causes) == ("host-out-of-memory", ["host-out-of-memory"])
    assert "going on without save buffers and standby ranks" in node.output
