"""The host's memory, limits, clock and firewall."""

import pytest

from tests.node.checks.conftest import findings

GIB = 2**30


@pytest.mark.parametrize(
    ("section", "value", "check", "status"),
    [
        ("shared_memory", [2**26, 2**26], "host.shm", "warn"),
        ("shared_memory", [100 * GIB, GIB], "host.shm", "warn"),
        ("shared_memory", [100 * GIB, 60 * GIB], "host.shm", "pass"),
        ("memory", {"total": 100 * GIB, "available": 5 * GIB, "swapped": 9 * GIB}, "host.swap", "warn"),
        ("memory", {"total": 100 * GIB, "available": 50 * GIB, "swapped": 9 * GIB}, "host.swap", "pass"),
        ("limits", {"job a": {"memlock": None, "open_files": 1024}}, "host.limits", "warn"),
        ("limits", {"job a": {"memlock": 8, "open_files": None}}, "host.limits", "pass"),
        ("clock_is_kept", False, "host.clock", "warn"),
        ("listeners", [{"protocol": "tcp", "port": 8265, "process": "ray"}], "host.firewall", "warn"),
    ],
)
def test_a_reading_warns_only_where_it_would_hurt_a_job(machine, section, value, check, status):
    machine.sections[section] = value
    assert findings(machine)[check].status == status
