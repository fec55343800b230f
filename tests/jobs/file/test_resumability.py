"""What a job's source tells of whether hostprep can resume it."""

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.file.resumability import can_resume


def job_with(folder, entry, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "job.yaml").write_text(f"name: j\n{entry}\n")
    return folder / "job.yaml"


@pytest.mark.parametrize("entry", ["script: train.py", "command: [python3, -u, train.py]"])
def test_checkpoints_are_refused_for_a_script_that_nothing_can_resume(tmp_path, entry):
    files = {"train.py": "import torch, model", "model.py": "from transformers import GPT2LMHeadModel"}
    assert can_resume(load_job(job_with(tmp_path, entry, files))) is False
    with pytest.raises(InputError, match=r"job\.yaml:3.*no effect"):
        load_job(job_with(tmp_path, f"{entry}\ncheckpoints: {{every: 30m}}", files))
    copied = load_job(job_with(tmp_path, f"{entry}\ncheckpoints: {{copy_to: 's3://results'}}", files))
    assert copied.settings.checkpoints.copy_to == "s3://results"


@pytest.mark.parametrize(
    "files",
    [
        {"train.py": "from trl import SFTTrainer"},
        {"train.py": "import inner", "inner.py": "from hostprep_loop import Loop"},
        {"train.py": "exec(open('real.py').read())", "real.py": "from transformers import Trainer"},
        {"train.py": "import axolotl"},
        {"train.py": "import subprocess"},
        {"train.py": "print 'not Python'"},
    ],
)
def test_a_script_that_may_reach_a_trainer_keeps_its_checkpoints(tmp_path, files):
    assert can_resume(load_job(job_with(tmp_path, "script: train.py\ncheckpoints: {keep: 1}", files))) is None
