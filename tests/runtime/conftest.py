import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.node.supervisor.harness import Supervisors
from tests.runtime.runs import make_spec, weights
from tests.runtime.toy_job import ToyJob, warm_server


@pytest.fixture
def shared(tmp_path):
    return [tmp_path, tmp_path]


@pytest.fixture
def separate(tmp_path):
    return [tmp_path / "a", tmp_path / "a", tmp_path / "b", tmp_path / "b"]


@pytest.fixture
def supervisors(tmp_path):
    with Supervisors(tmp_path) as supervisors:
        yield supervisors


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """The final weights of the unchanged starter script on two CPU ranks, by DeepSpeed preset."""
    known = {}

    def final_weights(deepspeed: str | None) -> str:
        if deepspeed not in known:
            root = tmp_path_factory.mktemp("undisturbed")
            with Supervisors(root) as supervisors:
                run = supervisors.start(make_spec(root, deepspeed, retries=0)).wait()
            assert (run.state.phase, run.state.step, run.state.max_steps) == ("finished", 18, 18)
            assert steps_in(root / "out") == [12, 16, 18]
            known[deepspeed] = weights(run)
        return known[deepspeed]

    return final_weights


@pytest.fixture(scope="session")
def warm_python():
    with warm_server() as address:
        yield address


@pytest.fixture
def toy(tmp_path, supervisors, warm_python):
    return ToyJob(tmp_path / "job", supervisors, warm_python)


@pytest.fixture
def calm(tmp_path, supervisors, warm_python):
    """Another, for the undisturbed run."""
    return ToyJob(tmp_path / "calm", supervisors, warm_python)
