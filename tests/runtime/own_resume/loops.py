"""Training loops that know nothing of hostprep, each with its own way to save and an option to resume.

`KILL_IN_SAVE` and `KILL_AT` list steps at which it kills itself, once each: within the save, or before it.
"""

import argparse
import collections
import hashlib
import json
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def kill_once(variable, step, rank):
    mark = Path(f"{variable}-{step}.log")
    if str(step) in os.environ.get(variable, "").split(",") and rank == RANK and not mark.exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


class Fuse:
    """Is saved as its step, and so runs in the middle of a save."""

    def __init__(self, step, rank=0):
        self.step, self.rank = step, rank

    def __reduce__(self):
        kill_once("KILL_IN_SAVE", self.step, self.rank)
        return collections.OrderedDict, ([("step", self.step)],)  # which any torch.load allows

    def __deepcopy__(self, _):
        return self


class Plain:
    """One file, which each save overwrites."""

    def __init__(self, model, out):
        self.out, self.bare = out, model
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.model = model.to(self.device)
        if SIZE > 1:
            dist.init_process_group("gloo")
            self.model = torch.nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=ARGS.lr)

    def update(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def state(self, step):
        return {"model": self.bare.state_dict(), "optimizer": self.optimizer.state_dict(), "step": Fuse(step)}

    def save(self, step):
        if RANK == 0:
            torch.save(self.state(step), self.out / "ckpt.pt")

    def load(self, path):
        state = torch.load(path)
        self.bare.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        return state["step"]["step"]


class Handle(Plain):
    def save(self, step):
        if RANK == 0:
            with open(self.out / "ckpt.pt", "wb") as file:
                torch.save(self.state(step), file)


class Parts(Plain):
    """One folder, whose files each save overwrites one by one."""

    def save(self, step):
        if RANK == 0:
            (folder := self.out / "last").mkdir(exist_ok=True)
            torch.save(self.bare.state_dict(), folder / "model.pt")
            kill_once("KILL_IN_SAVE", step, 0)
            torch.save(self.optimizer.state_dict(), folder / "optimizer.pt")
            (folder / "step.json").write_text(json.dumps(step))

    def load(self, path):
        self.bare.load_state_dict(torch.load(path / "model.pt"))
        self.optimizer.load_state_dict(torch.load(path / "optimizer.pt"))
        return json.loads((path / "step.json").read_text())


class Distributed(Plain):
    def sharded(self, step):
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer", "step"), (*get_state_dict(self.model, self.optimizer), step)))  # noqa: B905

    def save(self, step):
        import torch.distributed.checkpoint as dcp

        dcp.save(self.sharded(Fuse(step, RANK)), checkpoint_id=self.out / f"step_{step}")

    def load(self, path):
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict import set_state_dict

        dcp.load(state := self.sharded(0), checkpoint_id=path)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        return int(path.name.removeprefix("step_"))


class Background(Distributed):
    saving = None

    def save(self, step):
        import torch.distributed.checkpoint as dcp

        if self.saving:
            self.saving.result()
        elif SIZE > 1:
            self.group = dist.new_group(backend="gloo")
        path, group = self.out / f"step_{step}", getattr(self, "group", None)
        self.saving = dcp.async_save(self.sharded(Fuse(step, RANK)), checkpoint_id=path, process_group=group)
        if step == ARGS.steps:
            self.saving.result()


class Accelerate:
    def __init__(self, model, out):
        from accelerate import Accelerator

        self.out, self.bare, self.step = out, model, 0
        self.accelerator = Accelerator(cpu=not torch.cuda.is_available())
        self.device = self.accelerator.device
        optimizer = torch.optim.AdamW(model.parameters(), lr=ARGS.lr)
        self.model, self.optimizer = self.accelerator.prepare(model, optimizer)
        self.accelerator.register_for_checkpointing(self)

    def state_dict(self):
        kill_once("KILL_IN_SAVE", self.step, 0 if SIZE == 1 else None)
        return {}

    def load_state_dict(self, _):
        pass

    def update(self, loss):
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def save(self, step):
        self.step = step
        kill_once("KILL_IN_SAVE", step, 1)  # the first rank's part is then whole, and the save is not
        self.accelerator.save_state(str(self.out / f"step_{step}"))

    def load(self, path):
        self.accelerator.load_state(str(path), map_location="cpu")
        return int(path.name.removeprefix("step_"))


class DeepSpeed:
    """It loads whatever `latest` names."""

    def __init__(self, model, out):
        import deepspeed

        self.out, self.bare = out, model
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
        groups = [{"params": layer.parameters()} for layer in (model[0], model[2])]
        optimizer = torch.optim.AdamW(groups, lr=ARGS.lr)
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self.device = self.model.device

    def update(self, loss):
        self.model.backward(loss)
        self.model.step()

    def save(self, step):
        self.model.save_checkpoint(str(self.out), client_state={"step": Fuse(step)})

    def load(self, _):
        return self.model.load_checkpoint(str(self.out))[1]["step"]["step"]


# With the pattern of each one's checkpoints.
KINDS = {
    "plain": (Plain, "out/ckpt.pt"),
    "handle": (Handle, "out/ckpt.pt"),
    "parts": (Parts, "out/last"),
    "dcp": (Distributed, "out/step_*"),
    "async": (Background, "out/step_*"),
    "accelerate": (Accelerate, "out/step_*"),
    "deepspeed": (DeepSpeed, "out/global_step*"),
}


def main():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
    (out := Path("out")).mkdir(exist_ok=True)
    loop = KINDS[ARGS.kind][0](model, out)
    first = loop.load(Path(ARGS.resume_from)) if ARGS.resume_from else 0
    if RANK == 0:
        print(f"going on from step {first}", flush=True)
    for step in range(first + 1, ARGS.steps + 1):
        rows = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * SIZE + RANK)).to(loop.device)
        loop.update((loop.model(rows) - rows.sum(1, keepdim=True)).square().mean())
        kill_once("KILL_AT", step, 0)
        if step % ARGS.save_every == 0:
            loop.save(step)
    if RANK == 0:
        values = torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])
        print(f"weights sha256: {hashlib.sha256(repr(values.tolist()).encode()).hexdigest()}", flush=True)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--kind", choices=KINDS, default="plain")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--save_every", type=int, default=4)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--resume_from")
    ARGS = parser.parse_args()
    main()
