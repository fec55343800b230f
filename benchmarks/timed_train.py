"""An ordinary Trainer script that notes each step's times. Arguments: steps, steps to a save, and a size.

Without hostprep it resumes as most scripts do, from get_last_checkpoint.
"""

import os
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint


class Timer(TrainerCallback):
    def note(self, event, state):
        with open("events", "a") as events:
            events.write(
                f"{event} {state.global_step} {time.time()} {os.getpid()}\n" * state.is_world_process_zero
            )

    def on_step_begin(self, args, state, control, **_):
        self.note("begin", state)

    def on_step_end(self, args, state, control, **_):
        self.note("end", state)


SHAPES = {
    "small": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4},
    "slower": {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8},
    "gigabyte": {"hidden_size": 1024, "intermediate_size": 2730, "num_hidden_layers": 6},  # with Adam's state
}
steps, save_steps, shape = int(sys.argv[1]), int(sys.argv[2]), SHAPES[sys.argv[3]]
args = TrainingArguments(
    "out", max_steps=steps, save_steps=save_steps, save_total_limit=2, per_device_train_batch_size=1,
    use_cpu=True, disable_tqdm=True, report_to="none",
)  # fmt: skip
set_seed(0)
model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, num_attention_heads=4, **shape))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(4096, (20_000, 128))]
trainer = Trainer(model, args, train_dataset=rows, callbacks=[Timer()])
trainer.train(get_last_checkpoint("out") if os.path.isdir("out") else None)
