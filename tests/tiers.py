"""A pytest plugin: which tests a command runs, which can run here, and how long each may take."""

import importlib.util
import shutil
from fnmatch import fnmatchcase

import pytest

from tests.lab import missing_requirements

# The tests marked `full`, by patterns of their ids. The first that fits wins.
PARTS = {
    "two-nodes": ["*/test_two_nodes.py*"],
    "spares-training": ["*/e2e/test_spares_training.py*"],
    "spares": ["*/e2e/test_spares.py*", "*/e2e/test_replace.py*"],
    "spares-simulated": ["*/simulated/test_random_losses.py*"],
    "walkthroughs": ["*/test_walkthroughs.py*"],
    "scratch": ["*/test_vm_scratch.py*"],
    "shared-folder": ["*/test_vm_shared*.py*"],
    "buckets": ["*/test_bucket*.py*"],
    "vm": ["*/test_vm*.py*", "*/test_lab.py*"],
    "real-stack": ["*/test_real_stack.py*"],
    "gpu-stack": [
        "*/test_gpu_stack.py*",
        "*/test_monitoring.py*",
        "*/e2e/test_bench.py*",
        "*/topics/test_driver_*.py*",
    ],
    "jobs": ["*/e2e/test_jobs.py*", "*/test_image.py*", "*/e2e/test_placement.py*", "*/e2e/test_recipe.py*"],
    "fleet": [
        "*/e2e/test_transports.py*",
        "*/e2e/test_top.py*",
        "*/e2e/test_queue.py*",
        "*/e2e/test_push.py*",
        "*/e2e/test_remote.py*",
    ],
    "published-ports": ["*/e2e/test_published_ports.py*", "*/test_firewall_lifecycle.py*"],
    "installers": ["*/test_installers.py*"],
    "logins": ["*/e2e/test_second_login.py*", "*/test_penalties.py*"],
    "hosts": ["*/e2e/*", "*/cli/*", "*/node/writer/*"],
    "supervisor": ["*/node/supervisor/*"],
    "fast-paths-versions": ["*/versions/test_fast_paths.py*"],
    "fast-paths": ["*/test_fast_paths.py*", "*/runtime/background/*", "*/test_sick_ranks.py*"],
    "own-resume-versions": ["*/versions/test_own_resume.py*"],
    "oldest-runs": ["*/versions/test_runs.py*[[]oldest*", "*/versions/test_trainer.py*[[]oldest*"],
    "middle-runs": ["*/versions/test_runs.py*[[]middle*", "*/versions/test_trainer.py*[[]middle*"],
    "newest-runs": ["*/versions/test_runs.py*", "*/versions/test_trainer.py*"],
    "oldest": ["*/runtime/versions/*[[]oldest*"],
    "middle": ["*/runtime/versions/*[[]middle*"],
    "newest": ["*/runtime/versions/*"],
    "lightning": ["*/adapters/lightning/*"],
    "own-resume": ["*/own_resume/*"],
    "random-runs": ["*/test_random_runs.py*"],
    "kills": ["*::test_twenty_kills*", "*::test_sigterm_to_one_rank*"],
    "faults": ["*/test_faults.py*"],
    "deepspeed": ["*/test_real_training.py*zero*"],
    "training": ["*/test_real_training.py*"],
    "fine-tuning": ["*/test_fine_tuning.py*"],
    "examples": ["*/test_examples.py*"],
    "recipe": ["*/recipe/*"],
    "resume": ["*/runtime/*"],
}
_NOT_QUICK = ("lab", "vm", "training", "rclone", "gpu", "slow", "full")
# Whole folders, since their files import torch or Ray as they are collected.
_NEED_TRAINING = ("*/tests/e2e", "*/tests/runtime", "*/tests/node/supervisor/ray")
# In seconds, by the first marker that fits. A lab's test may have to build its images first.
_TIME_LIMITS = {"vm": 1500, "lab": 1500, "full": 1500, "training": 900, "slow": 600}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need neither root nor torch")
    parser.addoption("--full", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--part", choices=PARTS, action="append", help="only this part of those")
    parser.addoption("--require-lab", action="store_true", help="fail, not skip, without the lab or torch")


def pytest_ignore_collect(collection_path, config):
    if config.getoption("--quick") and any(fnmatchcase(str(collection_path), p) for p in _NEED_TRAINING):
        return True
    return None


def part_of(item):
    for part, patterns in PARTS.items():
        if any(fnmatchcase(item.nodeid, pattern) for pattern in patterns):
            return part
    raise pytest.UsageError(f"{item.nodeid} is marked `full`, and no part in tests/tiers.py has it")


def _is_wanted(item, config):
    if bool(item.get_closest_marker("gpu")) != config.pluginmanager.has_plugin("gpu-run"):
        return False
    part = part_of(item) if item.get_closest_marker("full") else None
    if config.getoption("--part"):
        return part in config.getoption("--part")
    if config.getoption("--quick"):
        return not any(map(item.get_closest_marker, _NOT_QUICK))
    return part is None or config.getoption("--full")


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _is_wanted(item, config)])
    items[:] = [item for item in items if _is_wanted(item, config)]
    for item in items:
        if marker := next(filter(item.get_closest_marker, _TIME_LIMITS), None):
            item.add_marker(pytest.mark.timeout(_TIME_LIMITS[marker]))


def pytest_runtest_setup(item):
    missing = []
    if item.get_closest_marker("lab") or item.get_closest_marker("vm"):
        missing += missing_requirements(vm=bool(item.get_closest_marker("vm")))
    if item.get_closest_marker("training") and importlib.util.find_spec("deepspeed") is None:
        missing.append("the `train` extra is not installed")
    if item.get_closest_marker("rclone") and shutil.which("rclone") is None:
        missing.append("rclone is not installed")
    if missing:
        (pytest.fail if item.config.getoption("--require-lab") else pytest.skip)("; ".join(missing))
