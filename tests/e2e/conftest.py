import pytest

from tests.e2e.operator import Operator
from tests.lab import Lab


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def operator(lab, tmp_path):
    return Operator(lab, tmp_path)


@pytest.fixture
def node(lab, operator):
    """One container with the packages already there, alone in the operator's inventory."""
    node = lab.container("node1", preinstalled=True)
    operator.manage(node)
    return node
