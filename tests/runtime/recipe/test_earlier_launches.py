"""What the ranks learn of a run's earlier launches, on nodes that share no folder."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.manifest import Manifest, write_manifest
from hostprep.protocol.recipe_record import RecipeRecord
from hostprep.runtime.recipe.continuity import EarlierLaunches, require_resumable
from hostprep.runtime.recipe.shaping import require_same_on_all_nodes
from tests.runtime.configs import runtime_config
from tests.runtime.thread_ranks import ThreadRanks

LORA = RecipeRecord("toy", "lora", "rank 16 and alpha 32 on the usual layers", "ddp")


def seal(folder, step, run_id, settings):
    (path := folder / f"checkpoint-{step}").mkdir(parents=True)
    write_manifest(path, Manifest(step, 1, 1, {}, [0], run_id=run_id, record={"settings": settings}))


def on_nodes(count, work):
    values, barrier = [None] * count, threading.Barrier(count, timeout=60)
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda rank: work(ThreadRanks(rank, values, barrier, [])), range(count)))


def earlier_launches(folder, *configs):
    def gather(ranks):
        own = folder / f"node{ranks.rank}"
        return EarlierLaunches.gather(own, runtime_config("job", str(own), **configs[ranks.rank]), ranks)

    first, *others = on_nodes(len(configs), gather)
    assert all(other == first for other in others)
    return first


def test_a_replaced_first_node_learns_from_the_checkpoints_of_another(tmp_path):
    seal(tmp_path / "node1", 2, "ours", {"pin": "old"})
    seal(tmp_path / "node1", 10, "ours", {"pin": "new"})
    assert earlier_launches(tmp_path, {}, {"run_ids": ["ours"]}).recorded("pin") == "new"


def test_before_the_first_checkpoint_the_state_of_any_node_counts(tmp_path):
    stages = {"out": {"record": {"settings": {"pin": "first"}}, "is_sealed": False, "has_ended": False}}
    earlier = earlier_launches(tmp_path, {}, {"stages": stages})
    assert (earlier.recorded("pin"), earlier.sealed) == ("first", [])


def test_a_new_run_takes_nothing_from_the_old_ones_checkpoints_or_copies(tmp_path):
    seal(tmp_path / "node0", 2, "old", {"pin": "old"})
    seal(tmp_path / "copies/job", 2, "old", {"pin": "old"})
    told = {"run_ids": ["new"], "is_new_run": True, "copy_to": str(tmp_path / "copies")}
    assert earlier_launches(tmp_path, told) == EarlierLaunches([], [], has_unrecorded=False)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"method": "qlora"}, "recipe.method"),
        ({"adapter": "rank 8"}, "recipe.lora"),
        ({"layout": "zero3"}, "checkpoint layout"),
    ],
)
def test_what_cannot_be_loaded_is_refused_even_from_a_copy(tmp_path, change, named):
    seal(tmp_path / "copies/job", 2, "ours", LORA.settings())
    earlier = earlier_launches(tmp_path, {"copy_to": str(tmp_path / "copies")})
    accepting = runtime_config("job", "out", start_token="a accept-changes")

    require_resumable(LORA, earlier, tmp_path, accepting)
    with pytest.raises(RefusalError, match=f"Not even --accept-changes can load it with another {named}"):
        require_resumable(replace(LORA, **change), earlier, tmp_path, accepting)


def test_the_file_that_72ba809_wrote_still_guards_its_checkpoints(tmp_path):
    stored = {"version": 1, "model": "toy", "method": "full", "adapter": "", "layout": "ddp"}
    (tmp_path / "hostprep-recipe.json").write_text(json.dumps(stored))
    with pytest.raises(RefusalError, match=r"\(recipe.method: full -> lora\)"):
        require_resumable(
            LORA, EarlierLaunches([], [], has_unrecorded=True), tmp_path, runtime_config("job", "out")
        )


def test_nodes_with_different_data_are_refused():
    with pytest.raises(RefusalError, match="rank 0 has these, and rank 1 has those"):
        on_nodes(2, lambda ranks: require_same_on_all_nodes(("these", "those")[ranks.rank], ranks))
