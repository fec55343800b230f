"""Sealing and choosing checkpoints, with threads as ranks."""

import hashlib
import json
import os
import shutil

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.manifest import FILE_NAME
from hostprep.runtime.adapters.transformers.structure import structural_problem
from hostprep.runtime.checkpoints import late_files
from tests.runtime.thread_ranks import choose, cut, on_ranks, overwrite_end, save, set_aside, write_checkpoint


def test_the_manifest_lists_every_ranks_files_with_size_and_checksum(tmp_path, shared):
    save(shared, 4)
    checkpoint = tmp_path / "checkpoint-4"
    contents = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    manifest = json.loads(contents.pop(FILE_NAME))
    assert len(manifest.pop("save_id")) == 32
    assert manifest == {
        "ranks": [0, 1],
        "loss": None,
        "is_finite": True,
        "version": 1,
        "step": 4,
        "world_size": 2,
        "train_call": 1,
        **dict.fromkeys(("run_id", "job", "start_id"), ""),
        **dict.fromkeys(("record", "progress")),
        "files": {
            name: {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}
            for name, content in contents.items()
        },
    }
    assert list(tmp_path.iterdir()) == [checkpoint]


def test_an_empty_folder_begins_at_zero_and_otherwise_the_highest_step_wins(shared):
    assert choose(shared) == (None, "")
    save(shared, 9)
    save(shared, 10)
    assert choose(shared) == (10, "")


@pytest.mark.parametrize(
    ("name", "harm", "message"),
    [
        ("model.safetensors", overwrite_end, "model.safetensors has the wrong checksum"),
        ("rng_state_1.pth", lambda path: path.unlink(), "rng_state_1.pth is missing"),
        ("trainer_state.json", cut, "trainer_state.json has 10 bytes instead of 18"),
        (FILE_NAME, cut, f"{FILE_NAME} is damaged"),
    ],
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(tmp_path, shared, name, harm, message):
    save(shared, 4)
    save(shared, 8)
    harm(tmp_path / "checkpoint-8" / name)
    assert choose(shared) == (4, f"set checkpoint-8 aside in OUT/{SET_ASIDE}: {message}")
    assert (steps_in(tmp_path), set_aside(tmp_path)) == ([4], ["checkpoint-8"])


def test_a_save_that_was_never_sealed_is_not_adopted_however_complete_it_looks(shared):
    save(shared, 4)
    save(shared, 8, seal=False)
    assert choose(shared) == (4, f"set checkpoint-8 aside in OUT/{SET_ASIDE}: its save never finished")


def test_a_kill_in_the_very_first_save_starts_over_and_says_so(tmp_path, shared):
    save(shared, 4, seal=False)
    step, said = choose(shared)
    assert step is None
    assert "starting over from step 0" in said
    assert set_aside(tmp_path) == ["checkpoint-4"]


def test_with_no_usable_checkpoint_every_start_is_refused_and_nothing_is_moved(tmp_path, shared):
    save(shared, 4)
    save(shared, 8, seal=False)
    overwrite_end(tmp_path / "checkpoint-4" / "model.safetensors")
    for _ in range(2):
        with pytest.raises(RefusalError, match=r"checkpoint-4: model\.safetensors has the wrong checksum"):
            choose(shared)
    assert steps_in(tmp_path) == [4, 8]


def test_a_complete_checkpoint_from_before_hostprep_is_adopted_and_sealed(tmp_path, shared):
    write_checkpoint(tmp_path, 4)
    (write_checkpoint(tmp_path, 8) / "trainer_state.json").unlink()
    step, said = choose(shared)
    assert step == 4
    assert "adopted OUT/checkpoint-4" in said
    assert choose(shared) == (4, "")


def test_an_incomplete_checkpoint_from_before_hostprep_is_not_trained_over(tmp_path, shared):
    (write_checkpoint(tmp_path, 4) / "optimizer.pt").unlink()
    with pytest.raises(RefusalError, match=r"optimizer\.pt is missing"):
        choose(shared)


def test_a_manifest_with_only_the_first_fields_of_version_1_is_good(tmp_path, shared):
    save(shared, 4)
    path = tmp_path / "checkpoint-4" / FILE_NAME
    fields = json.loads(path.read_text())
    path.write_text(
        json.dumps({key: fields[key] for key in ("version", "step", "world_size", "train_call", "files")})
    )
    assert choose(shared) == (4, "")


def test_a_folder_that_has_lost_its_checkpoints_does_not_begin_again(shared):
    with pytest.raises(RefusalError, match="those that it had are gone"):
        choose(shared, had_one=True)


def test_going_back_sets_the_later_ones_aside_unless_the_step_is_not_there(tmp_path, shared):
    for step in (4, 8, 12):
        save(shared, step)
    with pytest.raises(RefusalError, match=r"cannot go back to step 6: it is missing.*4, 8, 12"):
        choose(shared, from_step=6)
    assert (choose(shared, from_step=8)[0], steps_in(tmp_path)) == (8, [4, 8])
    assert (choose(shared, from_step=0)[0], steps_in(tmp_path)) == (None, [])
    assert len(set_aside(tmp_path)) == 3


def test_a_checkpoint_from_before_hostprep_keeps_the_world_size_that_saved_it(tmp_path):
    write_checkpoint(tmp_path, 4, deepspeed=True)
    assert choose([tmp_path] * 3)[0] == 4
    assert json.loads((tmp_path / "checkpoint-4" / FILE_NAME).read_text())["world_size"] == 2


def test_fewer_nodes_go_on_from_one_nodes_part_unless_it_has_only_some_zero_shards(tmp_path, separate):
    save(separate, 4)
    assert choose(separate[:2])[0] == 4
    save(separate, 8, deepspeed=True)
    with pytest.raises(RefusalError, match="the files of ranks 2, 3 of 4 are missing"):
        choose(separate[:2])
    assert steps_in(tmp_path / "a") == [4, 8]


def test_a_manifest_from_a_newer_release_is_refused_rather_than_set_aside(tmp_path, shared):
    save(shared, 4)
    save(shared, 8)
    (tmp_path / "checkpoint-8" / FILE_NAME).write_text('{"version": 2}')
    with pytest.raises(RefusalError, match="Upgrade hostprep"):
        choose(shared)


def test_nodes_without_a_shared_folder_fall_back_together(tmp_path, separate):
    save(separate, 4, deepspeed=True)
    save(separate, 8, deepspeed=True)
    (tmp_path / "b" / "checkpoint-8" / "rng_state_3.pth").unlink()
    step, said = choose(separate)
    assert step == 4
    assert "rng_state_3.pth is missing on the node of rank 2" in said
    assert set_aside(tmp_path / "a") == set_aside(tmp_path / "b") == ["checkpoint-8"]


def test_a_node_that_lost_its_folder_does_not_send_the_others_back_to_zero(tmp_path, separate):
    save(separate, 4, deepspeed=True)
    shutil.rmtree(tmp_path / "b")
    told = r"shards of ranks 2, 3 \(it is missing on the node of rank 2\).*Bring back.*a copy.*--from-step 0"
    with pytest.raises(RefusalError, match=told):
        choose(separate)
    assert (steps_in(tmp_path / "a"), list((tmp_path / "b").glob("*checkpoint*"))) == ([4], [])


@pytest.mark.parametrize(
    ("limit", "keep", "left"), [(2, {16}, [12, 16]), (2, {16, 4}, [4, 16]), (1, {16, 8}, [8, 16])]
)
def test_pruning_spares_the_newest_and_the_best(tmp_path, shared, limit, keep, left):
    for step in (4, 8, 12, 16):
        write_checkpoint(tmp_path, step)
    on_ranks(shared, lambda checkpoints: checkpoints.prune(limit, keep))
    assert steps_in(tmp_path) == left


@pytest.mark.parametrize("deepspeed", [False, True])
def test_the_structural_check_notices_any_file_that_is_cut_or_needed_and_missing(tmp_path, deepspeed):
    path = write_checkpoint(tmp_path, 4, deepspeed=deepspeed)
    assert structural_problem(path, 4, [0, 1]) is None
    assert structural_problem(path, 5, [0, 1]) == "trainer_state.json is of step 4"
    for file in [file for file in path.rglob("*") if file.is_file()]:
        content = file.read_bytes()
        if file.name != "latest":
            cut(file)
            assert file.name in structural_problem(path, 4, [0, 1])
        file.unlink()
        needed = not (deepspeed and file.name in ("model.safetensors", "scheduler.pt"))
        assert (structural_problem(path, 4, [0, 1]) is not None) is needed, file
        file.write_bytes(content)


@pytest.mark.parametrize("is_a_mount", [True, False])
def test_a_shared_folder_that_shows_files_late_is_refused_before_a_save(tmp_path, monkeypatch, is_a_mount):
    folders, looks, exists = [tmp_path / "a", tmp_path / "b"], [], os.path.exists

    def show_the_others_files(*_):
        for probe in list(tmp_path.glob("*/.hostprep-probe-*")):
            for folder in folders:
                (folder / probe.name).touch()

    def work(checkpoints):
        looks.append(checkpoints.is_shared)
        checkpoints.ranks.gather(show_the_others_files())
        checkpoints.begin_save(2)

    monkeypatch.setattr(late_files, "_may_be_shared", lambda _: is_a_mount)
    monkeypatch.setattr(late_files.time, "sleep", show_the_others_files)
    with pytest.raises(RefusalError, match="only later"):
        on_ranks(folders, work)
    assert (looks, exists(folders[0] / ".checkpoint-2.saving")) == (
        [] if is_a_mount else [False, False],
        False,
    )
