"""What holds for all checks."""

from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import CHECKS, run_checks
from hostprep.protocol.snapshot import Snapshot
from tests.node.checks.conftest import findings, problems


def test_nothing_passes_that_could_not_be_looked_at():
    assert {
        name: v.status for name, v in run_checks(Snapshot({}, {}), CheckPolicy()).items()
    } == dict.fromkeys(CHECKS, "unknown")


def test_a_policy_changes_a_threshold_silences_a_check_and_says_how_many_gpus(machine, gpus):
    gpus("replays")
    found = findings(machine, "doctor: {thresholds: {gpu.pcie.replays: 6000}, silence: gpu.pers*, gpus: 8}")
    assert problems(found, "gpu.") == {"gpu.count": "fail"}
    assert found["gpu.persistence"].summary == "silenced (warn: 2 GPUs: persistence mode is off)"
