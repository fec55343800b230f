"""The `resume:` and `outputs:` keys of a job file."""

import pytest

from hostprep.errors import InputError
from tests.jobs.test_folder import job_with


@pytest.mark.parametrize("placeholder", ['"{checkpoint}"', "{checkpoint}"])
def test_the_placeholder_needs_no_quotes(tmp_path, placeholder):
    lines = f"resume:\n  checkpoints: out/step_*\n  args: [--from, {placeholder}]\ncheckpoints: {{keep: 2}}"
    assert job_with(tmp_path, {}, lines).settings.resume.args == ["--from", "{checkpoint}"]


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ("resume: true", "write `self`, or the keys"),
        ("resume: {args: [--resume]}", r"resume\.checkpoints"),
        ("resume: {checkpoint: a.pt}", "checkpoints"),
        ("resume: {checkpoints: a.pt, args: ['{ckpt}']}", r"\{ckpt\} is not known"),
        ("resume: {checkpoints: a.pt, args: '--from {checkpoint}'}", "list"),
        ("resume: {checkpoints: 'out/**/a.pt'}", "not supported"),
        ("resume: {checkpoints: ./}", "the job's code"),
        ("resume: {checkpoints: $HOME/a.pt}", "only .HOSTPREP_OUTPUT_DIR"),
        ("resume: {checkpoints: a.pt}\nruntime: false", "needs the runtime"),
        ("resume: {checkpoints: a.pt}\ncheckpoints: {every: 5m}", "cannot make a script"),
        ("outputs: [samples]\ncheckpoints: {keep: 2, copy_to: /mnt}", "no effect"),
    ],
)
def test_what_cannot_work_is_refused_with_its_cause(tmp_path, lines, problem):
    with pytest.raises(InputError, match=problem):
        job_with(tmp_path, {}, lines)
