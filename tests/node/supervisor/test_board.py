import pytest

from hostprep.node.supervisor.board import Board, Notice, exchange


@pytest.fixture
def launch_after():
    """Posts that a node is ready with a ticket, and returns the launch that it is told of."""
    with Board(("127.0.0.1", 0), "job", 2, b"key") as board:
        yield (
            lambda rank, ticket: (
                exchange(board.server_address, "job", rank, Notice(ticket, "ready"), b"key").launch
            )
        )
        board.shutdown()


def test_a_node_that_fails_before_its_peer_has_heard_of_the_launch_waits_for_the_next(launch_after):
    assert launch_after(0, "a1") == []
    assert launch_after(1, "b1") == ["a1", "b1"]
    assert launch_after(1, "b2") == ["a1", "b1"]
    assert launch_after(0, "a1") == ["a1", "b1"]
    assert launch_after(0, "a2") == ["a2", "b2"]
