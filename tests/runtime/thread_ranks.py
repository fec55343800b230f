"""Threads as ranks, and small files as their checkpoints."""

import json
import queue
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

from hostprep.protocol.checkpoint_folder import SET_ASIDE
from hostprep.runtime.adapters.transformers import structure
from hostprep.runtime.checkpoints.copies import Copies
from hostprep.runtime.checkpoints.folder import Checkpoints
from hostprep.runtime.checkpoints.resume import Resumption
from tests.runtime.configs import runtime_config


class ThreadRanks:
    def __init__(self, rank, values, barrier, links):
        self.rank, self.size = rank, len(values)
        self._values, self._barrier, self._links = values, barrier, links

    def send(self, receiver, data):
        self._links[self.rank][receiver].put(data, timeout=60)

    def receive(self, sender):
        return self._links[sender][self.rank].get(timeout=60)

    def gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        gathered = list(self._values)
        self._barrier.wait()
        return gathered


def on_ranks(folders, work):
    """Run `work` on one rank for each entry of `folders`; all must come to the same result."""
    values, barrier = [None] * len(folders), threading.Barrier(len(folders), timeout=60)
    links = [[queue.Queue(2) for _ in folders] for _ in folders]
    with ThreadPoolExecutor(len(folders)) as pool:
        futures = [
            pool.submit(
                lambda rank: work(Checkpoints(folders[rank], ThreadRanks(rank, values, barrier, links))), rank
            )
            for rank in range(len(folders))
        ]
    outcomes = [type(future.exception()) if future.exception() else future.result() for future in futures]
    assert len({outcome[0] if isinstance(outcome, tuple) else outcome for outcome in outcomes}) == 1
    if isinstance(outcomes[0], tuple):  # a step, and what each rank said
        return outcomes[0][0], "\n".join(dict.fromkeys(filter(None, (said for _, said in outcomes))))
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


def save(folders, step, seal=True, deepspeed=False, **facts):
    """Without `is_split` among the facts, each node has only its own ranks' files."""
    on_ranks(folders, lambda checkpoints: checkpoints.begin_save(step))
    for folder in set(folders):
        write_checkpoint(folder, step, [rank for rank, own in enumerate(folders) if own == folder], deepspeed)
    if seal:
        on_ranks(folders, lambda checkpoints: checkpoints.seal(step, **facts).save_id)


def choose(folders, copy_to=None, from_step=None, had_one=False):
    def work(checkpoints):
        said = []
        copies = copy_to and copies_of(checkpoints, copy_to)
        resumption = Resumption(checkpoints, copies, structure, said.append)
        step = resumption.newest(had_one) if from_step is None else resumption.rewind(from_step)
        return step, "\n".join(said).replace(str(checkpoints.folder), "OUT")

    return on_ranks(folders, work)


def copies_of(checkpoints, copy_to):
    return Copies(runtime_config("demo", str(checkpoints.folder), copy_to=str(copy_to)), checkpoints)


def set_aside(folder):
    return sorted(path.name.split(".")[0] for path in (folder / SET_ASIDE).glob("*"))


def cut(path):
    path.write_bytes(path.read_bytes()[:-8])


def overwrite_end(path):
    path.write_bytes(path.read_bytes()[:-8] + bytes(8))
