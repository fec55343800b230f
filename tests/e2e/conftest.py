import pytest

from tests.e2e.installing import repository, wheelhouse  # noqa: F401
from tests.e2e.operator import Operator
from tests.e2e.ubuntu import Mirror
from tests.e2e.webdav import webdav  # noqa: F401
from tests.lab import Lab
from tests.stand_ins.archive import Signer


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


@pytest.fixture
def mirror(tmp_path):
    with Signer() as signer:
        yield Mirror(tmp_path / "mirror", signer)
