from types import SimpleNamespace

import pytest

from hostprep.node.checks.launch_health import health


@pytest.mark.parametrize(
    ("mode", "taken", "site", "held_by"),
    [
        ("remap", ["0", "1"], {}, ["gpu.memory"]),
        ("remap", ["0"], {}, []),
        ("remap", ["1"], {"silence": ["gpu.memory"]}, []),
        ("brake", ["1"], {}, []),
        ("lost", ["0"], {}, []),
        ("lost", ["0", "1"], {}, ["gpu.count", "gpu.responds"]),
    ],
)
def test_preflight_minds_the_jobs_own_gpus(machine, gpus, mode, taken, site, held_by):
    gpus(mode)
    spec = SimpleNamespace(gpus=taken, site=site)
    assert list(health(machine, spec)) == held_by
