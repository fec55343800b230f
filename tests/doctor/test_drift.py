"""The plan's difference as findings."""

import errno

import pytest

from hostprep.doctor.drift import drift
from hostprep.node.writer.kinds import KINDS
from hostprep.provision.planner import PARTS


@pytest.mark.parametrize(
    ("user", "code", "remedy"),
    [(1000, errno.EACCES, "Run the command with sudo."), (0, errno.EACCES, ""), (1000, errno.EIO, "")],
)
def test_sudo_is_advised_only_where_it_would_help(machine, monkeypatch, user, code, remedy):
    def refuse(*_):
        raise OSError(code, "only root would know", "/proc/sys")

    monkeypatch.setattr(type(KINDS["sysctl"]), "read", refuse)
    monkeypatch.setattr("os.geteuid", lambda: user)
    parts = [part for part in PARTS if part.name == "kernel.sysctl"]
    verdict = drift(machine.host(parts=parts), parts, "hostprep apply")["drift.kernel"]
    assert (verdict.status, verdict.remedy) == ("unknown", remedy)
