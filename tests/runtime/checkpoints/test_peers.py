"""A checkpoint that one node has whole, for the nodes that lack it, with threads as ranks."""

import errno
import shutil

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol import manifest
from hostprep.protocol.checkpoint_folder import saving_mark, steps_in
from hostprep.protocol.manifest import FILE_NAME, read_manifest
from hostprep.runtime.adapters.transformers import structure
from hostprep.runtime.checkpoints import peers, small_files, transfer
from hostprep.runtime.checkpoints.resume import Resumption
from tests.runtime import thread_ranks
from tests.runtime.thread_ranks import ThreadRanks, choose, copies_of, on_ranks, overwrite_end, set_aside


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(transfer, "_PIECE", 50)


@pytest.fixture
def nodes(tmp_path):
    """The folders of two ranks on each of the named nodes."""
    return lambda names: [tmp_path / name for name in names for _ in range(2)]


@pytest.fixture
def sent(monkeypatch):
    pieces, send = [], ThreadRanks.send
    monkeypatch.setattr(ThreadRanks, "send", lambda *call: (pieces.append(call[2]), send(*call)))
    return pieces


def save(folders, step, **options):
    thread_ranks.save(folders, step, is_split=structure.is_split, **options)


def contents(checkpoint):
    return {name: (checkpoint / name).read_bytes() for name in manifest.list_files(checkpoint)}


def random_states(checkpoint):
    return sorted(int(path.stem.rpartition("_")[2]) for path in checkpoint.glob("rng_state_*"))


def test_each_part_gets_all_ranks_small_files_but_no_shards(tmp_path, nodes):
    save(nodes("abc"), 4)
    save(nodes("abc"), 8, deepspeed=True)
    for name in "abc":
        sealed = read_manifest(checkpoint := tmp_path / name / "checkpoint-4")
        assert sealed.ranks == random_states(checkpoint) == list(range(6))
        assert (contents(checkpoint), sealed.files.keys()) == (
            contents(tmp_path / "a/checkpoint-4"),
            contents(checkpoint).keys(),
        )
    assert read_manifest(tmp_path / "b/checkpoint-8").ranks == random_states(tmp_path / "b/checkpoint-8")
    assert random_states(tmp_path / "b/checkpoint-8") == [2, 3]


def test_in_a_large_job_a_lost_nodes_files_come_from_its_neighbour(tmp_path, nodes, monkeypatch):
    monkeypatch.setattr(small_files, "_MOST_NEIGHBOURS", 1)
    save(nodes("abcd"), 4)
    assert read_manifest(tmp_path / "c/checkpoint-4").ranks == [2, 3, 4, 5]
    assert choose(nodes("aecd"))[0] == 4
    assert random_states(tmp_path / "e/checkpoint-4") == [2, 3, 4, 5]


def test_a_large_file_of_one_node_is_given_up_only_with_that_node(tmp_path, nodes, monkeypatch):
    monkeypatch.setattr(small_files, "_MOST_BYTES", 2000)
    for step in (4, 8):
        (checkpoint := tmp_path / f"a/checkpoint-{step}").mkdir(parents=True)
        (checkpoint / "average.pt").write_bytes(b"a" * 3000)
        save(nodes("ab"), step)
    assert random_states(tmp_path / "b/checkpoint-4") == [0, 1, 2, 3]
    overwrite_end(checkpoint / "average.pt")
    assert choose(nodes("ab"))[0] == 4
    step, said = choose(nodes("cb"))
    assert (step, "WARNING: it comes without average.pt" in said) == (4, True)


@pytest.mark.parametrize(
    ("after", "saved_by"),
    [("cb", save), ("b", save), ("acd", save), ("ac", thread_ranks.save), ("bc", thread_ranks.save)],
)
def test_whichever_node_is_left_gives_its_newest_to_the_others(tmp_path, nodes, after, saved_by):
    saved_by(nodes("ab"), 4)
    saved_by(nodes("ab"), 8)
    survivor = tmp_path / min(after) / "checkpoint-8"
    before = contents(survivor), read_manifest(survivor)
    assert choose(nodes(after), had_one=True)[0] == 8
    for checkpoint in (tmp_path / name / "checkpoint-8" for name in after):
        assert (contents(checkpoint), read_manifest(checkpoint)) == before
    assert choose(nodes(after)) == (8, "")
    assert not list(tmp_path.glob("*/_set_aside")) + list(tmp_path.glob("*/.restoring"))


def test_nodes_that_change_places_swap_only_their_random_states(tmp_path, nodes, sent):
    thread_ranks.save(nodes("ab"), 4)
    assert choose(nodes("ba"))[0] == 4
    assert [random_states(tmp_path / name / "checkpoint-4") for name in "ba"] == [[0, 1], [2, 3]]
    assert sum(map(len, sent)) == sum(path.stat().st_size for path in tmp_path.glob("?/checkpoint-4/rng*"))


def test_a_survivors_damaged_checkpoint_is_not_sent(tmp_path, nodes):
    save(nodes("ab"), 4)
    save(nodes("ab"), 8)
    overwrite_end(tmp_path / "b/checkpoint-8/model.safetensors")
    assert choose(nodes("cb"))[0] == 4
    assert (steps_in(tmp_path / "c"), set_aside(tmp_path / "b")) == ([4], ["checkpoint-8"])


def test_damage_on_one_node_is_repaired_with_that_file_alone(tmp_path, nodes, sent):
    save(nodes("ab"), 4)
    overwrite_end(damaged := tmp_path / "a/checkpoint-4/model.safetensors")
    before = damaged.read_bytes()
    sent.clear()
    assert choose(nodes("ab"))[0] == 4
    assert b"".join(sent) == damaged.read_bytes() != before
    assert [path.read_bytes() for path in tmp_path.glob("a/_set_aside/*/model.safetensors")] == [before]


def test_a_save_that_one_node_has_sealed_counts(tmp_path, nodes):
    save(nodes("ab"), 4)
    (tmp_path / "a/checkpoint-4" / FILE_NAME).unlink()
    saving_mark(tmp_path / "a", 4).touch()
    save(nodes("ab"), 8, seal=False)
    assert choose(nodes("ab"))[0] == 4
    assert read_manifest(tmp_path / "a/checkpoint-4") == read_manifest(tmp_path / "b/checkpoint-4")


def test_notes_arrive_as_they_are_now(tmp_path, nodes):
    (checkpoint := tmp_path / "a/checkpoint-4").mkdir(parents=True)
    for name in ("edited.txt", "deleted.txt"):
        (checkpoint / name).write_text("before")
    (checkpoint / "empty.bin").touch()
    save(nodes("ab"), 4)
    (checkpoint / "edited.txt").write_text("and after")
    (checkpoint / "deleted.txt").unlink()
    assert choose(nodes("ac"))[0] == 4
    assert contents(tmp_path / "c/checkpoint-4") == contents(checkpoint)


@pytest.mark.parametrize("has_lost_power", [False, True])
def test_a_transfer_that_was_cut_off_goes_on_where_it_was(tmp_path, nodes, sent, monkeypatch, has_lost_power):
    save(nodes("ab"), 4)
    opened = transfer._opened_at

    def fail_within_the_optimizer(path, offset):
        if path.name == "optimizer.pt":
            path.write_bytes(bytes(70) if has_lost_power else (whole / path.name).read_bytes()[:70])
            raise OSError(errno.EIO, "the disk failed")
        return opened(path, offset)

    whole = tmp_path / "a/checkpoint-4"
    monkeypatch.setattr(transfer, "_opened_at", fail_within_the_optimizer)
    with pytest.raises(OSError, match="the disk failed"):
        choose(nodes("ac"))
    monkeypatch.setattr(transfer, "_opened_at", opened)
    assert (steps_in(tmp_path / "a"), steps_in(tmp_path / "c")) == ([4], [])

    sent.clear()
    assert choose(nodes("ac"))[0] == 4
    optimizer = contents(whole)["optimizer.pt"]
    assert b"".join(sent) == optimizer[70:] + (optimizer if has_lost_power else b"")
    assert contents(tmp_path / "c/checkpoint-4") == contents(whole)


def test_wrong_bytes_on_the_way_cost_no_checkpoint(tmp_path, nodes, monkeypatch):
    save(nodes("ab"), 4)
    save(nodes("ab"), 8)
    receive = ThreadRanks.receive
    monkeypatch.setattr(ThreadRanks, "receive", lambda *call: receive(*call).replace(b"www", b"xxx"))
    with pytest.raises(OSError, match=r"model\.safetensors of checkpoint-8 has twice arrived damaged"):
        choose(nodes("ac"))
    assert (steps_in(tmp_path / "a"), steps_in(tmp_path / "c")) == ([4, 8], [])


def test_without_space_nothing_is_sent_or_given_up(tmp_path, nodes, sent, monkeypatch):
    thread_ranks.save(nodes("ab"), 4)
    monkeypatch.setattr(peers, "free_bytes", lambda _: 100)
    with pytest.raises(RefusalError, match=r"on the node of rank 2 has .* free") as refusal:
        choose(nodes("ac"))
    assert (refusal.value.cause, sent, steps_in(tmp_path / "a")) == ("disk-full", [], [4])


def test_going_back_and_the_best_checkpoint_need_only_the_survivor(tmp_path, nodes):
    for step in (4, 8, 12):
        save(nodes("ab"), step)
    assert choose(nodes("cb"), from_step=8)[0] == 8
    on_ranks(nodes("cb"), lambda checkpoints: Resumption(checkpoints, None, structure, print).bring_back(4))
    assert steps_in(tmp_path / "b") == steps_in(tmp_path / "c") == [4, 8]


@pytest.mark.parametrize("copied", [4, 8])
def test_a_survivor_outranks_an_older_copy_and_one_of_a_lost_launch(tmp_path, nodes, copied):
    (place := tmp_path / "copy").mkdir()
    save(nodes("ab"), copied)
    on_ranks(nodes("ab"), lambda it: it.by_leader(lambda: copies_of(it, place).upload(copied)))
    save(nodes("ab"), 8)
    assert choose(nodes("cb"), place)[0] == 8
    assert read_manifest(tmp_path / "c/checkpoint-8") == read_manifest(tmp_path / "b/checkpoint-8")


def test_shards_that_one_node_has_all_of_are_whole(tmp_path, nodes):
    save(nodes("a"), 4, deepspeed=True)
    assert choose(nodes("ab"))[0] == 4
    assert contents(tmp_path / "b/checkpoint-4") == contents(tmp_path / "a/checkpoint-4")


def test_two_saves_of_one_step_are_not_chosen_between(tmp_path, nodes):
    save(nodes("ab"), 4)
    save(nodes("ab"), 8)
    shutil.copytree(tmp_path / "a", tmp_path / "old")
    save(nodes("ab"), 8)
    assert choose([tmp_path / "old", tmp_path / "b", tmp_path / "c"])[0] == 4


# The names are those of deepspeed/runtime/engine.py and pipe/module.py in DeepSpeed 0.20.3.
@pytest.mark.parametrize(
    ("name", "is_split"),
    [
        ("mp_rank_00_model_states.pt", False),
        ("mp_rank_01_model_states.pt", True),
        ("bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt", True),
        ("expp_rank_0_mp_rank_00_optim_states.pt", True),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", True),
        ("layer_03-model_states.pt", True),
    ],
)
def test_any_kind_of_deepspeeds_parallelism_splits_a_checkpoint(name, is_split):
    assert structure.is_split([f"global_step4/{name}"]) is is_split
