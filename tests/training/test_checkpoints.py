"""Sealing and choosing checkpoints, with threads as ranks."""

import hashlib
import json
import shutil
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from hostprep.training.checkpoints import SET_ASIDE, Checkpoints, steps_in
from hostprep.training.manifest import FILE_NAME, RefusalError
from hostprep.training.resume import choose_step
from hostprep.training.structure import structural_problem


class ThreadRanks:
    def __init__(self, rank, values, barrier):
        self.rank, self.size = rank, len(values)
        self._values, self._barrier = values, barrier

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        gathered = list(self._values)
        self._barrier.wait()
        return gathered


def on_ranks(folders, work):
    """Run `work` on one rank for each entry of `folders`; all must come to the same result."""
    values, barrier = [None] * len(folders), threading.Barrier(len(folders), timeout=60)
    with ThreadPoolExecutor(len(folders)) as pool:
        futures = [
            pool.submit(
                lambda rank: work(Checkpoints(folders[rank], ThreadRanks(rank, values, barrier))), rank
            )
            for rank in range(len(folders))
        ]
    outcomes = [type(future.exception()) if future.exception() else future.result() for future in futures]
    assert len(set(outcomes)) == 1
    return futures[0].result()


def write_torch_file(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("data.pkl", path.name * 20)


def write_checkpoint(folder, step, ranks=(0, 1), deepspeed=False):
    path = folder / f"checkpoint-{step}"
    for rank in ranks:
        write_torch_file(path / f"rng_state_{rank}.pth")
        if deepspeed:
            write_torch_file(path / f"global_step{step}/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    if deepspeed:
        write_torch_file(path / f"global_step{step}/mp_rank_00_model_states.pt")
        (path / "latest").write_text(f"global_step{step}")
    else:
        write_torch_file(path / "optimizer.pt")
    write_torch_file(path / "scheduler.pt")
    header = json.dumps({"w": {"dtype": "U8", "shape": [64], "data_offsets": [0, 64]}}).encode()
    (path / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"w" * 64)
    (path / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    return path


def save(folders, step, seal=True, train_call=1):
    on_ranks(folders, lambda checkpoints: checkpoints.begin_save(step))
    for folder in set(folders):
        write_checkpoint(folder, step, [rank for rank, own in enumerate(folders) if own == folder])
    if seal:
        on_ranks(folders, lambda checkpoints: checkpoints.seal(step, train_call))


def choose(folders):
    def work(checkpoints):
        said = []
        step = choose_step(checkpoints, said.append)
        return step, "\n".join(said).replace(str(checkpoints.folder), "OUT")

    return on_ranks(folders, work)


def set_aside(folder):
    return sorted(path.name.split(".")[0] for path in (folder / SET_ASIDE).glob("*"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


def overwrite_end(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))


@pytest.fixture
def shared(tmp_path):
    return [tmp_path, tmp_path]


@pytest.fixture
def separate(tmp_path):
    return [tmp_path / "a", tmp_path / "a", tmp_path / "b", tmp_path / "b"]


def test_the_manifest_lists_every_ranks_files_with_size_and_checksum(tmp_path, shared):
    save(shared, 4)
    checkpoint = tmp_path / "checkpoint-4"
    contents = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
    assert json.loads(contents.pop(FILE_NAME)) == {
        "version": 1,
        "step": 4,
        "world_size": 2,
        "train_call": 1,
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


def test_a_manifest_from_a_newer_release_is_refused_rather_than_set_aside(tmp_path, shared):
    save(shared, 4)
    save(shared, 8)
    (tmp_path / "checkpoint-8" / FILE_NAME).write_text('{"version": 2}')
    with pytest.raises(RefusalError, match="Upgrade hostprep"):
        choose(shared)


def test_a_checkpoint_of_a_second_train_call_is_not_fed_to_the_first(shared):
    save(shared, 4, train_call=2)
    with pytest.raises(RefusalError, match="output_dir of its own"):
        choose(shared)


def test_nodes_without_a_shared_folder_fall_back_together(tmp_path, separate):
    save(separate, 4)
    save(separate, 8)
    (tmp_path / "b" / "checkpoint-8" / "rng_state_3.pth").unlink()
    step, said = choose(separate)
    assert step == 4
    assert "rng_state_3.pth is missing on the node of rank 2" in said
    assert set_aside(tmp_path / "a") == set_aside(tmp_path / "b") == ["checkpoint-8"]


def test_a_node_that_lost_its_folder_does_not_send_the_others_back_to_zero(tmp_path, separate):
    save(separate, 4)
    shutil.rmtree(tmp_path / "b")
    with pytest.raises(RefusalError, match="it is missing on the node of rank 2"):
        choose(separate)
    assert steps_in(tmp_path / "a") == [4]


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
