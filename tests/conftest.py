"""Which tests can run here, and saying so about the others."""

import importlib.util

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.lab import missing_requirements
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


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests that are too slow for CI")
    parser.addoption("--require-lab", action="store_true", help="fail, not skip, without the lab or torch")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup(item):
    missing = []
    if item.get_closest_marker("lab") or item.get_closest_marker("vm"):
        missing += missing_requirements(vm=bool(item.get_closest_marker("vm")))
    if item.get_closest_marker("training") and importlib.util.find_spec("deepspeed") is None:
        missing.append("the `train` extra is not installed")
    if missing:
        (pytest.fail if item.config.getoption("--require-lab") else pytest.skip)("; ".join(missing))


@pytest.fixture
def machine(tmp_path):
    return StandInMachine(tmp_path / "root")
