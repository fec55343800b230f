"""Scripts that set DeepSpeed up themselves, on each set of versions."""

import pytest

from tests.runtime.adapters.test_own_deepspeed import SCRIPTS, check_training_and_kill

pytestmark = [pytest.mark.training, pytest.mark.full]


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("kind", SCRIPTS)
def test_it_trains_and_its_kill_is_named(toy, kind, processes):
    check_training_and_kill(toy, kind, processes)
