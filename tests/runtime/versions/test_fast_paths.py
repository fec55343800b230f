"""Background saves and standby ranks, on each set of versions."""

import pytest

from tests.runtime.background.test_extra_saves import *  # noqa: F403
from tests.runtime.background.test_readers import *  # noqa: F403
from tests.runtime.runs import resumed_steps, weights
from tests.runtime.test_fast_paths import WARM, plain_run, run_on

pytestmark = [pytest.mark.training, pytest.mark.full]


@pytest.mark.parametrize(("kind", "processes"), [("ddp", 1), ("zero2", 2), ("lightning", 2)])
def test_a_warm_restart_after_a_kill_during_a_background_write(
    tmp_path, supervisors, interpreter, kind, processes
):
    settings = {"python": interpreter, "processes": processes}
    plain = plain_run(supervisors, tmp_path / "plain", kind, **settings)
    run = run_on(supervisors, tmp_path / "warm", kind, {"KILL_IN_WRITE": "12", **WARM}, **settings)
    assert "hostprep: warm start, with torch" in run.output
    assert resumed_steps(run) in ([8], [10])  # Lightning 2.2 also saves after each validation
    assert weights(run) == weights(plain)
