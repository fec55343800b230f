"""Starts, restarts and stops, with small stand-in jobs under the real supervisor."""

import os
import select
import signal
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.errors import HostprepError
from hostprep.node.supervisor import supervise
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts, is_running, wait_for

SAVES_ON_REQUEST = """
seal(4)
print("idling", flush=True)
while not channel.stop_requested():
    time.sleep(0.02)
seal(7, "stopped")
time.sleep(600)
"""
IGNORES_SIGTERM = "signal.signal(signal.SIGTERM, signal.SIG_IGN); idle()"


def worker(spec, attempt):
    return int(Path(spec.workdir, f"worker-{attempt}").read_text())


def reboot(run):
    Path(run.spec.state_dir, "state.json").write_text(replace(run.state, boot_id="an earlier boot").dumps())


def kill(run):
    run.process.kill()
    run.wait(-signal.SIGKILL)


def systemctl_saying(tmp_path, answer):
    program = tmp_path / "bin" / "systemctl"
    program.parent.mkdir()
    program.write_text(f"#!/bin/sh\necho {answer}\n")
    program.chmod(0o755)
    return {"PATH": f"{program.parent}:{os.environ['PATH']}"}


def test_a_finished_job_runs_again_only_for_a_new_token(supervisors, job):
    spec = job("seal(100)")
    run = supervisors.start(spec).wait()
    assert (run.state.phase, run.state.step, run.state.max_steps, run.state.loss) == (
        "finished",
        100,
        100,
        0.5,
    )
    assert Path(spec.state_dir, "state.json").stat().st_mode & 0o777 == 0o644
    supervisors.start(spec).wait()
    assert attempts(spec) == 1
    assert supervisors.start(spec, "second").wait().state.start_token == "second"
    assert attempts(spec) == 2


def test_a_failing_job_is_retried_and_then_fails_with_its_last_lines(supervisors, job):
    spec = job("print('attempt', attempt); sys.exit(3)")
    state = supervisors.start(spec).wait(EXIT_GAVE_UP).state
    assert (state.phase, state.restarts, state.last_output) == ("failed", 1, ["attempt 2"])
    assert state.reason == "the command exited with status 3 (2 failures with no new checkpoint)"


def test_a_refusal_is_not_retried(supervisors, job):
    spec = job("channel.send(Heartbeat('refused', refusal='no checkpoint is usable')); idle()")
    assert supervisors.start(spec).wait(EXIT_GAVE_UP).state.reason == "no checkpoint is usable"
    assert attempts(spec) == 1


def test_no_worker_outlives_its_attempt(supervisors, job):
    spec = job("start_worker(); idle() if attempt == 2 else os.kill(os.getpid(), signal.SIGKILL)")
    run = supervisors.start(spec).wait_for_output("idling")
    assert "attempt failed because the command died of signal 9" in run.output
    assert (is_running(worker(spec, 1)), is_running(worker(spec, 2))) == (False, True)
    run.stop()
    assert not is_running(worker(spec, 2))


def test_the_orphans_of_a_killed_supervisor_die_before_the_next_run(supervisors, job):
    spec = job("start_worker(); idle()")
    kill(supervisors.start(spec).wait_for_output("idling"))
    assert is_running(worker(spec, 1))
    supervisors.start(spec, "second").wait_for_output("idling")
    assert not is_running(worker(spec, 1))


def test_a_supervisor_that_keeps_being_killed_ends_as_failed(supervisors, job):
    spec = job("idle()")
    for restarts in (0, 1):
        run = supervisors.start(spec).wait_for_output("idling")
        assert run.state.restarts == restarts
        kill(run)
    state = supervisors.start(spec).wait(EXIT_GAVE_UP).state
    assert state.reason == "the supervisor was killed (2 failures with no new checkpoint)"


def test_a_second_supervisor_is_refused(supervisors, job):
    run = supervisors.start(job("idle()")).wait_for_output("idling")
    with pytest.raises(HostprepError, match="already running"):
        supervise(run.spec, "second")
    assert run.state.start_token == "first"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_stop_lets_the_ranks_save_and_runs_nothing_after_them(supervisors, job, number):
    spec = job(SAVES_ON_REQUEST)
    spec = replace(spec, command=["sh", "-c", '"$@"; touch published', "sh", *spec.command])
    run = supervisors.start(spec).wait_for_output("idling")
    wait_for(lambda: run.state.step == 4)
    state = run.stop(number).state
    assert (state.phase, state.reason) == ("stopped", "asked to stop; saved at step 7")
    assert state.checkpoint == f"{spec.output_dir}/checkpoint-7"
    assert not Path(spec.workdir, "published").exists()


def test_a_program_behind_a_shell_gets_time_to_save_and_its_status_0_is_no_finish(supervisors, job):
    spec = job("signal.signal(15, lambda *_: (time.sleep(0.5), Path('saved').touch(), sys.exit(0))); idle()")
    for token, wrapper in (("alone", []), ("wrapped", ["sh", "-c", '"$@"; true', "sh"])):
        run = supervisors.start(replace(spec, command=[*wrapper, *spec.command]), token)
        assert run.wait_for_output("idling").stop().state.phase == "stopped"
        Path(spec.workdir, "saved").unlink()


def test_a_job_that_ignores_a_stop_is_killed_at_the_timeout(supervisors, job):
    run = supervisors.start(job(IGNORES_SIGTERM, stop_timeout=1)).wait_for_output("idling").stop()
    assert "did not stop in time" in run.output
    assert run.state.phase == "stopped"


def test_a_second_ctrl_c_kills(supervisors, job):
    run = supervisors.start(job(IGNORES_SIGTERM, stop_timeout=3600)).wait_for_output("idling")
    run.process.send_signal(signal.SIGINT)
    assert run.wait_for_output("stopping").stop(signal.SIGINT).state.phase == "stopped"


@pytest.mark.parametrize("phase", ["stopped", "failed"])
def test_a_stopped_or_failed_job_sits_out_a_boot_but_runs_when_started_by_hand(supervisors, job, phase):
    spec = job(f"if attempt == 1: {'idle()' if phase == 'stopped' else 'sys.exit(1)'}", retries=0)
    run = supervisors.start(spec)
    reboot(run.wait_for_output("idling").stop() if phase == "stopped" else run.wait(EXIT_GAVE_UP))
    assert (supervisors.start(spec).wait().state.phase, attempts(spec)) == (phase, 1)
    assert (supervisors.start(spec).wait().state.phase, attempts(spec)) == ("finished", 2)


def test_a_job_interrupted_by_a_shutdown_goes_on_at_the_next_boot(tmp_path, supervisors, job):
    spec = job("if attempt == 1: idle()", retries=0)
    run = supervisors.start(spec, env=systemctl_saying(tmp_path, "stopping")).wait_for_output("idling").stop()
    assert run.state.phase == "interrupted"
    reboot(run)
    state = supervisors.start(spec).wait().state
    assert (state.phase, state.restarts) == ("finished", 1)


def test_vanished_checkpoints_fail_every_start_until_they_are_back(tmp_path, supervisors, job):
    spec = job("seal(4); sys.exit(attempt == 1)", retries=0)
    supervisors.start(spec).wait(EXIT_GAVE_UP)
    (tmp_path / "out").rename(tmp_path / "unmounted")
    for token in ("first", "second"):
        assert "now holds no checkpoint" in supervisors.start(spec, token).wait(EXIT_GAVE_UP).state.reason
    (tmp_path / "unmounted").rename(tmp_path / "out")
    assert (supervisors.start(spec, "third").wait().state.phase, attempts(spec)) == ("finished", 2)


def test_systemd_hears_ready_after_the_state_is_written_and_the_watchdog_during_a_stop(
    tmp_path, supervisors, job
):
    name = f"hostprep-test-{os.getpid()}"
    env = {"NOTIFY_SOCKET": f"@{name}", "WATCHDOG_USEC": "200000", **systemctl_saying(tmp_path, "running")}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{name}")
        systemd.settimeout(60)
        run = supervisors.start(job(IGNORES_SIGTERM), env=env)
        wait_for(lambda: systemd.recv(64) == b"READY=1")
        assert (run.state.phase, run.state.start_token) == ("running", "first")
        run.wait_for_output("idling").process.terminate()
        run.wait_for_output("stopping")
        while select.select([systemd], [], [], 0)[0]:
            systemd.recv(64)
        assert [systemd.recv(64) for _ in range(3)] == [b"WATCHDOG=1"] * 3
        reboot(run.stop(signal.SIGINT))
        idle = supervisors.start(run.spec, env=env)
        wait_for(lambda: systemd.recv(64) == b"READY=1")
        assert idle.wait().state.phase == "stopped"
