"""Only those who hold the key of a start are heard, and only once. Any release is understood."""

import hashlib
import hmac
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.failure import Failure
from hostprep.node.supervisor.rendezvous import MemberState, Rendezvous
from hostprep.node.supervisor.signed import WrongKeyError
from hostprep.node.supervisor.tcp import TcpBackend
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts, wait_for
from tests.node.supervisor.test_nodes import nodes  # noqa: F401

FAILED = MemberState("old", "failed", Failure("refused", "on c, an earlier run gave up", origin="c"))


@pytest.fixture
def specs(nodes):  # noqa: F811
    return nodes("", "")


@pytest.fixture
def first(specs):
    with closing(TcpBackend(specs[0])) as backend:
        assert backend.open() is None
        yield backend


def exchange(spec, member):
    backend = TcpBackend(spec)
    backend.open()
    return backend.exchange(member)


def connect(spec):
    return socket.create_connection(("127.0.0.1", spec.peer_port))


def second_member(first):
    return first.exchange(MemberState("a")).members[1]


def exchange_with(answer, spec, member):
    """A real node's exchange with a server whose reply to each line is `answer(line)`."""
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        view = pool.submit(exchange, replace(spec, peer_port=server.getsockname()[1]), member)
        with server.accept()[0] as connection, connection.makefile("rb") as lines:
            for _ in range(2):
                connection.sendall(answer(lines.readline()))
        return view.result()


def recorded(spec, member):
    """What the node sent, and what the first node answered."""
    sent, answered = [], []
    with connect(spec) as connection, connection.makefile("rb") as lines:

        def pass_on(line):
            connection.sendall(line)
            sent.append(line)
            answered.append(lines.readline())
            return answered[-1]

        assert exchange_with(pass_on, spec, member).members[1] == member
    return sent, answered


def test_a_state_with_another_key_or_none_is_not_taken(first, specs, tmp_path):
    for spec in (replace(specs[1], peer_key_file=None), of_another_start(specs[1], tmp_path / "other")):
        with pytest.raises(WrongKeyError):
            exchange(spec, FAILED)
        assert second_member(first) is None


def test_a_state_that_is_replayed_is_not_taken(first, specs):
    sent, _ = recorded(specs[1], FAILED)
    exchange(specs[1], MemberState("new"))
    with connect(specs[1]) as connection, connection.makefile("rb") as lines:
        connection.sendall(b"".join(sent))
        assert lines.readlines()[-1] == b"refused\n"
    assert second_member(first) == MemberState("new")


def test_an_answer_that_is_replayed_is_not_believed(first, specs):
    _, answered = recorded(specs[1], FAILED)
    with pytest.raises(WrongKeyError):
        exchange_with(lambda _: answered.pop(0), specs[1], FAILED)


def test_a_nodes_own_request_is_no_answer(specs):
    with pytest.raises(WrongKeyError):
        exchange_with(lambda line: line, specs[1], FAILED)


def test_a_node_that_knows_only_the_first_keys_of_version_2_takes_part(first, specs):
    key, group = Path(specs[1].peer_key_file).read_bytes(), hashlib.sha256(b"demo\na\nb").hexdigest()
    greeting = json.dumps({"version": 2, "group": group, "rank": 1, "nonce": "0"}).encode() + b"\n"
    told = {"ticket": "b1", "stage": "ready", "cause": "hang", "reason": "it hung", "checkpoint": "c"}
    first.exchange(MemberState("a1", "ready"))
    with connect(specs[1]) as connection, connection.makefile("rb") as lines:
        connection.sendall(greeting)
        opening, body = greeting + lines.readline(), json.dumps(told).encode()
        signature = hmac.new(key, opening + b"post\n" + body, "sha256").hexdigest().encode()
        connection.sendall(signature + b" " + body + b"\n")
        signature, _, body = lines.readline().strip().partition(b" ")
    assert signature.decode() == hmac.new(key, opening + b"view\n" + body, "sha256").hexdigest()
    view = json.loads(body)
    assert (view["notices"][1], view["launch"], len(view["ages"])) == (told | {"origin": ""}, ["a1", "b1"], 2)
    assert second_member(first) == MemberState("b1", "ready", Failure("hang", "it hung"), "c")


def test_nodes_with_different_keys_each_name_the_other(first, specs, tmp_path):
    second = TcpBackend(of_another_start(specs[1], tmp_path / "other"))
    second.open()
    with pytest.raises(WrongKeyError):
        second.exchange(MemberState("b"))
    for backend, peer in ((first, "b"), (second, "a")):
        awaited = Rendezvous(backend, {}, Clock()).awaited_for_launch()
        assert f"waiting for {peer}, which has another key" in awaited


def of_another_start(spec, folder):
    folder.mkdir()
    (folder / "key").write_bytes(b"another")
    places = {name: str(folder / name) for name in ("workdir", "output_dir", "state_dir")}
    return replace(spec, peer_key_file=str(folder / "key"), **places)


@pytest.mark.slow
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


@pytest.mark.full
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
