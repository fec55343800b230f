"""An ordinary Trainer script, to replace with your own: a tiny Llama learns to count, offline."""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

VOCABULARY = 128
LENGTH = 32


class Pause(TrainerCallback):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_step_begin(self, args, state, control, **kwargs):
        time.sleep(self.seconds)


def counting_sequences():
    """Sequences that count up in steps of 1 to 4, from every starting token."""
    rows = [
        (start + stride * torch.arange(LENGTH)) % VOCABULARY
        for start in range(VOCABULARY)
        for stride in (1, 2, 3, 4)
    ]
    return [{"input_ids": row, "labels": row} for row in rows]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output_dir", default=os.environ.get("HOSTPREP_OUTPUT_DIR", "output"))
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--save_steps", type=int, default=20)
    parser.add_argument("--pause", type=float, default=0, help="seconds to sleep in each step")
    options = parser.parse_args()

    args = TrainingArguments(
        output_dir=options.output_dir,
        max_steps=options.steps,
        save_steps=options.save_steps,
        save_total_limit=3,
        logging_steps=5,
        per_device_train_batch_size=8,
        learning_rate=3e-3,
        full_determinism=torch.cuda.is_available(),  # GPU kernels otherwise vary from run to run
        dataloader_pin_memory=torch.cuda.is_available(),
        disable_tqdm=True,
        report_to="none",
    )
    set_seed(args.seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=LENGTH,
        attention_dropout=0.1,
        attn_implementation="eager",
    )
    trainer = Trainer(
        model=LlamaForCausalLM(config),
        args=args,
        train_dataset=counting_sequences(),
        callbacks=[Pause(options.pause)],
    )
    trainer.train()

    final = Path(options.output_dir, "final")
    trainer.save_model(str(final))
    if trainer.is_world_process_zero():
        print("weights sha256:", hashlib.sha256((final / "model.safetensors").read_bytes()).hexdigest())


if __name__ == "__main__":
    main()
