"""The fixtures that tests of every part use."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.places import memory_folder
from tests.stand_ins.fleet import StandInFleet, pretend_to_chown
from tests.stand_ins.machine import StandInMachine

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking a plan that is crashed at every step takes many minutes.
    phases=[Phase.explicit, Phase.generate],
)
settings.load_profile("seeded")


@pytest.fixture
def machine(tmp_path):
    return StandInMachine(tmp_path / "root")


@pytest.fixture
def copy_folder():
    """An empty folder for `checkpoints.copy_to`, on another file system than tmp_path."""
    with memory_folder() as folder:
        yield folder


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """Three stand-in nodes behind the in-process transport."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    pretend_to_chown(monkeypatch)
    return StandInFleet(tmp_path, 3)


@pytest.fixture
def hostprep(tmp_path):
    """Runs the real command in an empty folder, with its state kept beside that folder."""
    folder = tmp_path / "project"
    folder.mkdir()

    def run(*arguments, status=0, env=None):
        private = {"XDG_STATE_HOME": str(tmp_path / "state"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-m", "hostprep", *map(str, arguments)],
            cwd=folder,
            env=os.environ | private | (env or {}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert status is None or done.returncode == status, done.stdout + done.stderr
        return done

    run.folder = folder
    return run


@pytest.fixture(scope="session")
def captures():
    folder = Path(__file__).parents[2] / "shared" / "captures"
    if not folder.is_dir():
        pytest.skip("../shared/captures is not there")
    return folder
