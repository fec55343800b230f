"""The commands that need no node."""

import io
import json
import os
import pty
import subprocess
import sys
import tarfile

import pytest

from hostprep.cli.terminal import printable
from hostprep.config.loading import load_settings
from hostprep.config.schema import Config
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.folder import pack


def imported_by(hostprep, *arguments):
    report = hostprep(*arguments, status=None, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in report.splitlines()}


def test_help_imports_nothing_heavy(hostprep):
    imported = imported_by(hostprep, "--help")
    assert "typer" in imported
    assert not imported & {"ansible", "torch", "pydantic", "jinja2"}


def test_doctor_here_needs_no_ansible(hostprep):
    imported = imported_by(hostprep, "doctor")
    assert "pydantic" in imported
    assert "ansible" not in imported


def test_doctor_here_gives_every_problem_evidence(hostprep):
    done = hostprep("doctor", "--json", status=None)
    (host,) = json.loads(done.stdout)["hosts"]
    statuses = {finding["id"]: finding["status"] for finding in host["findings"]}
    assert {"gpu.driver", "gpu.count", "disk.space", "units.failed"} <= set(statuses)
    assert done.returncode == ("fail" in statuses.values())
    for finding in host["findings"]:
        assert list(finding) == ["id", "status", "summary", "evidence", "remedy"]
        assert finding["evidence"] or finding["status"] in ("pass", "skip")


def test_init_writes_files_that_load_and_keeps_those_that_exist(hostprep):
    (hostprep.folder / "hosts.ini").write_text("mine\n")
    assert "kept  hosts.ini" in hostprep("init").stdout
    assert (hostprep.folder / "hosts.ini").read_text() == "mine\n"
    assert load_settings(hostprep.folder / "hostprep.yaml").config.model_dump() == Config().model_dump()
    assert load_job(hostprep.folder / "job/job.yaml").settings.name == "example"


def test_the_starters_commented_lines_are_valid_too(hostprep):
    hostprep("init")
    for name, load in (("hostprep.yaml", load_settings), ("job/job.yaml", load_job)):
        path = hostprep.folder / name
        lines = path.read_text().splitlines()
        path.write_text(
            "\n".join(lines[:2] + [line.replace("# ", "", line.strip()[:1] == "#") for line in lines[2:]])
        )
        assert load(path)


@pytest.mark.parametrize(("ending", "status"), [("0", 0), ("3", 1)])
def test_job_run_passes_arguments_and_reports_the_ending(hostprep, ending, status):
    script = "import sys; print(sys.argv[2]); sys.exit(int(sys.argv[1]))"
    job = {"name": "demo", "command": ["python", "-c", script], "args": [ending, "$HOME `id`"], "retries": 0}
    (hostprep.folder / "job.yaml").write_text(json.dumps(job | {"python": sys.executable}))
    assert "$HOME `id`" in hostprep("job", "run", "job.yaml", status=status).stdout


def test_job_run_keeps_trials_and_the_job_itself_apart(hostprep):
    script = 'rm -f $HOSTPREP_OUTPUT_DIR/*.pt; echo "$LR" > $HOSTPREP_OUTPUT_DIR/model.pt'
    job = {"name": "demo", "command": ["sh", "-c", script], "output_dir": "out", "env": {"LR": "0"}}
    (hostprep.folder / "job.yaml").write_text(json.dumps(job | {"python": sys.executable}))
    hostprep("job", "run", "job.yaml")
    for rate in "12":
        hostprep("job", "run", "job.yaml", "--name", f"t{rate}", "--set", f"env.LR={rate}")
    hostprep("job", "run", "job.yaml", "--from-step", "0")

    forgetful = hostprep("job", "run", "job.yaml", "--name", "t1", "--from-step", "0", status=2)
    assert "was started with --set env.LR=1" in forgetful.stderr
    folders = ("out", "out.trials/t1", "out.trials/t2")
    assert "".join((hostprep.folder / at / "model.pt").read_text() for at in folders) == "0\n1\n2\n"
    with tarfile.open(fileobj=io.BytesIO(pack(load_job(hostprep.folder / "job.yaml")))) as archive:
        assert [name for name in archive.getnames() if name.startswith("out")] == []


def test_what_a_host_says_cannot_drive_the_terminal():
    assert printable("\x1b[2Jé\tx\r\n\x9b") == "\ufffd[2Jé\tx\n\ufffd"


@pytest.mark.parametrize(("typed", "answer"), [("y\n", "True"), ("\n", "False"), ("\x04", "False")])
def test_only_a_terminal_is_asked_and_the_default_is_no(typed, answer):
    ask = [sys.executable, "-c", "from hostprep.cli.terminal import confirmed; print(confirmed('Go?'))"]
    ours, theirs = pty.openpty()
    os.write(ours, typed.encode())
    assert (
        subprocess.run(ask, stdin=theirs, stderr=theirs, stdout=subprocess.PIPE, text=True).stdout
        == f"{answer}\n"
    )
    assert subprocess.run(ask, input=typed, capture_output=True, text=True).stdout == "True\n"
