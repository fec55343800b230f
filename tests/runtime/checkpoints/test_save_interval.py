import pytest

from hostprep.runtime.checkpoints.save_interval import automatic_interval


@pytest.mark.parametrize(
    ("save_seconds", "nodes", "minutes"),
    [(None, 1, 5), (0.001, 1, 1), (30, 1, 54), (30, 4, 27), (3600, 1, 240)],
)
def test_the_automatic_interval_grows_with_a_saves_cost_and_shrinks_with_the_nodes(
    save_seconds, nodes, minutes
):
    assert round(automatic_interval(save_seconds, nodes) / 60) == minutes
