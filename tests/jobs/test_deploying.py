"""From the job's folder to the node's: modes arrive, and local trials do not."""

import io
import json
import tarfile

import pytest

from hostprep.jobs.file.loading import load_job
from hostprep.jobs.folder import left_behind, pack
from hostprep.jobs.targets.ray.exporting import export_job
from hostprep.jobs.targets.ray.options import ExportOptions
from hostprep.jobs.trials import local_state_dir
from hostprep.node.supervisor.code import unpack
from hostprep.protocol.job_state import JobState
from tests.jobs.test_folder import job_with, members

LEFT = [
    "checkpoint-5/w",
    "out/checkpoint-10/w",
    "out/checkpoint-10/config.json",
    "out/checkpoint-20/w",
    "out/.checkpoint-30.saving",
    "out/.hostprep-run.json",
    "out/_set_aside/checkpoint-1.x/w",
    "out/_stages/2/w",
    "a b/.hostprep-runs/x",
    "a b/checkpoint-1/w",
    "runs/demo/model",
    "runs/demo/checkpoint-2/w",
    "runs/other/model",
    "runs/other/checkpoint-3/w",
]
KEPT = ["checkpoint-utils/a.py", "checkpoint.py", "runs/sweep.sh", "src/runs/lib/a.py", "out/notes"]


def deploy(top, modes):
    for name, mode in modes.items():
        (top / "job" / name).chmod(mode)
    (top / "code.tar.gz").write_bytes(pack(load_job(top / "job/job.yaml")))
    unpack(top / "code.tar.gz", top / "work", top / "code.json")
    return {name: (top / "work" / name).stat().st_mode & 0o7777 for name in modes}


def test_files_and_folders_keep_their_modes_at_each_deployment(tmp_path):
    job_with(tmp_path, {"job/key": "a", "job/tool": "", "job/vault/in/key": ""})
    for modes in (
        {"key": 0o644, "tool": 0o755, "vault": 0o755},
        {"key": 0o600, "tool": 0o750, "vault": 0o700},
        {"key": 0o400, "tool": 0o700, "vault": 0o750},
        {"key": 0o664, "tool": 0o644, "vault": 0o755},
    ):
        assert deploy(tmp_path, modes) == modes
    assert deploy(tmp_path, {"tool": 0o4777}) == {"tool": 0o775}


def test_a_private_file_that_has_changed_on_the_node_is_closed_too(tmp_path):
    job_with(tmp_path, {"job/kept": "a", "job/replaced": "a"})
    deploy(tmp_path, {"kept": 0o644, "replaced": 0o644})
    for name in ("work/kept", "work/replaced", "job/replaced"):
        (tmp_path / name).write_text(name)
    deploy(tmp_path, {"kept": 0o600, "replaced": 0o600})
    names = ("work/kept", "work/replaced", "work/replaced.replaced-1", "code.json")
    assert {(tmp_path / name).stat().st_mode & 0o777 for name in names} == {0o600}


@pytest.mark.parametrize("is_kuberay", [False, True])
def test_an_export_is_private_and_tells_what_it_leaves(tmp_path, is_kuberay):
    job = job_with(tmp_path, {"job/key": "", "job/out/checkpoint-1/w": ""})
    (tmp_path / "job/key").chmod(0o600)
    told = export_job(job, ExportOptions(is_kuberay), tmp_path / "export")
    archive = tmp_path / "export/code.tar.gz"
    assert (archive.stat().st_mode & 0o777, members(archive.read_bytes())["key"].mode) == (0o600, 0o600)
    assert "out/checkpoint-1" in dict(told.remarks)["the job's folder"]


@pytest.mark.parametrize(
    ("settings", "inputs"),
    [
        ({}, []),
        ({"args": ["--output_dir", "out", "--out-dir=runs/other", "--dir", "runs/demo", ".", "runs"]}, []),
        ({"args": ["--model", "./out/checkpoint-10/"]}, LEFT[1:3]),
        ({"args": ["--init=out/checkpoint-10/w"]}, LEFT[1:3]),
        ({"args": ["--init=a b/checkpoint-1"]}, ["a b/checkpoint-1/w"]),
        ({"args": ["--init", "best"]}, ["out/checkpoint-20/w"]),
        ({"args": ["--model", "runs/other"]}, ["runs/other/model"]),
        ({"args": ["--init", "runs/demo/checkpoint-2"]}, ["runs/demo/checkpoint-2/w"]),
        ({"script": "runs/other/model"}, ["runs/other/model"]),
        ({"env": {"BASE": "checkpoint-5"}}, ["checkpoint-5/w"]),
        ({"setup": "cp -r 'runs/other/checkpoint-3' base"}, ["runs/other/checkpoint-3/w"]),
        ({"script": None, "recipe": {"model": "out/checkpoint-10", "data": "org/rows"}}, LEFT[1:3]),
    ],
)
def test_what_trials_have_left_travels_only_if_the_job_names_it(tmp_path, settings, inputs):
    job_with(tmp_path, {f"job/{name}": "" for name in LEFT + KEPT})
    (tmp_path / "job/best").symlink_to("out/checkpoint-20")
    (tmp_path / "job/job.yaml").write_text(json.dumps({"name": "demo", "script": "train.py"} | settings))
    job = load_job(tmp_path / "job/job.yaml")
    assert set(members(pack(job))) == {"job.yaml", "train.py", "best", *KEPT, *inputs}
    assert "is not copied: " in next(left_behind(job))[0]


def test_a_relative_output_folder_stays_whole_and_a_clean_folder_has_nothing_to_tell(tmp_path):
    assert list(left_behind(job_with(tmp_path, {}))) == []
    job = job_with(tmp_path, {"job/out/model": ""}, "output_dir: out\nargs: [--save-to, out/model]")
    assert (sorted(members(pack(job))), next(left_behind(job))[0].endswith(": out")) == (
        ["job.yaml", "train.py"],
        True,
    )


def test_the_weights_that_a_plain_script_saved_in_a_trial_stay_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (folder := tmp_path / "job").mkdir()
    for name in ("train.py", "pretrained.pt", "ckpt.pt", "mine.pt"):
        (folder / name).write_text("")
    (folder / "job.yaml").write_text("name: j\nscript: train.py\n")
    (state_dir := local_state_dir("j", folder / "runs/j")).mkdir(parents=True)
    (state_dir / "state.json").write_text(
        JobState("failed", "", "", 0, saved=[str(folder / "mine.pt")]).dumps()
    )
    with tarfile.open(fileobj=io.BytesIO(pack(load_job(folder / "job.yaml")))) as archive:
        assert archive.getnames() == ["job.yaml", "pretrained.pt", "train.py"]


def test_something_large_that_an_ignore_file_keeps_out_is_named(tmp_path):
    large = "x" * 2**20
    files = {
        "data/train.bin": large,
        "small.bin": "x",
        "corpus/a": large,
        "env/pyvenv.cfg": large,
        "ckpt.pt": large,
    }
    files |= {
        ".gitignore": "*.bin\n*.pt\ncorpus/\nenv/\nwanted.dat",
        "wanted.dat": large,
        ".hostprepignore": "!*.dat",
    }
    ((told, remedy),) = left_behind(job_with(tmp_path, {f"job/{name}": text for name, text in files.items()}))
    assert (told.partition(": ")[2], "!PATH" in remedy) == ("corpus (1 MiB), data/train.bin (1 MiB)", True)


def test_a_trials_own_checkpoints_do_not_travel(tmp_path):
    files = {
        "job/out/step_5/w": "",
        "job/.hostprep-checkpoints/out.demo/checkpoint-5/w": "",
        "job/out/vocab": "",
    }
    job = job_with(tmp_path, files, "resume: {checkpoints: out/step_*}\nargs: [--to, out]")
    assert sorted(members(pack(job))) == ["job.yaml", "out/vocab", "train.py"]
