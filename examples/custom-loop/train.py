"""A plain accelerate loop that fits a sine. hostprep's Loop gives it checkpoints, a clean stop and resume."""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from hostprep_loop import Loop
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pause", type=float, default=0, help="seconds to sleep after each batch")
options = parser.parse_args()

accelerator = Accelerator(gradient_accumulation_steps=2)
set_seed(0)
x = torch.linspace(-3, 3, 512).unsqueeze(1)
loader = DataLoader(TensorDataset(x, x.sin()), batch_size=16, shuffle=True)
model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Dropout(0.05), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

with Loop(accelerator, steps=options.steps, save_steps=10, keep=3) as loop:
    for inputs, targets in loop.batches(loader):
        with accelerator.accumulate(model):
            loss = nn.functional.mse_loss(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        loop.advance(loss)
        time.sleep(options.pause)

final = Path(os.environ["HOSTPREP_OUTPUT_DIR"], "final")
accelerator.save_model(model, final)
if accelerator.is_main_process:
    print("weights sha256:", hashlib.sha256((final / "model.safetensors").read_bytes()).hexdigest())
