import json
import os
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

import pytest

from tests.node.supervisor.harness import wait_for
from tests.runtime.toy_job import HERE, ToyJob

# To run these tests on another release of Lightning.
INTERPRETER = os.environ.get("HOSTPREP_TEST_PYTHON", sys.executable)
PRELUDE = (
    "import json, os, random, shutil, signal, time, torch\nfrom pathlib import Path\nfrom lit import *\n"
)


class LightningJob(ToyJob):
    def __init__(self, root, supervisors, warm):
        super().__init__(root, supervisors, warm, INTERPRETER)
        shutil.copy(Path(__file__).with_name("lit.py"), self.work)

    def write(self, code):
        (self.work / "train.py").write_text(PRELUDE + textwrap.dedent(code))

    def start(self, code=None, **options):
        if code is not None:
            self.write(code)
        return super().start(**options)

    def stop(self, code, **changes):
        """For a script that asks for the stop itself."""
        self.write(code)
        run = self._supervisors.start(self.spec(**changes), uuid.uuid4().hex)
        wait_for(lambda: (self.work / "stop.log").exists() or run.process.poll() is not None, 300)
        self.output, self.state = run.stop().output, run.state
        assert self.state.phase == "stopped", self.output
        return self

    def without_hostprep(self, code):
        self.write(code)
        for name in ("steps.log", "weights.log"):
            (self.work / name).write_text("")
        env = os.environ | {"HOSTPREP_OUTPUT_DIR": str(self.out), "PYTHONPATH": ""}
        ran = subprocess.run(self.spec().command, cwd=self.work, env=env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        self.steps, self.weights = self._lines("steps.log"), dict(self._lines("weights.log"))
        return self

    def noted(self):
        """What the script has passed to note()."""
        return json.loads((self.work / "note.json").read_text())


@pytest.fixture(scope="session")
def warm_lightning():
    address = uuid.uuid4().hex
    command = [INTERPRETER, "-u", HERE / "warm_python.py", "serve", address, "lightning.pytorch"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert b"ready\n" in server.stdout
        yield address
        server.kill()


@pytest.fixture
def job(tmp_path, supervisors, warm_lightning):
    return LightningJob(tmp_path / "job", supervisors, warm_lightning)


@pytest.fixture
def alone(tmp_path, supervisors, warm_lightning):
    """Another, for the run that nothing disturbs."""
    return LightningJob(tmp_path / "alone", supervisors, warm_lightning).without_hostprep
