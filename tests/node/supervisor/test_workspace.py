"""What the job finds when it starts: its code, files, environment and the runtime."""

import io
import json
import os
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import psutil
import pytest

import hostprep
from hostprep.errors import HostprepError
from hostprep.node.supervisor.code import unpack
from hostprep.protocol.job_spec import EXIT_GAVE_UP


def write_archive(path, files):
    with tarfile.open(path, "w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text), 0o755 if text.startswith("#!") else 0o644
            tar.addfile(member, io.BytesIO(text.encode()))
    return path


def deploy(tmp_path, files):
    unpack(write_archive(tmp_path / "code.tar.gz", files), tmp_path / "work", tmp_path / "code.json")


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_new_deployment_replaces_the_old_code_and_spares_the_jobs_own_files(tmp_path):
    deploy(tmp_path, {"train.py": "one", "old/gone.py": "", "lib/gone.py": "", "tool": "a file"})
    (tmp_path / "work/lib/result.txt").write_text("mine")
    deploy(tmp_path, {"train.py": "two", "tool/main.py": "a folder", "old": "a file"})
    assert tree(tmp_path / "work") == {
        "train.py": "two",
        "tool/main.py": "a folder",
        "old": "a file",
        "lib/result.txt": "mine",
    }


def test_a_deployed_file_that_the_job_has_advanced_is_never_lost(tmp_path):
    deploy(tmp_path, {"train.py": "one", "kept": "3", "dropped": "3", "replaced": "3"})
    for name in ("kept", "dropped", "replaced", "new"):
        (tmp_path / "work" / name).write_text("900")
    deploy(tmp_path, {"train.py": "two", "kept": "3", "replaced": "4", "new": "4"})
    assert tree(tmp_path / "work") == {"train.py": "two", "replaced": "4", "new": "4"} | dict.fromkeys(
        ["kept", "dropped", "replaced.replaced-1", "new.replaced-1"], "900"
    )


def test_the_same_archive_is_unpacked_again_if_a_file_is_gone(tmp_path):
    deploy(tmp_path, {"train.py": "one"})
    script = tmp_path / "work/train.py"
    script.unlink()
    unpack(tmp_path / "code.tar.gz", tmp_path / "work", tmp_path / "code.json")
    assert script.read_text() == "one"


@pytest.mark.parametrize("name", ["../outside", "{tmp_path}/outside"])
def test_an_archive_that_reaches_outside_is_refused_before_anything_is_written(tmp_path, name):
    with pytest.raises(HostprepError, match="outside the job's folder"):
        deploy(tmp_path, {"train.py": "", name.format(tmp_path=tmp_path): ""})
    assert [path.name for path in tmp_path.iterdir()] == ["code.tar.gz"]


def test_a_program_from_the_archive_runs_with_its_files_in_place(tmp_path, supervisors, job):
    archive = write_archive(
        tmp_path / "code.tar.gz", {"run.sh": "#!/bin/sh\ncat ../state/note; ls -d ../out"}
    )
    spec = job(command=["./run.sh"], code_archive=str(archive), files={"note": "hello\n"})
    assert "hello\n../out\n" in supervisors.start(spec).wait().output


def test_the_job_gets_its_environment_and_secrets_that_show_nowhere_else(tmp_path, supervisors, job):
    secrets = tmp_path / "secrets.json"
    secrets.write_text(json.dumps({"HF_TOKEN": "hf_very_secret"}))
    code = "Path('env').write_text(json.dumps(dict(os.environ))); sys.exit('bad ' + os.environ['HF_TOKEN'])"
    spec = job(code, env={"COLOUR": "blue"}, secrets_file=str(secrets), retries=0)
    systemd = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "9000000", "WATCHDOG_PID": "1"}
    run = supervisors.start(spec, env={"COLOUR": "red", **systemd}).wait(EXIT_GAVE_UP)
    env = json.loads((tmp_path / "work/env").read_text())
    assert (env["HF_TOKEN"], env["COLOUR"]) == ("hf_very_secret", "blue")
    assert env["PATH"].split(":")[0] == os.path.dirname(sys.executable)
    assert not set(systemd) & set(env)
    assert run.state.last_output == ["bad ***"]
    assert "hf_very_secret" not in run.output


def test_the_lock_of_a_killed_build_is_gone_at_the_next_attempt(supervisors, job):
    code = """
lock = Path(os.environ["TORCH_EXTENSIONS_DIR"], "cpu_adam", "lock")
if not lock.parent.exists():
    lock.parent.mkdir(parents=True)
    lock.touch()
sys.exit(lock.exists())
"""
    assert supervisors.start(job(code)).wait().state.restarts == 1


@pytest.mark.parametrize("setting", ["python", "command", "output_dir", "code_archive", "secrets_file"])
def test_a_missing_piece_fails_the_job_at_once_and_is_named(tmp_path, supervisors, job, setting):
    (tmp_path / "file").touch()
    path = str(tmp_path / "file" / "nothing")
    state = (
        supervisors.start(job(**{setting: [path] if setting == "command" else path})).wait(EXIT_GAVE_UP).state
    )
    assert (state.phase, state.restarts) == ("failed", 0)
    assert path in state.reason


def test_the_runtime_keeps_the_users_sitecustomize_and_loads_nothing_early(tmp_path, supervisors, job):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/sitecustomize.py").write_text("OWNER = 'the user'")
    code = "import sys, sitecustomize; print(sitecustomize.OWNER, '_hostprep_runtime' in sys.modules)"
    spec = job(command=[sys.executable, "-c", code], env={"PYTHONPATH": str(tmp_path / "own")})
    assert "the user False\n" in supervisors.start(spec).wait().output


@pytest.mark.parametrize("runtime", [True, False])
def test_a_trainer_that_cannot_be_hooked_gets_a_warning_unless_the_runtime_is_off(
    tmp_path, supervisors, job, runtime
):
    (tmp_path / "work/transformers").mkdir(parents=True)
    for name in ("transformers/__init__.py", "transformers/trainer.py"):
        (tmp_path / "work" / name).touch()
    run = supervisors.start(
        job(command=[sys.executable, "-c", "import transformers.trainer"], runtime=runtime)
    )
    assert ("WARNING: cannot hook transformers.trainer" in run.wait().output) is runtime


def test_the_supervisor_works_from_a_zip_file_with_only_psutil_beside_it(tmp_path, supervisors, job):
    package = Path(hostprep.__file__).parent
    with zipfile.ZipFile(tmp_path / "node.pyz", "w") as bundle:
        for path in package.rglob("*.py"):
            bundle.write(path, path.relative_to(package.parent))
    shutil.copytree(Path(psutil.__file__).parent, tmp_path / "site/psutil")
    env = {"PYTHONPATH": f"{tmp_path}/node.pyz:{tmp_path}/site"}
    assert supervisors.start(job("seal(4)"), env=env, python=[sys.executable, "-S"]).wait().state.step == 4


def test_the_jobs_own_files_in_the_state_folder_are_private(supervisors, job):
    spec = job(files={"setup.json": "private"})
    supervisors.start(spec).wait()
    assert Path(spec.state_dir, "setup.json").stat().st_mode & 0o077 == 0
