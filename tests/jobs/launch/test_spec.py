import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hostprep.errors import InputError
from hostprep.jobs.file.deepspeed_file import DeepSpeedFile
from hostprep.jobs.file.schema import Job, JobFile
from hostprep.jobs.launch.spec import Placement, job_spec

ONE_NODE = Placement(
    ["a"], 0, "127.0.0.1", list("01234567"), "/env/bin/python", "/work", "/runs/demo", "/state"
)
SECOND_OF_TWO = replace(ONE_NODE, hosts=["a", "b"], rank=1, main_address="10.0.0.1")
NO_GPU = replace(ONE_NODE, gpus=[])
AWKWARD = [
    "--",
    "two words",
    "$$",
    "${local_rank}",
    "$HOME",
    "%i",
    "{{ x }}",
    "'\"",
    "",
    "--debug",
    "-m",
    "-h",
]

# Runs accelerate's launcher up to the point where it would start the workers, and prints what it would start.
DRY_LAUNCH = """
import json, os, sys
import torch.distributed.run as torchrun
from torch.distributed.elastic.utils import macros
from accelerate.commands import launch

def start_workers(config, entrypoint):
    return lambda *words: print(json.dumps({
        "words": macros.substitute(list(words), "0")[1:],
        "nodes": config.max_nodes,
        "processes": config.nproc_per_node,
        "endpoint": config.rdzv_endpoint,
        "rendezvous": config.rdzv_configs,
        "deepspeed": os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"),
        "precision": os.environ["ACCELERATE_MIXED_PRECISION"],
    }))

torchrun.elastic_launch = start_workers
for command in json.loads(sys.argv[1]):
    launch.launch_command(launch.launch_command_parser().parse_args(command[3:]))
"""


def spec_for(placement, own_deepspeed=None, **settings):
    entry = {} if {"module", "command"} & set(settings) else {"script": "train.py"}
    job = Job(JobFile(name="demo", **entry, **settings), Path("job.yaml"), None, own_deepspeed)
    return job_spec(job, placement)


def launcher(spec):
    return json.loads(spec.files["accelerate.json"])


def write_files(spec):
    Path(spec.state_dir).mkdir(exist_ok=True)
    for name, text in spec.files.items():
        Path(spec.state_dir, name).write_text(text)
    return spec


@pytest.mark.parametrize(
    ("placement", "settings", "world_size"),
    [
        (ONE_NODE, {}, 8),
        (SECOND_OF_TWO, {}, 16),
        (NO_GPU, {}, 1),
        (NO_GPU, {"processes": 2}, 2),
        (replace(ONE_NODE, gpus=["2", "5"]), {}, 2),
    ],
)
def test_auto_is_a_process_for_each_visible_gpu_or_one(placement, settings, world_size):
    assert launcher(spec_for(placement, **settings))["num_processes"] == world_size


def test_more_processes_than_gpus_is_refused():
    with pytest.raises(InputError, match=r"processes is 9, and the job has 8 GPU\(s\) on a"):
        spec_for(ONE_NODE, processes=9)


def test_deepspeed_on_cpu_without_the_runtime_is_refused():
    with pytest.raises(InputError, match="needs hostprep's runtime"):
        spec_for(NO_GPU, deepspeed="zero2", runtime=False)


def test_a_command_runs_as_written_and_learns_where_its_peers_are():
    spec = spec_for(SECOND_OF_TWO, command=["./run.sh", "$X"], args=AWKWARD, port=29600)
    assert spec.command == ["./run.sh", "$X", *AWKWARD]
    assert spec.files == {}
    assert spec.env == {
        "HOSTPREP_JOB": "demo",
        "HOSTPREP_OUTPUT_DIR": "/runs/demo",
        "HOSTPREP_NODES": "2",
        "HOSTPREP_NODE_RANK": "1",
        "HOSTPREP_PROCESSES": "8",
        "HOSTPREP_DEVICE": "gpu",
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "29600",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600",
    }


def test_a_single_node_takes_any_free_port_unless_the_job_names_one():
    assert launcher(spec_for(ONE_NODE))["main_process_port"] == 0
    assert "MASTER_PORT" not in spec_for(ONE_NODE).env
    assert launcher(spec_for(ONE_NODE, port=29500))["main_process_port"] == 29500


def test_torchrun_finds_the_free_port_since_accelerate_before_1_7_does_not():
    assert spec_for(ONE_NODE).env["PET_STANDALONE"] == "1"
    assert spec_for(NO_GPU, deepspeed="zero2").env["PET_LOCAL_ADDR"] == "127.0.0.1"
    for spec in (spec_for(ONE_NODE, port=29500), spec_for(SECOND_OF_TWO), spec_for(NO_GPU)):
        assert "PET_STANDALONE" not in spec.env


def test_cpu_ranks_on_several_nodes_are_not_tied_to_loopback():
    assert spec_for(NO_GPU, processes=2).env["GLOO_SOCKET_IFNAME"] == "lo"
    assert "GLOO_SOCKET_IFNAME" not in spec_for(replace(SECOND_OF_TWO, gpus=[])).env


def test_the_jobs_own_environment_wins():
    assert spec_for(NO_GPU, processes=2, env={"OMP_NUM_THREADS": "4"}).env["OMP_NUM_THREADS"] == "4"


def test_the_users_own_deepspeed_file_is_passed_on_unchanged():
    own = {"zero_optimization": {"stage": 1}, "train_batch_size": 64}
    assert (
        json.loads(
            spec_for(ONE_NODE, DeepSpeedFile("ds.json", own), deepspeed="ds.json").files["deepspeed.json"]
        )
        == own
    )


@pytest.mark.training
def test_accelerate_makes_the_right_gpu_launches_despite_a_stray_default_file(tmp_path):
    pytest.importorskip("accelerate")
    stray = tmp_path / "hf" / "accelerate" / "default_config.yaml"
    stray.parent.mkdir(parents=True)
    stray.write_text("distributed_type: FSDP\nmixed_precision: fp16\nnum_processes: 3\n")
    cases = [
        (ONE_NODE, {"args": AWKWARD}),
        (SECOND_OF_TWO, {"module": "trl.scripts.sft"}),
        (SECOND_OF_TWO, {"deepspeed": "zero3", "args": AWKWARD}),
        (replace(ONE_NODE, gpus=["0"]), {"deepspeed": "zero2-offload"}),
    ]
    commands = [
        write_files(spec_for(replace(placement, state_dir=str(tmp_path / str(index))), **settings)).command
        for index, (placement, settings) in enumerate(cases)
    ]
    output = subprocess.check_output(
        [sys.executable, "-c", DRY_LAUNCH, json.dumps(commands)],
        env=os.environ | {"HF_HOME": str(tmp_path / "hf")},
        cwd=tmp_path,
        text=True,
    )
    launches = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    ddp, module, zero3, single = launches

    assert [(each["nodes"], each["processes"]) for each in launches] == [(1, 8), (2, 8), (2, 8), (1, 1)]
    assert {each["precision"] for each in launches} == {"no"}
    assert ddp["words"] == zero3["words"] == ["train.py", *AWKWARD]
    assert module["words"] == ["-m", "trl.scripts.sft"]
    for spanning in (module, zero3):
        assert spanning["endpoint"] == "10.0.0.1:29500"
        assert spanning["rendezvous"]["rank"] == 1
    assert (ddp["deepspeed"], module["deepspeed"]) == (None, None)
    assert json.loads(Path(zero3["deepspeed"]).read_text())["zero_optimization"]["stage"] == 3
    assert json.loads(Path(single["deepspeed"]).read_text())["zero_optimization"]["stage"] == 2


@pytest.mark.training
@pytest.mark.parametrize(("launcher", "processes"), [("accelerate", 1), ("accelerate", 2), ("torchrun", 2)])
def test_arguments_reach_each_process_exactly(tmp_path, launcher, processes):
    pytest.importorskip("accelerate")
    (tmp_path / "train.py").write_text(
        "import json, os, sys; json.dump(sys.argv[1:], open(f'seen-{os.getpid()}', 'w'))"
    )
    placement = replace(NO_GPU, python=sys.executable, state_dir=str(tmp_path))
    spec = write_files(spec_for(placement, launcher=launcher, processes=processes, args=AWKWARD))
    subprocess.run(spec.command, env=os.environ | spec.env, cwd=tmp_path, check=True)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("seen-*")] == [AWKWARD] * processes
