"""An ordinary TRL script with LoRA, at toy size and offline."""

import hashlib
import os
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

out = os.environ["HOSTPREP_OUTPUT_DIR"]
args = SFTConfig(out, max_steps=18, save_steps=4, save_total_limit=3, bf16=False, report_to="none")
set_seed(0)
words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, unk_token="0"))
words.pre_tokenizer = pre_tokenizers.Whitespace()
shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
trainer = SFTTrainer(
    model=LlamaForCausalLM(LlamaConfig(vocab_size=64, **shape)),
    args=args,
    train_dataset=Dataset.from_dict({"text": [" ".join(map(str, range(n, n + 12))) for n in range(50)]}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2"),
    peft_config=LoraConfig(lora_dropout=0.1),
)
trainer.train()
trainer.save_model(f"{out}/final")
if trainer.is_world_process_zero():
    print(
        "weights sha256:",
        hashlib.sha256(Path(out, "final/adapter_model.safetensors").read_bytes()).hexdigest(),
    )
