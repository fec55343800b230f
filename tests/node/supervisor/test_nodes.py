"""Supervisors of one job as its nodes, on loopback, with stand-in jobs."""

import os
import signal
import socket

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts, wait_for

pytestmark = pytest.mark.slow

TIMES_OUT = "if attempt == 1: time.sleep(1); sys.exit('Watchdog caught collective operation timeout')"


@pytest.fixture
def nodes(tmp_path, job):
    """The spec of each node, from the code that it runs."""
    port, key = free_port(), tmp_path / "peer-key"
    key.write_bytes(os.urandom(32))

    def make(*codes, **changes):
        hosts = list("abc"[: len(codes)])
        common = {"hosts": hosts, "peer_port": port, "env": {"MASTER_ADDR": "127.0.0.1"}}
        common |= {"peer_key_file": str(key)} | changes
        folders = {"workdir": "work", "output_dir": "out", "state_dir": "state"}
        return [
            job(code, rank=rank, **{key: str(tmp_path / host / at) for key, at in folders.items()}, **common)
            for rank, (host, code) in enumerate(zip(hosts, codes, strict=True))
        ]

    return make


def test_all_restart_together_and_only_the_node_at_fault_pays(supervisors, nodes):
    specs = nodes(TIMES_OUT, "if attempt == 1: os.kill(os.getpid(), 9)", "")
    runs = [supervisors.start(spec) for spec in specs]
    assert [[each["cause"] for each in run.wait().state.history] for run in runs] == [["killed"]] * 3
    assert ["spends no retry" in run.output for run in runs] == [True, False, True]
    assert [attempts(spec) for spec in specs] == [2, 2, 2]


@pytest.mark.full
@pytest.mark.parametrize("silent", [0, 1])
def test_a_silent_node_is_waited_for_at_no_cost(supervisors, nodes, silent):
    specs = nodes(*["if attempt == 1: idle()"] * 2, retries=0, deadlines={"peer": 2})
    runs = [supervisors.start(spec) for spec in specs]
    wait_for(lambda: all(map(attempts, specs)))
    os.kill(runs[silent].process.pid, signal.SIGSTOP)
    state = runs[1 - silent].wait_for_phase("waiting")
    assert (state.cause, f"waiting for {'ab'[silent]}" in state.reason) == ("peer", True)
    os.kill(runs[silent].process.pid, signal.SIGCONT)
    assert [run.wait().state.restarts for run in runs] == [1, 1]


def test_a_hang_on_one_node_shows_the_stacks_of_all(supervisors, nodes):
    rank = "from _hostprep_runtime.reporter import *; offer_stacks(); this_rank().mark_alive(%r); idle()"
    specs = nodes(rank % "step", rank % "save", deadlines={"step": 1}, retries=0)
    for run in [supervisors.start(spec) for spec in specs]:
        assert (run.wait(EXIT_GAVE_UP).state.cause, " in idle" in run.output) == ("hang", True)


def test_nothing_is_launched_before_all_are_there_whatever_else_knocks(supervisors, nodes):
    specs = nodes("", "")
    first = supervisors.start(specs[0]).wait_for_output("starting demo")
    for noise in (b"GET / HTTP/1.1\r\n\r\n", b"[]\n", b'{"version": 1, "group": "other", "rank": 1}\n'):
        with socket.create_connection(("127.0.0.1", specs[0].peer_port)) as connection:
            connection.sendall(noise)
            assert connection.recv(1) == b""
    assert attempts(specs[0]) == 0
    supervisors.start(specs[1]).wait()
    assert "Traceback" not in first.wait().output
