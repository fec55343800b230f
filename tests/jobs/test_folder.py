import io
import os
import tarfile

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.folder import pack


def job_with(top, files, settings=""):
    for name, text in (
        {"job/job.yaml": f"name: demo\nscript: train.py\n{settings}", "job/train.py": ""} | files
    ).items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return load_job(top / "job/job.yaml")


def members(archive):
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        return {member.name: member for member in opened}


def test_what_is_ignored_private_or_output_stays_behind(tmp_path):
    left_out = [
        "a.ckpt",
        ".env",
        ".env.prod",
        "hosts.ini",
        "venv/pyvenv.cfg",
        "runs/demo/x",
        "sub/.git/config",
    ]
    files = {f"job/{name}": "" for name in [*left_out, "keep.ckpt", "sub/é.py"]}
    rules = {".git/HEAD": "", ".gitignore": "*.ckpt", "job/.hostprepignore": "!keep.ckpt\n!.env"}
    archive = pack(job_with(tmp_path, files | rules), [tmp_path / "job/hosts.ini"])
    assert sorted(members(archive)) == [".hostprepignore", "job.yaml", "keep.ckpt", "sub/é.py", "train.py"]


def test_a_link_is_copied_as_a_link(tmp_path):
    job = job_with(tmp_path, {"secret": "hush"})
    (tmp_path / "job/data").symlink_to("../secret")
    assert members(pack(job))["data"].linkname == "../secret"


def test_the_archive_changes_only_with_the_content(tmp_path):
    job = job_with(tmp_path, {})
    first = pack(job)
    os.utime(tmp_path / "job/train.py", (1, 1))
    assert pack(job) == first
    (tmp_path / "job/train.py").write_text("x")
    assert pack(job) != first


def test_the_cap_names_what_is_large(tmp_path):
    with pytest.raises(InputError, match=r"The largest: data \(2 KiB\)"):
        pack(job_with(tmp_path, {"job/data/a": "x" * 2048}, "max_upload: 1KiB"))


def test_an_ignored_script_is_an_error(tmp_path):
    with pytest.raises(InputError, match=r"train\.py would not be copied"):
        pack(job_with(tmp_path, {"job/.gitignore": "*.py"}))
