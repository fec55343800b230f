"""A plain Lightning script, for the CPU or CUDA. It knows nothing of hostprep but the output folder.

KILL_DURING_SAVE=N[,N...] has its last rank kill itself once in each of those steps' saves, with a file half
written. LIGHTNING_PACKAGE=pytorch_lightning chooses the other import name.
"""

import argparse
import hashlib
import importlib
import os
import signal
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

pl = importlib.import_module(os.environ.get("LIGHTNING_PACKAGE", "lightning.pytorch"))


class Regression(pl.LightningModule):
    def __init__(self, lr, width=16, dropout=0.2):
        super().__init__()
        self.save_hyperparameters()
        layers = torch.nn.Linear(8, width), torch.nn.Tanh(), torch.nn.Dropout(dropout)
        self.net = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1))

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, index):
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.lr)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loader(rows, seed, **options):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(x, x.sin().sum(1, keepdim=True)), batch_size=4, **options)


def kill_during_saves(trainer, steps, marks):
    save = torch.save

    def save_or_die(value, target, *more, **named):
        save(value, target, *more, **named)
        mark = marks / f".killed-{trainer.global_step}"
        is_due = trainer.global_step in steps and trainer.global_rank == trainer.world_size - 1
        if is_due and isinstance(target, (str, Path)) and not mark.exists():
            mark.touch()
            os.truncate(target, os.path.getsize(target) // 2)
            print(f"killed during the save of step {trainer.global_step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save_or_die


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=18)
    parser.add_argument("--save_steps", type=int, default=4)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--precision", default="32-true")
    args = parser.parse_args()
    out = Path(os.environ.get("HOSTPREP_OUTPUT_DIR", "."))

    pl.seed_everything(7)
    model = Regression(args.lr, args.width)
    trainer = pl.Trainer(
        default_root_dir=out,
        devices=args.devices,
        strategy=args.strategy,
        precision=args.precision,
        max_steps=args.steps,
        accumulate_grad_batches=2,
        callbacks=[pl.callbacks.ModelCheckpoint(every_n_train_steps=args.save_steps, save_last=True)],
        logger=pl.loggers.CSVLogger(out),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if steps := os.environ.get("KILL_DURING_SAVE"):
        kill_during_saves(trainer, set(map(int, steps.split(","))), out)
    trainer.fit(model, loader(80, 0, shuffle=True), loader(16, 1))

    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    if trainer.is_global_zero:
        print(f"weights sha256: {digest.hexdigest()}", flush=True)


if __name__ == "__main__":
    main()
