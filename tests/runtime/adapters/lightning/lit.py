"""A tiny job for scripts that tests write. Each step goes to steps.log, with its rate and rows."""

import hashlib
import json
import logging
import os
import random
import signal
import time
import warnings
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint  # noqa: F401
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler  # noqa: F401

OUT = Path(os.environ["HOSTPREP_OUTPUT_DIR"])
SEEN = []

warnings.simplefilter("ignore")
for name in ("lightning.pytorch", "lightning.fabric"):
    logging.getLogger(name).setLevel(logging.WARNING)


def row(number, noise=0.0):
    return torch.tensor([float(number), 20 + noise]), torch.tensor([number % 7 / 7])


class Rows(Dataset):
    def __init__(self, count=12, is_noisy=False):
        self.count, self.is_noisy = count, is_noisy

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return row(index, torch.rand(()).item() if self.is_noisy else 0.0)


class Stream(IterableDataset):
    """Shuffles with a generator of its own."""

    def __init__(self):
        self.random = random.Random(3)

    def __iter__(self):
        return map(row, self.random.sample(range(12), 12))


def loader(rows=None, batch_size=2, **options):
    rows = Rows() if rows is None else rows
    shuffle = isinstance(rows, Rows) and "sampler" not in options
    return DataLoader(rows, batch_size, shuffle, **options)


def held_out(**options):
    return DataLoader(Rows(4), 2, **options)


def by_step(optimizer, trainer):
    steps = trainer.estimated_stepping_batches
    return {"scheduler": lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps), "interval": "step"}


def by_epoch(optimizer, trainer):
    return lr_scheduler.StepLR(optimizer, 1, 0.5)


def by_plateau(monitor):
    def make(optimizer, trainer):
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=0, threshold=0)
        return {"scheduler": scheduler, "monitor": monitor}

    return make


class Net(pl.LightningModule):
    def __init__(self, lr=0.01, schedule=None, kind="AdamW", seed=0, smoothing=0.0, num_workers=0):
        if seed is not None:
            pl.seed_everything(seed)
        super().__init__()
        self.save_hyperparameters(ignore="schedule")
        self.schedule = schedule
        layers = torch.nn.Linear(2, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        self.net = torch.nn.Sequential(*layers)

    def loss(self, batch):
        if isinstance(batch, dict):
            return sum(map(self.loss, batch.values()))
        if self.training:
            SEEN.extend(batch[0][:, 0].long().tolist())
        return (self.net(batch[0] / 20) - batch[1]).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=1, sync_dist=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        optimizer = getattr(torch.optim, self.hparams.kind)(self.parameters(), self.hparams.lr)
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self.schedule(optimizer, self.trainer)}


class TwoOptimizers(Net):
    """The second gathers gradients over two batches."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(batch))
        for optimizer in self.optimizers()[: 1 + index % 2]:
            optimizer.step()
            optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        first, second = (torch.optim.Adam(self.net[at].parameters(), 0.01) for at in (0, 2))
        return [first, second], [lr_scheduler.ExponentialLR(first, 0.9)]


def once(name):
    mark = Path(f"{name}.log")
    if mark.exists():
        return False
    mark.touch()
    return True


def wait_for_seals():
    while list(OUT.glob(".*.saving")):
        time.sleep(0.01)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def stop():
    """Has the test stop the job, and waits for the supervisor to pass that on."""
    from _hostprep_runtime.reporter import this_rank

    Path("stop.log").touch()
    while not this_rank().channel.stop_requested():
        time.sleep(0.01)


def note(**values):
    Path("note.json").write_text(json.dumps(values, default=str))


def digest(model):
    values = b"".join(value.numpy().tobytes() for value in model.state_dict().values())
    return hashlib.sha256(values).hexdigest()


class Steps(pl.Callback):
    def __init__(self, tag, at):
        self.tag, self.at = tag, at

    def on_train_batch_start(self, trainer, *_):
        self.step, self.rate = trainer.global_step, trainer.optimizers[0].param_groups[0]["lr"]
        is_last_rank = trainer.global_rank == trainer.world_size - 1
        action = self.at.get(self.step) if "HOSTPREP_STATE_DIR" in os.environ and is_last_rank else None
        if action and once(f"{self.tag}-{self.step}"):
            wait_for_seals()
            action()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step != self.step and trainer.is_global_zero:
            step = {"tag": self.tag, "step": trainer.global_step, "rate": self.rate, "rows": SEEN}
            with open("steps.log", "a") as log:
                log.write(json.dumps(step) + "\n")
            SEEN.clear()


def every(steps, **options):
    return ModelCheckpoint(every_n_train_steps=steps, **options)


def trainer(*callbacks, tag="a", at=None, **settings):
    """`at` says what to do, once, when that many steps are done."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    defaults = {"accelerator": "cpu", "default_root_dir": OUT, "max_epochs": 2}
    return pl.Trainer(callbacks=[Steps(tag, at or {}), *callbacks], **defaults | quiet | settings)


def fit(made, model=None, data=None, validation=None, **options):
    model = model or Net()
    made.fit(model, loader() if data is None else data, validation, **options)
    if made.is_global_zero:
        tag = next(each.tag for each in made.callbacks if isinstance(each, Steps))
        with open("weights.log", "a") as log:
            log.write(json.dumps([tag, digest(model)]) + "\n")
    return model
