import pytest

from tests.node.checks.conftest import findings


@pytest.mark.parametrize(
    ("unit", "status"), [("motd-news.service", "warn"), ("nvidia-fabricmanager.service", "fail")]
)
def test_a_failed_unit_comes_with_its_command(machine, unit, status):
    machine.sections["failed_units"] = [unit]
    verdict = findings(machine)["units.failed"]
    assert (verdict.status, verdict.remedy.split()[-1]) == (status, unit)


def test_a_job_whose_end_a_plain_user_cannot_read_does_not_pass(machine):
    machine.sections["jobs"] = {"demo": {"state": "unknown", "output_dir": None}}
    assert findings(machine)["jobs.failed"].status == "unknown"
