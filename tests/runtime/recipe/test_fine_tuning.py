"""Recipe jobs on CPU ranks, with real TRL, PEFT, bitsandbytes and DeepSpeed."""

import json
import re
from pathlib import Path

import pytest

from hostprep.models.hardware import Hardware
from hostprep.models.memory import Workload, memory_of
from hostprep.models.reading import read_model
from hostprep.models.strategies import DDP, PRESETS
from hostprep.protocol.manifest import FILE_NAME, read_manifest
from tests.models.toys import save_toy
from tests.runtime.recipe.runs import (
    OFFLINE,
    digest,
    logged,
    reload,
    run_job,
    sums,
    tensorboard_steps,
    write_job,
    write_rows,
)

pytestmark = pytest.mark.training


def test_a_pretrained_model_is_killed_resumes_lowers_its_loss_and_reloads(tmp_path):
    import transformers

    write_rows(tmp_path / "sums.jsonl", sums(44))
    recipe = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "method": "lora",
        "data": {"path": "sums.jsonl", "eval": "5%"},
        "steps": 12,
        "learning_rate": "2e-3",
        "gradient_checkpointing": False,
        "report_to": ["wandb", "tensorboard"],
        "trainer": {"save_steps": 4, "logging_steps": 1},
    }
    out = tmp_path / "runs/job"
    online = OFFLINE | {"HF_HUB_OFFLINE": "0"}
    said = run_job(write_job(tmp_path, recipe, deepspeed="auto"), kill_after=out / "checkpoint-4", env=online)

    assert "`deepspeed: auto` is ddp" in said
    assert re.search(r"resuming from \S+checkpoint-[48]\n", said)
    losses, evaluations = logged(out / "checkpoint-12"), logged(out / "checkpoint-12", "eval_loss")
    assert sum(losses[-3:]) < sum(losses[:3]) / 2
    assert evaluations[-1] < evaluations[0]
    launches = [path.name.rpartition("-")[2] for path in (out / "wandb").glob("offline-run-*")]
    assert launches == [read_manifest(out / "checkpoint-12").run_id] * 2
    assert tensorboard_steps(out / "tensorboard") == list(range(1, 13))

    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "final")
    asked = [{"role": "user", "content": "Add 60 and 61."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")
    answer = reload(out / "final").generate(**prompt, max_new_tokens=2, do_sample=False)
    assert tokenizer.decode(answer[0, -2:]) == "That is"


@pytest.mark.full
@pytest.mark.parametrize("strategy", [DDP, PRESETS["zero2"], PRESETS["zero3"]], ids=lambda each: each.name)
@pytest.mark.parametrize("method", ["full", "lora", "qlora"])
def test_each_way_resumes_exactly_and_its_checkpoint_has_the_size_that_fit_says(tmp_path, method, strategy):
    model = save_toy(tmp_path / "toy", "llama", hidden_size=128, intermediate_size=256)
    write_rows(tmp_path / "sums.jsonl", sums(50))
    recipe = {"model": "toy", "method": method, "data": "sums.jsonl", "steps": 30, "precision": "bf16"}
    recipe |= {"gradient_accumulation": 2, "trainer": {"save_steps": 5}}
    settings = {"processes": 2} | ({} if strategy is DDP else {"deepspeed": strategy.name})
    calm, killed = tmp_path / "runs/calm", tmp_path / "runs/killed"

    run_job(write_job(tmp_path, recipe, "calm", **settings))
    said = run_job(write_job(tmp_path, recipe, "killed", **settings), kill_after=killed / "checkpoint-5")

    assert "resuming from" in said
    assert digest(killed / "final") == digest(calm / "final")
    reload(killed / "final")
    written = sum(path.stat().st_size for path in (calm / "checkpoint-30").rglob("*") if path.is_file())
    written -= (calm / "checkpoint-30" / FILE_NAME).stat().st_size  # hostprep's own record of the run
    foreseen = memory_of(read_model(str(model)), Workload(method), strategy, Hardware(1, 2, None, 0, 0))
    # The tokenizer, random states, names and code tables do not grow with a layer's width.
    assert 0 <= written - foreseen.checkpoint < 260_000


@pytest.mark.full
@pytest.mark.parametrize("streaming", [False, True])
def test_packed_chats_resume_exactly(tmp_path, streaming):
    save_toy(tmp_path / "toy", "qwen3")
    chats = [
        [{"from": "human", "value": row["instruction"]}, {"from": "gpt", "value": row["response"]}]
        for row in sums(300)
    ]
    write_rows(tmp_path / "chats.jsonl", [{"conversations": chat} for chat in chats])
    recipe = {"model": "toy", "data": {"path": "chats.jsonl", "streaming": streaming}, "steps": 80}
    recipe |= {"packing": True, "sequence_length": 128, "trainer": {"save_steps": 10}}
    calm, killed = tmp_path / "runs/calm", tmp_path / "runs/killed"

    run_job(write_job(tmp_path, recipe, "calm", processes=2))
    said = run_job(write_job(tmp_path, recipe, "killed", processes=2), kill_after=killed / "checkpoint-10")

    assert "resuming from" in said
    assert digest(killed / "final") == digest(calm / "final")


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "recipe", "settings"),
    [
        ("gpt2", {"method": "lora", "precision": "fp16"}, {}),
        ("gemma3", {"method": "lora"}, {"processes": 2}),
        ("gemma3", {}, {"processes": 2, "launcher": "torchrun", "deepspeed": "zero1"}),
        ("mixtral", {}, {"processes": 2}),
        (
            "qwen2_moe",
            {"lora": {"targets": ["q_proj", "down_proj"]}},
            {"processes": 2, "accelerate": "own.yaml"},
        ),
    ],
)
def test_other_families_and_launchers_end_with_a_model_that_loads(tmp_path, family, recipe, settings):
    save_toy(tmp_path / "toy", family, chat=False)
    write_rows(tmp_path / "sums.jsonl", sums(20))
    own = {"distributed_type": "DEEPSPEED", "mixed_precision": "bf16", "deepspeed_config": {"zero_stage": 3}}
    (tmp_path / "own.yaml").write_text(json.dumps(own))
    run_job(write_job(tmp_path, {"model": "toy", "data": "sums.jsonl", "steps": 3, **recipe}, **settings))
    reload(tmp_path / "runs/job/final")


@pytest.mark.full
def test_what_only_the_ranks_can_know_is_refused_before_the_weights_load(tmp_path):
    import pandas

    save_toy(tmp_path / "toy", "llama", chat=False)
    pandas.DataFrame([*sums(2), {"instruction": "Add nothing."}]).to_parquet(tmp_path / "bad.parquet")
    write_rows(tmp_path / "chats.jsonl", [{"messages": [{"role": "assistant", "content": "Hello."}]}])
    write_rows(tmp_path / "sums.jsonl", sums(4))
    for change, complaint in [
        ({"data": "bad.parquet"}, "bad.parquet, row 3: its 'response' is empty"),
        ({"data": "chats.jsonl"}, "the model's tokenizer has no chat template"),
        ({"trainer": {"warmup_step": 5}}, "no argument 'warmup_step'. Did you mean 'warmup_steps'?"),
        ({"report_to": "wandb"}, "List WANDB_API_KEY in the job's secrets"),
    ]:
        job = write_job(tmp_path, {"model": "toy", "data": "sums.jsonl"} | change, processes=2)
        said = run_job(job, status=1, env={"HF_HUB_OFFLINE": "1", "WANDB_ERROR_REPORTING": "false"})
        assert complaint in said
        assert not re.search("Traceback|hostprep: loading|retry 1", said), said


@pytest.mark.full
def test_under_fsdp_experts_are_not_wrapped_one_by_one_and_the_final_model_is_whole(tmp_path):
    save_toy(tmp_path / "toy", "qwen3_moe")
    write_rows(tmp_path / "sums.jsonl", sums(20))
    fsdp = {"fsdp_version": 2, "fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    fsdp |= {"fsdp_auto_wrap_policy": "SIZE_BASED_WRAP", "fsdp_min_num_params": 10}
    (tmp_path / "own.yaml").write_text(json.dumps({"distributed_type": "FSDP", "fsdp_config": fsdp}))
    stand_in = Path(__file__).parents[2] / "stand_ins/fsdp_on_cpu.py"
    (tmp_path / "sitecustomize.py").write_text(f"{stand_in.read_text()}\noffer_fsdp()\n")
    recipe = {"model": "toy", "data": "sums.jsonl", "steps": 3}
    said = run_job(
        write_job(tmp_path, recipe, processes=2, accelerate="own.yaml", env={"PYTHONPATH": str(tmp_path)})
    )
    assert ("FSDP runs 2 ranks" in said, "each Qwen3MoeSparseMoeBlock is kept whole" in said) == (True, True)
    reload(tmp_path / "runs/job/final")
