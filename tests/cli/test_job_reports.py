import pytest

from hostprep.cli.job_reports import sparkline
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
