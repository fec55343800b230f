"""The plain script, through the real launchers."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.runs import make_spec, resumed_steps, slow, weights

pytestmark = pytest.mark.training

SCRIPT = str(Path(__file__).with_name("script.py"))


def run_script(supervisors, root, processes, env=None, args=(), status=0, **settings):
    spec = make_spec(root, None, processes=processes, script=SCRIPT, args=list(args), **settings)
    spec = replace(spec, env=spec.env | (env or {}))
    return supervisors.start(spec).wait(status)


def without_hostprep(folder, *args):
    folder.mkdir()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    ran = subprocess.run([sys.executable, SCRIPT, *args], cwd=folder, env=env, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return re.findall(r"weights sha256: (\w+)", ran.stdout)[-1]


@pytest.mark.parametrize(
    ("processes", "launcher", "package"),
    [slow(1, "accelerate", "pytorch_lightning"), slow(2, "accelerate", "lightning.pytorch")],
)
def test_kills_during_saves_end_with_the_weights_of_lightning_alone(
    tmp_path, supervisors, processes, launcher, package
):
    env = {"KILL_DURING_SAVE": "8,16", "LIGHTNING_PACKAGE": package}
    run = run_script(supervisors, tmp_path, processes, env, launcher=launcher)

    assert run.output.count("killed during the save") == 2
    assert f"Lightning runs {processes} rank" in run.output
    assert "hostprep: WARNING" not in run.output
    assert resumed_steps(run) == [4, 12]
    assert (run.state.phase, run.state.step, run.state.max_steps) == ("finished", 18, 18)
    assert steps_in(tmp_path / "out") == [16, 18]
    assert weights(run) == without_hostprep(tmp_path / "alone", "--devices", str(processes))


@pytest.mark.full
def test_two_nodes_that_share_no_folder(tmp_path, supervisors):
    common = {"processes": 1, "port": free_port(), "script": SCRIPT, "args": [], "launcher": "torchrun"}
    first, second = (make_spec(tmp_path / name, None, node=at, **common) for at, name in enumerate("ab"))
    second = replace(second, env=second.env | {"KILL_DURING_SAVE": "12"})
    runs = [supervisors.start(first), supervisors.start(second)]

    for run in runs:
        assert resumed_steps(run.wait()) == [8]
        assert "the nodes do not share" in run.output
    assert weights(runs[0]) == without_hostprep(tmp_path / "alone", "--devices", "2")
