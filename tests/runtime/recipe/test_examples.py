"""The examples' own files, at toy size. A folder with a hub id's name stands in for the hub."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from hostprep.config.values import merged
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.launch.spec import Placement, job_spec
from hostprep.node.supervisor.workspace import free_port
from tests.models.toys import quantize_to_fp8, save_toy
from tests.runtime.recipe.runs import (
    OFFLINE,
    digest,
    logged,
    reload,
    run_job,
    sums,
    tensorboard_steps,
    write_rows,
)

pytestmark = pytest.mark.training

EXAMPLES = Path(__file__).parents[3] / "examples"
CHATS = [
    {
        "messages": [
            {"role": "user", "content": row["instruction"]},
            {"role": "assistant", "content": row["response"]},
        ]
    }
    for row in sums(60)
]


def toy_sized(name, folder, **changes):
    shutil.copytree((EXAMPLES / name).parent, folder, dirs_exist_ok=True)
    job = folder / Path(name).name
    job.write_text(json.dumps(merged(YAML(typ="safe").load(job), {"python": sys.executable, **changes})))
    return job


def hub_data_set(folder, subset="default", **splits):
    files = [{"split": split, "path": f"{split}.jsonl"} for split in splits]
    for split, rows in splits.items():
        write_rows(folder / f"{split}.jsonl", rows)
    card = {"configs": [{"config_name": subset, "data_files": files}]}
    (folder / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")


@pytest.mark.full
def test_lora_with_packing_and_wandb(tmp_path):
    save_toy(tmp_path / "deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B", "qwen2")
    rows = [{"question": row["instruction"], "answer": row["response"]} for row in sums(200)]
    hub_data_set(tmp_path / "openai/gsm8k", "main", train=rows, test=rows[:10])
    said = run_job(toy_sized("r1-distill-lora/job.yaml", tmp_path, recipe={"sequence_length": 256}))

    out = tmp_path / "runs/r1-distill-lora"
    assert int(re.search(r"training on (\d+) sequences of up to 256 tokens, from 200 rows", said)[1]) <= 50
    assert reload(out / "final").peft_config["default"].r == 32
    assert len(list(out.glob("wandb/offline-run-*/*.wandb"))) == 1
    assert "eval_loss" in said


@pytest.mark.full
def test_instruction_tuning_with_the_optimizer_on_the_cpu(tmp_path):
    base = save_toy(tmp_path / "EleutherAI/pythia-12b", "gpt_neox", chat=False)
    rows = [
        row | {"context": "" if n % 2 else "Sums.", "category": "open_qa"} for n, row in enumerate(sums(62))
    ]
    hub_data_set(tmp_path / "databricks/databricks-dolly-15k", train=rows)
    said = run_job(toy_sized("pythia-dolly/job.yaml", tmp_path, processes=2))

    out = tmp_path / "runs/pythia-dolly"
    assert "DeepSpeed runs 2 ranks" in said
    assert tensorboard_steps(out / "tensorboard") == [10, 20]
    assert not reload(out / "final").lm_head.weight.equal(reload(base).lm_head.weight)


@pytest.mark.full
def test_zero2_across_four_nodes(tmp_path, supervisors):
    save_toy(tmp_path / "facebook/opt-350m", "opt", chat=False)
    job = load_job(toy_sized("opt-four-nodes/job.yaml", tmp_path, port=free_port() % 20000 + 10000))
    hosts, out = list("abcd"), tmp_path / "out"
    places = [
        Placement(hosts, rank, "127.0.0.1", [], sys.executable, str(tmp_path), str(out), str(tmp_path / host))
        for rank, host in enumerate(hosts)
    ]
    env = OFFLINE | {"HF_DATASETS_CACHE": str(tmp_path / "cache")}
    runs = [supervisors.start(job_spec(job, place), env=env) for place in places]

    assert [run.wait().state.phase for run in runs] == ["finished"] * 4
    assert "DeepSpeed runs 4 ranks" in runs[0].output
    assert len(list(out.glob("checkpoint-3/global_step3/*optim_states.pt"))) == 4
    reload(out / "final")


@pytest.mark.full
def test_lora_on_qwen3_moe_from_a_stream(tmp_path):
    save_toy(tmp_path / "Qwen/Qwen3-30B-A3B", "qwen3_moe")
    hub_data_set(tmp_path / "HuggingFaceH4/ultrachat_200k", train_sft=CHATS)
    said = run_job(toy_sized("moe-lora/qwen3.yaml", tmp_path, processes=2, recipe={"steps": 3}))

    assert "each Qwen3MoeSparseMoeBlock is kept whole" in said
    adapted = reload(tmp_path / "runs/qwen3-moe-lora/final").peft_config["default"].target_modules
    assert adapted == {"q_proj", "k_proj", "v_proj", "o_proj"}


@pytest.mark.full
def test_deepseek_v3_is_converted_from_fp8_trains_and_resumes(tmp_path, hostprep):
    fp8 = quantize_to_fp8(save_toy(tmp_path / "toy", "deepseek_v3", hidden_size=160), tmp_path / "fp8")
    hub_data_set(tmp_path / "HuggingFaceH4/ultrachat_200k", train_sft=CHATS)

    def job(model, out):
        recipe = {"model": str(model), "trainer": {"save_steps": 3, "logging_steps": 1}}
        return toy_sized(
            "moe-lora/deepseek-v3.yaml", tmp_path, nodes=1, processes=2, output_dir=out, recipe=recipe
        )

    assert "make BF16 ones with `hostprep model to-bf16`" in run_job(job(fp8, "never"), status=2)
    hostprep("model", "to-bf16", fp8, tmp_path / "bf16")
    run_job(job(tmp_path / "bf16", "calm"))
    said = run_job(job(tmp_path / "bf16", "killed"), kill_after=tmp_path / "killed/checkpoint-3")

    assert "each DeepseekV3MoE is kept whole" in said
    assert "resuming from" in said
    assert len(logged(tmp_path / "killed/checkpoint-15")) == 15
    assert digest(tmp_path / "killed/final") == digest(tmp_path / "calm/final")
    reload(tmp_path / "killed/final")
