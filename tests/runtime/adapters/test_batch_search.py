"""auto_find_batch_size, which has Trainer run its loop again after an out-of-memory error."""

import pytest

from hostprep.protocol.checkpoint_folder import steps_in
from tests.runtime.toy_job import rows_seen

pytestmark = pytest.mark.training

SEARCH = """
    def overflow():
        raise RuntimeError("CUDA out of memory.")
    train(auto_find_batch_size=True, max_steps=-1, num_train_epochs=1, rows=range(16), at={})
"""


def test_a_smaller_batch_goes_on_from_the_last_checkpoint_and_lasts_through_a_kill(toy):
    toy.finish(SEARCH.format("{3: overflow, 7: kill}"), retries=1)
    assert toy.trained() == [1, 2, 3, *range(3, 8), *range(7, 15)]
    last_of_each = {step["step"]: step["rows"] for step in toy.steps}
    assert sorted(row for rows in last_of_each.values() for row in rows) == list(range(16))
    assert (steps_in(toy.out), toy.state.restarts) == ([*range(2, 15, 2)], 1)


def test_before_the_first_save_it_begins_again_as_without_hostprep(toy):
    toy.finish(SEARCH.format("{1: overflow}"))
    assert (toy.trained(), sorted(rows_seen(toy)[2:])) == ([1, *range(1, 17)], list(range(16)))
