"""Copies of checkpoints in a folder and through the real rclone, with threads as ranks."""

import shutil

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.manifest import FILE_NAME, read_manifest
from hostprep.runtime.checkpoints.folder import Owner
from tests.runtime.thread_ranks import (
    choose,
    copies_of,
    on_ranks,
    overwrite_end,
    save,
    set_aside,
    write_checkpoint,
)


class Place:
    def __init__(self, volume, kind):
        volume.mkdir()
        self.folder = volume / "demo"
        self._name = f":local:{volume}" if kind == "rclone" else str(volume)

    def __str__(self):
        return self._name

    def names(self):
        return sorted(path.name for path in self.folder.glob("checkpoint-*"))


@pytest.fixture(params=["folder", pytest.param("rclone", marks=pytest.mark.rclone)])
def place(request, tmp_path):
    return Place(tmp_path / "other volume", request.param)


def save_and_copy(folders, place, step, limit=None, **options):
    def work(checkpoints):
        copies = copies_of(checkpoints, place)
        checkpoints.by_leader(lambda: copies.upload(step))
        if limit:
            checkpoints.prune(limit, {step})
            checkpoints.by_leader(lambda: copies.prune(limit, step))

    save(folders, step, **options)
    on_ranks(folders, work)


def test_an_empty_node_gets_its_own_part_back_and_all_go_back_to_the_newest_copy(tmp_path, separate, place):
    save_and_copy(separate, place, 4, deepspeed=True)
    save(separate, 8, deepspeed=True)
    before = read_manifest(tmp_path / "b/checkpoint-4")
    shutil.rmtree(tmp_path / "b")

    step, said = choose(separate, place)

    assert (step, f"restored checkpoint-4 from {place}" in said) == (4, True)
    assert read_manifest(tmp_path / "b/checkpoint-4") == before
    assert set_aside(tmp_path / "a") == ["checkpoint-8"]


def test_fewer_nodes_gather_all_zero_shards_from_the_copy(tmp_path, separate, place):
    save_and_copy(separate, place, 4, deepspeed=True)
    assert choose(separate[:2], place)[0] == 4
    assert read_manifest(tmp_path / "a/checkpoint-4").ranks == [0, 1, 2, 3]
    assert len(list(tmp_path.glob("a/checkpoint-4/*/*optim_states.pt"))) == 4


def test_damage_here_is_repaired_from_the_copy_and_damage_there_is_not_believed(tmp_path, place):
    folders = [tmp_path / "out"] * 2
    for step in (4, 8):
        save_and_copy(folders, place, step)
    overwrite_end(tmp_path / "out/checkpoint-8/model.safetensors")
    assert choose(folders, place)[0] == 8

    shutil.rmtree(tmp_path / "out")
    overwrite_end(place.folder / "checkpoint-8/model.safetensors")
    step, said = choose(folders, place)
    assert (step, "is damaged: model.safetensors has the wrong checksum" in said) == (4, True)


def test_a_copy_that_was_cut_short_does_not_count_and_is_made_again(tmp_path, place):
    folders = [tmp_path / "out"]
    save_and_copy(folders, place, 4)
    (place.folder / "checkpoint-4" / FILE_NAME).unlink()
    assert choose([tmp_path / "empty"], place) == (None, "")
    on_ranks(folders, lambda checkpoints: copies_of(checkpoints, place).upload(4))
    assert choose([tmp_path / "empty"], place)[0] == 4


def test_parts_of_two_saves_of_one_step_are_never_mixed(tmp_path, separate, place):
    for step in (4, 8):
        save_and_copy(separate, place, step, deepspeed=True)
    save(separate, 8, deepspeed=True)
    shutil.rmtree(tmp_path / "b")
    step, said = choose(separate, place)
    assert (step, "parts of different saves" in said) == (4, True)


def test_the_copy_is_pruned_like_the_folder_and_forgets_what_a_rewind_gives_up(tmp_path, separate, place):
    for step in (4, 8, 12):
        save_and_copy(separate, place, step, limit=2)
    assert place.names() == [
        f"checkpoint-{step}.ranks-{ranks}" for step in (12, 8) for ranks in ("0-1", "2-3")
    ]
    assert choose(separate, place, from_step=8)[0] == choose(separate, place)[0] == 8
    assert len(set_aside(place.folder)) == 2


@pytest.mark.parametrize("lost", ["/no/such/volume", pytest.param("unknown:b", marks=pytest.mark.rclone)])
def test_a_copy_that_cannot_be_read_holds_up_only_a_job_that_would_begin_at_zero(tmp_path, shared, lost):
    with pytest.raises(RefusalError, match="cannot use the copies") as refusal:
        choose(shared, lost)
    assert refusal.value.cause == "copy-unreachable"
    save(shared, 4)
    assert (choose(shared, lost)[0], steps_in(tmp_path)) == (4, [4])


def test_a_folder_is_not_its_own_copy(tmp_path):
    with pytest.raises(RefusalError, match="onto itself"):
        choose([tmp_path / "demo"], tmp_path)


def test_another_runs_checkpoints_and_copies_are_neither_overwritten_nor_pruned(tmp_path, place):
    def save_as(run_id, folder, step):
        def work(checkpoints):
            checkpoints.owner = Owner(run_id=run_id, job="demo")
            checkpoints.begin_save(step)
            write_checkpoint(folder, step)
            checkpoints.seal(step, record={"settings": {}})
            checkpoints.prune(1, {step})
            copies_of(checkpoints, place).upload(step)
            copies_of(checkpoints, place).prune(1, step)

        on_ranks([folder], work)

    save_as("theirs", tmp_path / "out", 4)
    for folder in ("out", "elsewhere"):
        with pytest.raises(RefusalError, match=r"meanwhile|belongs to another run"):
            save_as("ours", tmp_path / folder, 4)
    save_as("ours", tmp_path / "out", 8)
    assert (steps_in(tmp_path / "out"), place.names()) == ([4, 8], ["checkpoint-4", "checkpoint-8"])
    assert read_manifest(place.folder / "checkpoint-4").run_id == "theirs"


def test_a_restore_that_was_cut_off_goes_on_where_it_was(tmp_path, shared, monkeypatch):
    save_and_copy(shared, place := Place(tmp_path / "volume", "folder"), 4)
    shutil.rmtree(tmp_path / "checkpoint-4")
    copy, copied = shutil.copyfile, []

    def copy_until_the_link_drops(source, target):
        copied.append(source.name)
        if len(copied) == 4:
            raise ConnectionResetError
        copy(source, target)

    monkeypatch.setattr(shutil, "copyfile", copy_until_the_link_drops)
    with pytest.raises(RefusalError):
        choose(shared, place)
    assert choose(shared, place)[0] == 4
    assert sorted(copied[:3] + copied[4:]) == sorted(read_manifest(tmp_path / "checkpoint-4").files)
