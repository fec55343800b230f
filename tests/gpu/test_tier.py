"""What can be known of the GPU tests without a card, so that a rare one is not spent on a broken script."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from hostprep.protocol.recipe_settings import packages_for
from tests.gpu import wheels
from tests.gpu.overlay import overlay_for
from tests.stand_ins.wheels import write_wheel

IMPORT_ALL = """
import importlib, json, pathlib, sys
before = set(sys.modules)
tests = [importlib.import_module(f"tests.gpu.{path.stem}") for path in pathlib.Path("tests/gpu").glob("*.py")]
print(json.dumps([name for name in set(sys.modules) - before if "." not in name]))
"""
# Each way in which a test can end.
ENDINGS = """
import pytest, signal
def test_good(record_property): record_property("speed", "7 GB/s")
@pytest.fixture
def job(): yield; print("its last words")
def test_skips(job): pytest.skip("no time")
def test_hangs(): signal.pause()
"""


def with_their_needs(requirements):
    found, pending = set(), list(requirements)
    while pending:
        wanted = Requirement(pending.pop())
        name = wheels.name_of(wanted.name)
        if name not in found and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            found.add(name)
            pending += next((each.requires or [] for each in metadata.distributions(name=name)), [])
    return found


def test_the_wheels_cover_what_the_tests_import_and_none_imports_torch():
    imported = json.loads(subprocess.check_output([sys.executable, "-c", IMPORT_ALL], cwd=wheels.ROOT))
    assert "torch" not in imported  # it might hold the card, which bench would then refuse
    carried = [line for line in wheels.requirements() if wheels.name_of(line) not in wheels.MACHINES_OWN]
    covered = with_their_needs(carried) | {"hostprep", *wheels.MACHINES_OWN}
    installed = {wheels.name_of(each.name) for each in metadata.distributions()} | {"ansible"}
    used = {wheels.name_of(name) for name in imported} & installed
    assert {"pydantic", "pytest", "psutil"} <= used <= covered
    assert set(packages_for("lora", [], {})) <= {
        "torch",
        *map(wheels.name_of, wheels.pinned(*wheels.FOR_RECIPE)),
    }


def test_only_what_the_machine_lacks_is_taken_from_the_wheels(tmp_path):
    for name in ("psutil", "pytest", "not_here"):
        write_wheel(tmp_path, name, "999")
    wanted = ["psutil>=5", "pytest>=999", "Not.Here", "rich>=999", "nowhere", "other; os_name == 'nt'"]
    overlay = overlay_for(wanted, tmp_path)
    assert (list(overlay.wheels), overlay.absent) == (["pytest", "not-here"], ["nowhere"])
    assert overlay.unsuited == [f"rich is {metadata.version('rich')}, not >=999"]


def test_without_a_card_the_script_fails(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho No devices were found\nexit 6\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    done = subprocess.run([wheels.ROOT / "scripts/test", "--gpu"], env=env, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("nvidia-smi finds no card: No devices were found\n")


@pytest.mark.slow
def test_on_a_card_a_skip_and_a_hang_fail_and_the_report_has_each_result(tmp_path):
    (tmp_path / "test_endings.py").write_text(ENDINGS)
    run = {"header": ["Card: H100"], "report": "report.txt", "is_rehearsal": False, "seconds": 600}
    code = "import sys, time, json, pytest, tests.gpu.plugin as plugin; plugin._MOST_FOR_ONE_TEST = 1 / 600\n"
    code += f"run = json.dumps({run} | {{'began': time.time()}})\n"
    code += "sys.exit(pytest.main(['-p', 'pytest_timeout', f'--gpu-run={run}'], [plugin]))"
    env = os.environ | {"PYTHONPATH": str(wheels.ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env).returncode == 1
    report = (tmp_path / "report.txt").read_text()
    for told in ("Card: H100", "1 passed, 2 failed", "speed: 7 GB/s", "nothing may be skipped", "Timeout"):
        assert told in report
    assert "its last words" in report
