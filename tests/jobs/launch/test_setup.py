"""`setup`, `expand` and `requires`, under the real command."""

import json
import sys

import pytest

from tests.stand_ins.wheels import write_wheel

pytestmark = pytest.mark.slow

SHOW = "import json, os, sys; print('seen', json.dumps([os.getcwd(), os.environ.get('MADE'), sys.argv[1:]]))"


@pytest.fixture
def run(hostprep):
    def run(*flags, status=0, env=None, **settings):
        job = {"name": "job", "python": sys.executable, "command": ["python", "-c", SHOW], "retries": 0}
        (hostprep.folder / "job.yaml").write_text(json.dumps(job | settings))
        done = hostprep("job", "run", "job.yaml", *flags, status=status, env=env)
        return done.stdout + done.stderr

    run.folder = hostprep.folder
    return run


def seen(output):
    return json.loads(output.split("\nseen ")[1].splitlines()[0])


def test_each_command_runs_once_and_its_folder_and_variables_hold_at_every_launch(run):
    setup = ["echo once >> log", "mkdir sub && cd sub", "export MADE='a b'"]
    for _ in range(2):
        output = run(setup=setup, expand=["MADE"], args=["${MADE}", "${HOME}"])
        assert seen(output) == [str(run.folder / "sub"), "a b", ["a b", "${HOME}"]]
    assert (run.folder / "log").read_text() == "once\n"


def test_a_command_that_fails_is_named_and_only_it_and_those_after_it_run_again(run):
    setup = ["echo first >> log", "test -e fixed", "echo last >> log"]
    assert "`test -e fixed` ended with status 1" in run(setup=setup, status=1)
    (run.folder / "fixed").touch()
    run(setup=setup)
    assert (run.folder / "log").read_text() == "first\nlast\n"


def test_a_secret_in_an_exported_variable_is_not_stored(run, tmp_path):
    for token in ("first-secret", "other-secret"):
        check = f"import os; assert os.environ['MADE'] == 'x:' + {token[::-1]!r}[::-1]"
        run(
            setup=["export MADE=x:$TOKEN"],
            secrets=["TOKEN"],
            command=["python", "-c", check],
            env={"TOKEN": token},
        )
    assert not [path for path in (tmp_path / "state").rglob("*.json") if "first-secret" in path.read_text()]


def test_the_runtime_outlives_a_pythonpath_of_the_set_ups_own(run):
    run(setup=["export PYTHONPATH=/elsewhere"], command=["python", "-c", "import _hostprep_runtime"])


def test_what_pip_installs_is_the_jobs_alone(run):
    write_wheel(run.folder, "toyonly", "1.0")
    shows = [
        "python",
        "-c",
        "import importlib.metadata as m, psutil; print(m.distribution('toyonly').locate_file('x'))",
    ]
    assert "/setup-env/" in run(setup=["pip install --no-index --find-links . toyonly"], command=shows)
    assert "No package metadata was found" in run(command=shows, status=1)


def test_a_node_that_lacks_what_the_job_requires_is_refused_before_anything_runs(run):
    wanted = {"requires": {"memory": "900TiB", "cpus": 1}, "setup": ["touch ran"]}
    assert "the job requires 900" in run(**wanted, status=1)
    assert not (run.folder / "ran").exists()
    run("--force", **wanted)
    assert (run.folder / "ran").exists()
