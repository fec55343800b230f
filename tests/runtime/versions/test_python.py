"""What hostprep runs in the job's own Python, on each set's."""

import json
import subprocess
from pathlib import Path

import pytest

from hostprep.runtime import bench

pytestmark = [pytest.mark.training, pytest.mark.full]


def test_each_module_of_the_runtime_loads(toy):
    toy.finish("""
        import importlib, _hostprep_runtime as runtime
        root, loaded = Path(runtime.__file__).parent, []
        for path in sorted(root.rglob("[!_]*.py")):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            # The recipe needs the newest libraries, and the adapters import what they need of the protocol.
            if not any(word in name for word in (".recipe.", ".tracking", ".lightning.", ".protocol.")):
                loaded.append(importlib.import_module(name))
        print("loaded", *(module.__name__ for module in loaded))
    """)
    assert "_hostprep_runtime.session " in toy.output
    assert "WARNING" not in toy.output


def test_set_up_commands_run(toy):
    launch = toy.on_ranks(1, setup=["export MADE=yes"])
    (toy.work / "train.py").write_text("import os; print('made:', os.environ['MADE'])")
    assert "made: yes" in toy.finish(**launch).output


def test_bench_measures(interpreter):
    request = {"deadline": 200, "on_gpus": False, "seconds": 0.1, "tests": ["matmul", "memory"]}
    command = [interpreter, "-c", Path(bench.__file__).read_text(), json.dumps(request)]
    lines = subprocess.check_output(command, text=True).splitlines()
    told = [json.loads(line.removeprefix(bench.MARK)) for line in lines if line.startswith(bench.MARK)]
    assert [each["test"] for each in told if each.get("value")] == ["matmul", "memory"], told
