import json

import pytest

from hostprep.jobs.file.loading import load_job
from tests.models.toys import LLAMA_8B, LLAMA_70B, ONLY_MAMBA_AND_EXPERTS, QWEN_VL, config_of


@pytest.fixture
def fit(hostprep):
    def ask(model, *flags, status=0):
        if isinstance(model, dict):
            (hostprep.folder / "config.json").write_text(json.dumps(model))
        done = hostprep(
            "model", "fit", "." if isinstance(model, dict) else model, *flags, "--json", status=status
        )
        answer = json.loads(done.stdout)
        notes = {note["id"]: note["text"] for note in answer.get("notes", ())}
        return answer | {"notes": notes} | {each["method"]: each for each in answer.get("methods", ())}

    return ask


def test_deepseek_r1_on_eight_h100s(fit, captures):
    model = captures / "model-configs/DeepSeek-R1.json"
    answer = fit(model, "--gpus", "8xH100", status=1)
    assert (answer["fits"], answer["parameters"], answer["job"]) == (False, 671026419200, None)
    assert "to-bf16" in answer["notes"]["quantized"]
    assert {"expert-blocks", "expert-parallelism", "experts-not-quantized"} <= set(answer["notes"])
    assert "4 nodes of 8 such GPUs, with zero3" in answer["lora"]["would_take"]

    roomy = fit(model, "--gpus", "8xH100", "--host-memory", "2TB")
    assert [roomy[method]["strategy"] for method in ("full", "lora", "qlora")] == [
        None,
        "zero3-offload",
        None,
    ]


def test_pythia_12b_on_eight_a10gs_needs_offloading(fit, captures):
    model, flags = captures / "model-configs/pythia-12b.json", ["--gpus", "8xA10G", "--method", "full"]
    assert fit(model, *flags, "--host-memory", "768GB")["full"]["strategy"] == "zero3-offload"
    assert "of host memory" in fit(model, *flags, "--host-memory", "192GB", status=1)["full"]["would_take"][0]


def test_the_simplest_that_fits_comes_as_a_job_that_loads(fit, hostprep):
    answer = fit(LLAMA_8B, "--gpus", "8xA100-40GB", "--nodes", "2", "--batch-size", "2")
    assert [answer[method]["strategy"] for method in ("full", "lora", "qlora")] == ["zero2", "ddp", "ddp"]
    (hostprep.folder / "job.yaml").write_text("name: x\n" + answer["job"])
    job = load_job(hostprep.folder / "job.yaml").settings
    assert (job.nodes, job.deepspeed, job.recipe.model, job.recipe.batch_size) == (
        2,
        "zero2",
        str(hostprep.folder),
        2,
    )


def test_a_limit_of_the_recipe_is_not_one_of_the_hardware(fit):
    flags = ["--gpus", "2x24GB", "--method", "qlora", "--seq-len", "512", "--host-memory"]
    answer = fit(LLAMA_70B, *flags, "256GiB")
    qlora = answer["qlora"]
    assert (answer["fits"], qlora["strategy"], qlora["recipe"], answer["job"]) == (
        True,
        "fsdp-offload",
        False,
        None,
    )
    assert "recipe cannot run QLoRA on these GPUs" in answer["notes"]["recipe-limit"]
    (fitting,) = [option for option in answer["options"] if option["fits"]]
    assert fitting["gpu_memory"] == pytest.approx(21e9, rel=0.1)  # as Axolotl publishes it

    ways = fit(LLAMA_70B, *flags, "64GiB", status=1)["qlora"]["would_take"]
    assert ways[0].endswith("of host memory on each node, with fsdp-offload in a script of your own")


def test_a_model_that_the_recipe_cannot_load_fits_and_gets_no_job(fit):
    answer = fit(QWEN_VL, "--gpus", "T4")
    assert (answer["fits"], answer["lora"]["recipe"], answer["job"]) == (True, False, None)
    assert "recipe cannot train this model" in answer["notes"]["recipe-limit"]


def test_a_job_trusts_a_repositorys_code_only_if_it_needs_it(fit):
    code = {"architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Model"}}
    config = config_of("llama", **code)
    assert "trust_remote_code" not in fit(config, "--gpus", "T4")["job"]
    assert "trust_remote_code: true" in fit(config | {"model_type": "internlm2"}, "--gpus", "T4")["job"]


@pytest.mark.training
def test_lora_with_nothing_to_train_does_not_fit(fit):
    answer = fit(ONLY_MAMBA_AND_EXPERTS, "--gpus", "T4")
    assert [answer[method]["fits"] for method in ("full", "lora", "qlora")] == [True, False, False]
    assert "in_proj" in answer["notes"]["nothing-to-train"]


def test_what_it_would_take_is_enough(fit):
    flags = ["--method", "lora", "--host-memory", "8GB", "--seq-len", "16384"]
    ways = fit(LLAMA_8B, "--gpus", "1x4090", *flags, "--batch-size", "8", status=1)["lora"]["would_take"]
    assert ways[0] == "one sequence of 8192 tokens at a time, with ddp"
    assert fit(LLAMA_8B, "--gpus", "1x4090", *flags, "--seq-len", "8192")["lora"]["strategy"] == "ddp"


def test_the_table_labels_its_estimates_and_flags_what_cannot_work(hostprep):
    config = config_of("gpt2", quantization_config={"quant_method": "gptq"})
    (hostprep.folder / "config.json").write_text(json.dumps(config), encoding="utf-16")
    said = hostprep("model", "fit", "config.json", "--gpus", "V100", "--seq-len", "4096").stdout
    for words in ("Activations*", "* An estimate", "gptq weights cannot", "learned 512 positions", "no bf16"):
        assert words in said


@pytest.mark.training
def test_a_hub_id_is_read_from_the_hub(fit):
    assert fit("distilbert/distilgpt2", "--gpus", "T4")["parameters"] == 81_912_576


@pytest.mark.parametrize(
    ("model", "flags", "complaint"),
    [
        (LLAMA_8B, [], "name the GPUs in one way"),
        (LLAMA_8B, ["--gpus", "T4", "--host-memory", "lots"], "cannot read 'lots'"),
        ("missing.json", ["--gpus", "T4"], "does not exist"),
        (".", ["--gpus", "T4"], "has no config.json"),
    ],
)
def test_bad_input_is_named(fit, model, flags, complaint):
    assert complaint in fit(model, *flags, status=2)["error"]["message"]


def test_save_buffers_and_standby_ranks_are_counted_but_never_stand_in_the_way(fit):
    def option(strategy, gpus, memory):
        answer = fit(LLAMA_8B, "--method", "full", "--gpus", gpus, "--host-memory", memory)
        (found,) = (each for each in answer["options"] if each["strategy"] == strategy)
        return found | {"bytes_a_parameter": found["save_buffers"] / answer["parameters"]}

    assert option("ddp", "32xH100", "1000GiB")["bytes_a_parameter"] == 12
    assert option("zero3", "32xH100", "1000GiB")["bytes_a_parameter"] == 2 + 12 / 4
    roomy, tight = option("zero3", "8xH100", "1000GiB"), option("zero3", "8xH100", "128GiB")
    assert (roomy["room_for_fast_paths"], tight["room_for_fast_paths"], tight["fits"]) == (True, False, True)
