"""No route puts a secret where `ps` shows it."""

import json
import subprocess
import sys

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.importers.dstack.importing import import_task
from hostprep.jobs.targets.ray.exporting import export_job
from hostprep.jobs.targets.ray.options import ExportOptions


@pytest.fixture
def load(tmp_path):
    def run(**settings):
        job = {"name": "job", "command": ["true"], "secrets": ["TOKEN"], "webhook": "HOOK"} | settings
        (tmp_path / "job.yaml").write_text(json.dumps(job))
        return load_job(tmp_path / "job.yaml")

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {"expand": "TOKEN", "args": ["${TOKEN}"]},
        {"expand": "HOOK", "args": ["${HOOK}"]},
        {"setup": "export URL=https://me:$TOKEN@db", "expand": "URL", "args": ["${URL}"]},
        {"setup": "hf auth login --token $TOKEN"},
        {"setup": ['HEADER="Bearer ${TOKEN:-}"', 'true && curl -H "$HEADER" x | cat']},
        {"setup": 'login "$(printenv TOKEN)"'},
        {"setup": "login `echo $TOKEN`"},
        {"setup": "env A=$TOKEN login"},
        {"setup": "sh -c 'login $TOKEN'"},
        {"command": ["/bin/bash", "-ec", "python train.py --token=$TOKEN"]},
        {"command": ["env", "A=b", "sh"], "args": ["-c", 'exec python train.py "$TOKEN"']},
    ],
)
def test_a_job_that_would_pass_a_secret_as_an_argument_is_refused(load, settings):
    with pytest.raises(InputError, match=r"(TOKEN|HOOK) is a secret") as refused:
        load(**settings)
    assert "os.environ" in refused.value.remedy


@pytest.mark.parametrize(
    "script",
    [
        'printf %s "$TOKEN" | docker login --password-stdin',
        'echo "$TOKEN" > ~/.netrc',
        'login <<< "$TOKEN"',
        "cat > file <<END\n$TOKEN\nEND",
        'curl -H @<(echo "Bearer $TOKEN") x',
        "OTHER=$TOKEN login",
        'export OTHER=$TOKEN; [ -n "$OTHER" ] && test "$TOKEN"',
        "login ${TOKEN:+--private} ${#TOKEN} $TOKENIZER '$TOKEN'",
        'ID=$(KEY=$TOKEN whoami); login "$ID"',
    ],
)
def test_a_pipe_a_file_and_the_environment_are_fine(load, script):
    load(setup=script, command=["bash", "-c", script])


@pytest.mark.slow
def test_a_secret_that_only_the_launch_finds_in_a_variable_is_not_expanded(hostprep):
    (hostprep.folder / "vars.sh").write_text("URL=https://me:$TOKEN@db")
    job = {"name": "job", "python": sys.executable, "command": ["touch", "ran", "${URL}"]}
    job |= {"setup": ". ./vars.sh", "expand": "URL", "secrets": "TOKEN"}
    (hostprep.folder / "job.yaml").write_text(json.dumps(job))
    done = hostprep("job", "run", "job.yaml", status=1, env={"TOKEN": "hunter2"})
    assert "URL holds the secret TOKEN" in done.stdout
    assert not (hostprep.folder / "ran").exists()


def imported(folder, command, env):
    (folder / "train.py").write_text("")
    (folder / "task.yml").write_text(json.dumps({"type": "task", "commands": [command], "env": env}))
    result = import_task(folder / "task.yml")
    (folder / "job.yaml").write_text(result.text)
    return dict(result.remarks)


@pytest.mark.parametrize("value", ["$HF_TOKEN", "${{ secrets.LOGIN }}"])
def test_an_import_tells_of_a_secret_in_the_arguments(tmp_path, value):
    remarks = imported(tmp_path, f"python train.py --token {value}", ["HF_TOKEN", "LOGIN"])
    assert "is a secret" in remarks["the job does not load yet"]


def test_an_import_asks_for_the_value_of_a_bare_setting_in_the_arguments(tmp_path):
    assert "MODEL" in imported(tmp_path, "python train.py --model $MODEL", ["MODEL", "HF_TOKEN"])
    job = load_job(tmp_path / "job.yaml").settings
    assert (job.secrets, job.expand) == (["HF_TOKEN"], ["MODEL"])
    unset = subprocess.run(["bash", "-c", job.setup[0]], env={}, capture_output=True, text=True)
    assert (bool(unset.returncode), "give it a value" in unset.stderr) == (True, True)


def test_the_command_that_an_export_prints_hands_kubectl_no_value(load, tmp_path):
    (tmp_path / "train.py").write_text("")
    job = load(command=None, script="train.py", webhook=None)
    (step,) = (
        s for s in export_job(job, ExportOptions(True), tmp_path / "out").next_steps if " secret " in s
    )
    kubectl = 'kubectl() { echo "$@"; cat "${5##*=}"; }; '
    said = subprocess.check_output(["bash", "-c", kubectl + step], env={"TOKEN": "a b'c"}, text=True)
    arguments, _, content = said.partition("\n")
    assert ("a b" in arguments, content) == (False, "a b'c")
