import time

import pytest

from hostprep.runtime.checkpoints.save_interval import SaveTimer, automatic_interval, time_between_failures


@pytest.mark.parametrize(
    ("save_seconds", "nodes", "minutes"),
    [(None, 1, 5), (0.001, 1, 1), (30, 1, 54), (30, 4, 27), (3600, 1, 240)],
)
def test_the_automatic_interval_grows_with_a_saves_cost_and_shrinks_with_the_nodes(
    save_seconds, nodes, minutes
):
    assert round(automatic_interval(save_seconds, time_between_failures(nodes, [])) / 60) == minutes


@pytest.mark.parametrize(
    ("minutes_ago", "save_seconds", "seconds"),
    [
        ([1], None, 300),
        ([2, 1, 0], None, 15),
        ([2, 1, 0], 0.01, 6),
        ([120, 60, 0], 2, 120),
        ([10**5, 0], 30, 3220),
    ],
)
def test_it_follows_the_failures_that_the_job_has_had(minutes_ago, save_seconds, seconds):
    runs_for = time_between_failures(1, [time.time() - 60 * each for each in minutes_ago])
    assert automatic_interval(save_seconds, runs_for) == pytest.approx(seconds, rel=0.1)


def test_an_automatic_save_never_outruns_the_last_ones_write(monkeypatch):
    timer, later = SaveTimer("auto", 1, []), time.monotonic() + 301
    monkeypatch.setattr(time, "monotonic", lambda: later)
    assert (timer.is_due(is_writing=True), timer.is_due(is_writing=False)) == (False, True)
