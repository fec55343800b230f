import json
import re

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.launch.recipe import check_batch

RECIPE = "recipe:\n  model: org/name\n  data: train.jsonl"


@pytest.fixture
def job(tmp_path):
    def load(text, **files):
        for name, content in ({"train.py": "", "job.yaml": f"name: demo\n{text}"} | files).items():
            (tmp_path / name).write_text(content)
        return load_job(tmp_path / "job.yaml")

    return load


def test_arguments_stay_as_typed(job):
    assert job("script: train.py\nargs: [--lr, 2e-4, 3.10, no, 007]").settings.args == [
        "--lr",
        "2e-4",
        "3.10",
        "no",
        "007",
    ]


def test_requirements_follow_includes_and_gain_what_the_launcher_needs(job):
    files = {"requirements.txt": "# ours\n-r base.txt\npeft  # adapters\n", "base.txt": "Accelerate>=1\n"}
    loaded = job("script: train.py\ndeepspeed: zero2", **files)
    assert loaded.requirements == ["Accelerate>=1", "peft", "deepspeed", "ninja"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("script: trian.py", "job.yaml:2: script: there is no file"),
        ("scrpit: train.py", "Did you mean 'script'?"),
        ("script: train.py\nmodule: a", "exactly one of"),
        ("script: train.py\nargs: --lr 1", "job.yaml:3: args: expected a list"),
        ("script: train.py\nprocesses: many", "'auto' or a whole number"),
        ("script: train.py\ndeepspeed: zero-2", "Did you mean 'zero2'?"),
        ("script: train.py\ndeepspeed: ds.json", "ds.json:2: this is not valid JSON"),
        ("script: train.py\nrequirements: ['-e .']", "refers to a local file"),
        ("script: train.py\nenv: {A: b}\nsecrets: A", "in both env and secrets"),
        ("script: train.py\nactions: {gpu-oom: retry}", "'gpu-oom' is not a cause"),
        ("script: train.py\nignore_checks: gpu.cuont", "Did you mean 'gpu.count'?"),
        ("script: train.py\ncheckpoints: {every: soon}", "write it like 90s"),
        ("script: train.py\ncheckpoints: {copy_to: 'ftp://host/x'}", "no ftp:// addresses"),
        ("script: train.py\nruntime: false\ncheckpoints: {keep: 2}", "needs the runtime"),
        ("script: train.py\nimage: a/b\nrequirements: [peft]", "image or requirements"),
        ("script: train.py\nimage: --privileged", "is not an image"),
        ("script: train.py\naccelerate: ds.json", "has no distributed_type"),
        ("command: [run]\nlauncher: torchrun", "starts its own launcher"),
    ],
)
def test_mistakes_are_named(job, text, said):
    with pytest.raises(InputError) as refusal:
        job(text, **{"ds.json": '{"a": 1,\n}'})
    assert said in f"{refusal.value.message} {refusal.value.remedy}"


@pytest.mark.parametrize(
    "text",
    [
        "webhook: https://hooks.example/hush",
        "pip: {index: 'https://me:hush@pypi.example/simple'}",
        "checkpoints: {copy_to: ':s3,secret_access_key=hush:bucket'}",
    ],
)
def test_a_secret_in_the_file_is_refused_without_being_repeated(job, text):
    with pytest.raises(InputError) as refusal:
        job(f"script: train.py\n{text}")
    assert "hush" not in refusal.value.message + refusal.value.remedy


def test_a_bucket_and_a_wheelhouse_are_put_as_their_tools_want_them(job):
    loaded = job("module: train\ncheckpoints: {copy_to: 's3://runs/a'}\npip: {wheelhouse: /my wheels}")
    assert loaded.settings.checkpoints.copy_to == "s3://runs/a"
    assert loaded.requirements[:2] == ["--no-index", "--find-links file:///my%20wheels"]


def test_an_accelerate_file_keeps_its_types_and_its_choice_of_gpus(job):
    own = (
        "distributed_type: DEEPSPEED\nmixed_precision: no\ngpu_ids: 2,3\ndeepspeed_config: {zero_stage: 3}\n"
    )
    loaded = job("script: train.py\naccelerate: own.yaml", **{"own.yaml": own})
    assert loaded.accelerate_config["mixed_precision"] == "no"
    assert loaded.accelerate_config["deepspeed_config"] == {"zero_stage": 3}
    assert (loaded.variables, "deepspeed" in loaded.requirements) == ({"CUDA_VISIBLE_DEVICES": "2,3"}, True)


def test_real_deepspeed_and_accelerate_files_are_taken_whole(job, captures):
    paths = sorted(captures.glob("deepspeed-configs/*"))
    assert len(paths) >= 15
    for path in paths:
        for entry in ("script: train.py", RECIPE):
            loaded = job(f"{entry}\n{'deepspeed' if path.suffix == '.json' else 'accelerate'}: {path}")
            check_batch(loaded, 16)
            if path.suffix == ".json":
                assert loaded.deepspeed_file.config == json.loads(path.read_text())
            assert loaded.strategy.shards_weights == bool(re.search("z3|zero3|dolly|fsdp", path.name))


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ('{"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}', "needs stage 3"),
        (
            '{"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}',
            "needs stage 1, and the stage is 0",
        ),
        ('{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}', "has no nvme_path"),
        ('{"zero_optimization": {"stage": 3, "offload_param": {"device": "CPU"}}}', "the devices are"),
        ('{"zero_optimization": {"stage": 4}}', "the stages are"),
        ('{"zero_optimisation": {"stage": 3}}', "does not know 'zero_optimisation'"),
        ('{"zero_optimization": {"stage": 2, "offload_optim": {}}}', "does not know 'offload_optim'"),
        ('{"stage": 3}', "would ignore 'stage' here"),
        ('{"zero_optimization": {"stage": 2, "bf16": {}}}', "'bf16' is inside zero_optimization"),
        ('{"fp16": {"enabled": "false"}}', "takes true or false, unquoted"),
        ('{"fp16": {"enabled": true}, "bf16": {"enabled": true}}', "both bf16 and fp16"),
        ('{"bf16": true}', "bf16 takes an object"),
        ('{"train_batch_size": 0}', "a whole number above 0"),
        ('{"train_batch_size": 8, "train_batch_size": 16}', "is set twice"),
        ('{"train_batch_size": 12}', "a world size of 8 does not divide it"),
        (
            '{"train_batch_size": 32, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4}',
            "is 32, and .* 2 x .* 4 x a world size of 8 is 64",
        ),
    ],
)
def test_a_contradiction_in_a_deepspeed_file_is_refused(job, config, complaint):
    with pytest.raises(InputError, match=f"own.json: .*{complaint}"):
        check_batch(job("script: train.py\ndeepspeed: own.json", **{"own.json": config}), 8)


def test_deepspeeds_old_spellings_are_read_as_deepspeed_reads_them(job):
    old = '{"zero_optimization": {"stage": 2, "cpu_offload": true}}'
    assert job("script: train.py\ndeepspeed: own.json", **{"own.json": old}).strategy.offloads_optimizer


def test_a_recipe_gets_the_packages_that_it_needs(job):
    loaded = job(
        f"{RECIPE}\n  method: QLoRA\n  report_to: wandb\nrequirements: [trl==1.20.0]\ndeepspeed: auto"
    )
    names = [re.split("[<>]", line)[0] for line in loaded.requirements]
    assert " ".join(names) == (
        "trl==1.20.0 torch transformers peft datasets bitsandbytes wandb accelerate deepspeed ninja"
    )


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("script: train.py\ndeepspeed: auto", "needs a recipe"),
        (f"{RECIPE}\nscript: train.py", "exactly one of"),
        (f"{RECIPE}\nargs: [--lr, 1]", "go in recipe.trainer"),
        (f"{RECIPE}\n  bach_size: 2", ":5: unknown key 'recipe.bach_size'. Did you mean 'batch_size'"),
        (f"{RECIPE}\n  learning_rate: fast", ":5: recipe.learning_rate: expected a number"),
        (f"{RECIPE}\n  trainer: {{bf16: true}}", "use recipe.precision"),
        (f"{RECIPE}\n  method: full\n  lora: {{rank: 8}}", "lora has no effect"),
        ("recipe: {model: m}", "'recipe.data' is missing"),
        ("recipe: {model: m, data: {path: a/b, streaming: true}}", "streaming needs steps"),
        ("recipe: {model: m, data: {path: a.csv, eval: test}}", "files have no splits"),
        ("recipe: {model: m, data: {path: a.csv, eval: 500}}", "below 100%"),
        ("recipe: {model: m, data: {path: a.csv, columns: {text: a, response: b}}}", "columns takes"),
        ("recipe: {model: m, data: {path: a.csv, template: 'Q: {q'}}", "a brace is not closed"),
    ],
)
def test_a_bad_recipe_is_refused(job, text, complaint):
    with pytest.raises(InputError, match=complaint):
        job(text)
