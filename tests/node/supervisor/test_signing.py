"""Only those who hold the key of a start are heard, and only once."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.node.supervisor.board import Board, Notice, WrongKeyError, exchange
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts, wait_for
from tests.node.supervisor.test_group import nodes  # noqa: F401

KEY, FAILED = b"this start's", Notice("old", "failed", "refused", "an earlier run gave up")


@pytest.fixture
def address():
    with Board(("127.0.0.1", 0), "job", 2, KEY) as board:
        yield board.server_address
        board.shutdown()


def second_nodes_notice(address):
    return exchange(address, "job", 0, Notice("a"), KEY).notices[1]


def exchange_with(answer, notice):
    """A real node's exchange with a server whose reply to each line is `answer(line)`."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        view = pool.submit(exchange, server.getsockname(), "job", 1, notice, KEY)
        with server.accept()[0] as connection, connection.makefile("rb") as lines:
            for _ in range(2):
                connection.sendall(answer(lines.readline()))
        return view.result()


def recorded(address, notice):
    """What the node sent, and what the board answered."""
    sent, answered = [], []
    with socket.create_connection(address) as connection, connection.makefile("rb") as lines:

        def pass_on(line):
            connection.sendall(line)
            sent.append(line)
            answered.append(lines.readline())
            return answered[-1]

        assert exchange_with(pass_on, notice).notices[1] == notice
    return sent, answered


@pytest.mark.parametrize("key", [b"", b"an earlier start's"])
def test_a_post_with_another_key_is_not_put_up(address, key):
    with pytest.raises(WrongKeyError):
        exchange(address, "job", 1, FAILED, key)
    assert second_nodes_notice(address) is None


def test_a_post_that_is_replayed_is_not_put_up(address):
    sent, _ = recorded(address, FAILED)
    exchange(address, "job", 1, Notice("new"), KEY)
    with socket.create_connection(address) as connection, connection.makefile("rb") as lines:
        connection.sendall(b"".join(sent))
        assert lines.readlines()[-1] == b"refused\n"
    assert second_nodes_notice(address) == Notice("new")


def test_an_answer_that_is_replayed_is_not_believed(address):
    _, answered = recorded(address, FAILED)
    with pytest.raises(WrongKeyError):
        exchange_with(lambda _: answered.pop(0), FAILED)


def test_a_nodes_own_post_is_no_answer():
    with pytest.raises(WrongKeyError):
        exchange_with(lambda line: line, FAILED)


def of_another_start(spec, folder):
    folder.mkdir()
    (folder / "key").write_bytes(b"another")
    places = {name: str(folder / name) for name in ("workdir", "output_dir", "state_dir")}
    return replace(spec, peer_key_file=str(folder / "key"), **places)


def test_a_stale_supervisor_that_fails_does_not_end_the_job(supervisors, nodes, tmp_path):  # noqa: F811
    specs = nodes(*["while not Path('go').exists(): time.sleep(0.05)"] * 2)
    first = supervisors.start(specs[0]).wait_for_output("starting demo")
    stale = replace(of_another_start(specs[1], tmp_path / "stale"), python="/absent/python")
    supervisors.start(stale).wait(EXIT_GAVE_UP)
    second = supervisors.start(specs[1])
    wait_for(lambda: all(map(attempts, specs)) or first.process.poll() is not None)
    for spec in specs:
        Path(spec.workdir, "go").touch()
    assert [(run.wait().state.phase, run.state.restarts) for run in (first, second)] == [("finished", 0)] * 2


def test_nodes_with_different_keys_both_say_so(supervisors, nodes, tmp_path):  # noqa: F811
    first, second = nodes("", "")
    runs = [supervisors.start(first), supervisors.start(of_another_start(second, tmp_path / "other"))]
    for run, peer in zip(runs, "ba", strict=True):
        assert f"waiting for {peer}, which has another key" in run.wait_for_phase("waiting").reason
        assert attempts(run.spec) == 0


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_bytes(b"")], ids=["gone", "empty"])
def test_a_job_does_not_run_without_its_key(supervisors, nodes, spoil):  # noqa: F811
    spec = nodes("", "")[0]
    spoil(Path(spec.peer_key_file))
    assert "the job's key" in supervisors.start(spec).wait(EXIT_GAVE_UP).state.reason
