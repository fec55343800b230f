from collections import defaultdict

import pytest

from hostprep.cli.job_reports import _rows, sparkline
from hostprep.wording import duration_text


def test_a_sparkline_falls_with_the_loss_and_stays_short():
    assert sparkline([8, 4.5, 1]) == "█▅▁"
    assert (sparkline([]), sparkline([2, 2]), sparkline([2, 1], "ascii")) == ("", "▁▁", "#_")
    assert len(sparkline(list(range(120)))) == 40


@pytest.mark.parametrize(
    ("seconds", "text"), [(42.4, "42 s"), (600, "10 min"), (3599, "1 h 0 min"), (200_000, "2 d 8 h")]
)
def test_the_time_left_is_as_exact_as_it_can_be(seconds, text):
    assert duration_text(seconds) == text


def test_status_shows_the_time_a_slow_rank_the_memory_and_who_hung():
    spent = {"steps_kept": 540, "steps_repeated": 6, "saving": 3, "starting": 21, "waiting": 30, "other": 0}
    hang = {
        "time": 0,
        "step": 9,
        "cause": "hang",
        "reason": "it hung (deadlines.step): rank 1 on b was frozen",
    }
    told = {"state": "running", "resume": "hostprep", "time_spent": spent, "history": [hang]}
    told |= {"slow_ranks": ["rank 2 on c is slower"], "buffer_bytes": 2**30, "standby_bytes": 0}
    told |= {"spares": [], "replacements": []}
    rows = [f"{label} {value}" for label, value in _rows(defaultdict(lambda: None, told))]
    assert rows[:2] == ["time steps kept      90.0%  9 min", " steps repeated   1.0%  6 s"]
    assert ("rank 2 on c is slower" in rows[6], rows[7]) == (True, "memory 1 GiB for save buffers")
    assert rows[-1].endswith("step 9: hang (rank 1 on b was frozen)")
