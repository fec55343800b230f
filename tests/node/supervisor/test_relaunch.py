"""Commands that hostprep cannot resume."""

import signal
import sys
from pathlib import Path

import pytest

from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts

pytestmark = pytest.mark.slow

SAVE = """
def save(name, text="step 90"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
"""


@pytest.mark.parametrize(
    "name", ["../out/model", "../out/logs/last.ckpt", "out/ckpt.pt", "../named/w.pt", "runs/own/ckpt.pkl"]
)
def test_one_that_has_saved_is_not_relaunched_until_it_says_that_it_resumes(supervisors, job, tmp_path, name):
    code = f"{SAVE}\nsave({name!r})\nsys.exit(attempt == 1)"
    env = {"WHERE": str(tmp_path / "named")}
    state = supervisors.start(spec := job(code, env=env)).wait(EXIT_GAVE_UP).state
    assert (Path(name).name in state.reason, "`resume: self`" in state.remedy) == (True, True)
    state = supervisors.start(spec, "second").wait(EXIT_GAVE_UP).state
    assert (state.cause, state.resume, attempts(spec)) == ("cannot-resume", "no", 1)
    assert supervisors.start(job(code, env=env, resumes_itself=True), "third").wait().state.resume == "self"


def test_a_failure_before_any_training_does_not_tell_the_level(supervisors, job):
    run = supervisors.start(job("import not_installed", retries=0)).wait(EXIT_GAVE_UP)
    assert (run.state.resume, "resume: level" in run.output) == ("unknown", False)
    assert supervisors.start(job("pass"), "second").wait().state.resume == "no"


def test_one_that_has_saved_only_logs_is_relaunched(supervisors, job):
    logs = [
        "../out/train.log",
        "../out/metrics.jsonl",
        "../out/tb/events.out.tfevents.1",
        "wandb/run/config",
        "log.txt",
    ]
    spec = job(f"{SAVE}\nfor name in {logs}: save(name)\nsys.exit(attempt == 1)")
    assert supervisors.start(spec).wait().state.restarts == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_neither_a_stop_nor_a_killed_supervisor_lets_it_begin_again(supervisors, job, number):
    spec = job(f"{SAVE}\nsave('../out/model.pt'); idle()")
    run = supervisors.start(spec).wait_for_output("idling")
    run.process.send_signal(number)
    run.process.wait()
    state = supervisors.start(spec).wait(EXIT_GAVE_UP).state
    assert (state.cause, attempts(spec)) == ("cannot-resume", 1)


def test_a_finished_one_runs_again_only_as_a_new_run_and_its_results_are_set_aside(
    supervisors, job, tmp_path
):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/input.csv").write_text("the user's")
    spec = job(f"{SAVE}\nfor name in ('../out/final/model', 'ckpt.pt'): save(name, str(attempt))")
    supervisors.start(spec).wait()
    for token in ("second", "third accept-changes"):
        assert supervisors.start(spec, token).wait(EXIT_GAVE_UP).state.cause == "has-finished"

    supervisors.start(spec, "fourth from-step=0").wait()

    aside = {path.name: path.read_text() for path in tmp_path.glob("out/_set_aside/**/*") if path.is_file()}
    assert aside == {"model": "1", "ckpt.pt": "1"}
    assert [(tmp_path / "out" / name).read_text() for name in ("final/model", "input.csv")] == [
        "2",
        "the user's",
    ]


def test_a_finished_one_that_resumes_itself_goes_on_when_asked(supervisors, job, tmp_path):
    spec = job(f"{SAVE}\nsave('../out/model', str(attempt))", resumes_itself=True)
    supervisors.start(spec).wait()
    assert "--accept-changes" in supervisors.start(spec, "second").wait(EXIT_GAVE_UP).state.remedy
    supervisors.start(spec, "third accept-changes").wait()
    assert [path.read_text() for path in sorted(tmp_path.glob("out/**/model"))] == ["1", "2"]


def test_exit_status_0_after_anothers_sigterm_is_no_finish(supervisors, job, tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, signal, sys\n"
        "signal.signal(signal.SIGTERM, handler := lambda *_: sys.exit(0))\n"
        "assert signal.getsignal(signal.SIGTERM) is handler\n"
        "signal.raise_signal(signal.SIGTERM)\n"
    )
    spec = job(command=[sys.executable, str(tmp_path / "train.py")], retries=0)
    assert "caught a SIGTERM" in supervisors.start(spec).wait(EXIT_GAVE_UP).state.reason


def test_a_helper_that_the_script_ends_with_sigterm_does_not_fail_it(supervisors, job, tmp_path):
    (tmp_path / "server.py").write_text(
        "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(0))\nsignal.raise_signal(15)\n"
    )
    spec = job(f"subprocess.run([sys.executable, {str(tmp_path / 'server.py')!r}], check=True)")
    assert supervisors.start(spec).wait().state.restarts == 0


def test_checkpoint_settings_that_had_no_effect_fail_the_job(supervisors, job):
    assert "had no effect" in supervisors.start(job(keep=2)).wait(EXIT_GAVE_UP).state.reason


def test_the_list_of_packages_is_not_in_the_way_of_a_script_that_wants_an_empty_folder(
    supervisors, job, tmp_path
):
    (python := tmp_path / "env/bin/python").parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    (tmp_path / "env/hostprep-requirements.lock").write_text("torch==2.6.0\n")
    spec = job("sys.exit(bool(os.listdir('../out')) or attempt == 1)", python=str(python))
    assert supervisors.start(spec).wait().state.restarts == 1
    assert (tmp_path / "out/hostprep-requirements.lock").read_text() == "torch==2.6.0\n"
