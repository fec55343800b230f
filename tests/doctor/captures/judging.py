"""doctor's findings for a text, without a file."""

from hostprep.doctor.captures.readers import read_outputs
from hostprep.node.checks.check_policy import CheckPolicy
from hostprep.node.checks.registry import run_checks
from hostprep.protocol.snapshot import Snapshot
from tests.node.checks.conftest import problems


def judged(text, **policy):
    sections = {name: {"value": value} for name, value in read_outputs(text).sections.items()}
    return run_checks(Snapshot(sections, {}), CheckPolicy(**policy), is_partial=True)


def faults(text, **policy):
    return problems(judged(text, **policy))


def is_cut(text):
    return read_outputs(text).is_cut
