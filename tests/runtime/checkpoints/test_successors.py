"""Ranks that were cut off find that the run has gone on without them."""

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.manifest import read_manifest
from hostprep.runtime.checkpoints.folder import Owner
from tests.runtime.thread_ranks import choose, copies_of, on_ranks, save, set_aside, write_checkpoint

EARLIER, LATER = 100, 200


def as_launch(time, folders, work):
    def owning(checkpoints):
        checkpoints.owner = Owner(run_id="run", launched=time)
        return work(checkpoints)

    return on_ranks(folders, owning)


def seal(time, step):
    def work(checkpoints):
        checkpoints.by_leader(lambda: write_checkpoint(checkpoints.folder, step))
        checkpoints.seal(step, record={"a": 1}, progress={"launches": [[time, 0]]})

    return work


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "work",
    [
        lambda it: it.begin_save(8),
        lambda it: it.begin_save(12),
        lambda it: it.seal(8, record={"a": 1}),
        lambda it: it.prune(1, {4}),
        lambda it: it.discard(8),
    ],
)
def test_they_change_nothing_in_a_shared_folder(tmp_path, work):
    as_launch(EARLIER, [tmp_path], seal(EARLIER, 4))
    as_launch(LATER, [tmp_path], seal(LATER, 8))
    before = contents(tmp_path)
    with pytest.raises(RefusalError, match="a later launch of this run has sealed checkpoint-8") as refusal:
        as_launch(EARLIER, [tmp_path], work)
    assert (refusal.value.cause, contents(tmp_path)) == ("taken", before)


@pytest.mark.parametrize(
    ("step", "work"),
    [(8, lambda it: it.upload(8)), (12, lambda it: it.upload(12)), (4, lambda it: it.prune(1, 16))],
)
def test_they_change_nothing_in_the_copy(tmp_path, step, work):
    old, new, place = (tmp_path / name for name in ("old", "new", "copy"))
    place.mkdir()
    for later in (8, 16):
        as_launch(LATER, [new], seal(LATER, later))
        as_launch(LATER, [new], lambda it, later=later: copies_of(it, place).upload(later))
    as_launch(EARLIER, [old], seal(EARLIER, step))
    before = contents(place)
    with pytest.raises(RefusalError, match="a later launch"):
        as_launch(EARLIER, [old], lambda it: work(copies_of(it, place)))
    assert contents(place) == before


def test_the_successor_saves_over_what_they_have_left(tmp_path):
    as_launch(EARLIER, [tmp_path], seal(EARLIER, 8))
    as_launch(LATER, [tmp_path], lambda it: it.begin_save(8))
    as_launch(LATER, [tmp_path], seal(LATER, 8))
    assert read_manifest(tmp_path / "checkpoint-8").progress == {"launches": [[LATER, 0]]}


def test_nodes_at_each_others_ranks_go_back_to_the_copy(tmp_path):
    first, second, place = (tmp_path / name for name in ("a", "b", "copy"))
    place.mkdir()
    save([first, second], 4, deepspeed=True)
    on_ranks([first, second], lambda it: copies_of(it, place).upload(4))
    save([first, second], 8, deepspeed=True)
    assert choose([second, first], place)[0] == 4
    assert (steps_in(first), "checkpoint-8" in set_aside(first)) == ([4], True)
