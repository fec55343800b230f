import os

import pytest

from tests.gpu.jobs import Job
from tests.stand_ins.archive import nvml_library

# bench needs the card to itself, and the most telling come first in case the time runs out.
_ORDER = (
    "test_health",
    "test_bench",
    "test_failures",
    "test_resume",
    "test_fast_paths",
    "test_fit",
    "test_sharding",
)


def pytest_collection_modifyitems(items):
    places = [at for at, item in enumerate(items) if item.get_closest_marker("gpu")]
    ordered = sorted((items[at] for at in places), key=lambda item: _ORDER.index(item.path.stem))
    for at, item in zip(places, ordered, strict=True):
        items[at] = item


@pytest.fixture
def device(is_rehearsal):
    return "cpu" if is_rehearsal else "cuda"


@pytest.fixture
def card_only(is_rehearsal):
    if is_rehearsal:
        pytest.skip("nothing stands in for this part of the driver")


@pytest.fixture
def nvml(is_rehearsal, tmp_path):
    """The variables under which a process finds NVML."""
    if not is_rehearsal:
        return {}
    (tmp_path / "libnvidia-ml.so.1").write_bytes(nvml_library())
    folders = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
    return {"LD_LIBRARY_PATH": folders, "STAND_IN_NVML": "healthy", "CUDA_VISIBLE_DEVICES": "0"}


@pytest.fixture
def new_job(tmp_path):
    jobs = []

    def make(*files):
        jobs.append(Job(tmp_path / f"job-{len(jobs)}", *files))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()
