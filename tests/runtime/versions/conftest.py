"""Here `toy` and `calm` run on each set of versions, and `interpreter` is that set's Python.

$HOSTPREP_TEST_PYTHON names an environment of your own to test in place of the sets.
"""

import os
import subprocess
import uuid

import pytest

from tests.runtime.toy_job import HERE, ToyJob
from tests.runtime.versions.sets import SETS, interpreter_of

_OWN = os.environ.get("HOSTPREP_TEST_PYTHON")


@pytest.fixture(scope="package", params=["own"] if _OWN else SETS)
def interpreter(request):
    try:
        return _OWN or interpreter_of(request.param)
    except FileNotFoundError as missing:
        (pytest.fail if request.config.getoption("--require-lab") else pytest.skip)(str(missing))


@pytest.fixture(scope="package")
def warm_python(interpreter):
    address = uuid.uuid4().hex
    command = [interpreter, "-u", HERE / "warm_python.py", "serve", address]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"DS_ACCELERATOR": "cpu"}
    ) as server:
        assert b"ready\n" in server.stdout
        yield address
        server.kill()


@pytest.fixture
def toy(tmp_path, supervisors, warm_python, interpreter):
    return ToyJob(tmp_path / "job", supervisors, warm_python, interpreter)


@pytest.fixture
def calm(tmp_path, supervisors, warm_python, interpreter):
    return ToyJob(tmp_path / "calm", supervisors, warm_python, interpreter)
