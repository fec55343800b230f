"""More of what befalls a real run. Each must end with the very weights of an undisturbed one."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from hostprep.protocol.manifest import read_manifest
from tests.runtime.runs import make_spec, resumed_steps, weights

pytestmark = [pytest.mark.training, pytest.mark.full]

STRATEGIES = [None, "zero2", "zero3"]


def go_on(run, step):
    Path(run.spec.state_dir, f"go-on-{step}").touch()


@pytest.mark.parametrize("deepspeed", STRATEGIES)
def test_twenty_kills_during_saves(tmp_path, supervisors, deepspeed):
    common = {"args": ["--steps", "24", "--save_steps", "1"], "launcher": "torchrun", "retries": 1}
    calm = supervisors.start(make_spec(tmp_path / "calm", deepspeed, **common)).wait()
    faults = {"FAULTS": "", "KILLS_IN_SAVES": "20"}
    run = supervisors.start(make_spec(tmp_path, deepspeed, faults, **common)).wait(seconds=1800)
    assert resumed_steps(run) == list(range(1, 21))
    assert {restart["cause"] for restart in run.state.history} <= {"killed", "peer-lost"}
    assert len(list((tmp_path / "out" / SET_ASIDE).iterdir())) >= 10
    assert weights(run) == weights(calm)


@pytest.mark.parametrize("deepspeed", STRATEGIES)
def test_sigterm_to_one_rank_a_killed_supervisor_and_a_missing_file(
    tmp_path, supervisors, undisturbed, deepspeed
):
    spec = make_spec(tmp_path, deepspeed, {"FAULTS": "term:6 pause:13"}, retries=1)
    first = supervisors.start(spec).wait_for_output("pausing at step 13")
    assert (resumed_steps(first), first.state.history[0]["cause"]) == ([6], "signalled")
    first.process.kill()
    first.wait(-signal.SIGKILL)
    (tmp_path / "out/checkpoint-12/rng_state_1.pth").unlink()

    run = supervisors.start(spec).wait()

    assert "that an earlier supervisor left behind" in run.output
    assert "rng_state_1.pth is missing" in run.output
    assert (resumed_steps(run), weights(run)) == ([8], undisturbed(deepspeed))
    assert [step for step, _ in run.state.losses] in ([5, 10, 15], [5, 15])  # they are sampled
    assert 0 < run.state.step_seconds < run.state.wall_seconds


@pytest.mark.lab
@pytest.mark.parametrize("deepspeed", STRATEGIES)
def test_a_disk_that_fills_before_a_save_and_during_one(tmp_path, supervisors, undisturbed, deepspeed):
    spec = make_spec(tmp_path, deepspeed, {"FAULTS": "pause:5 fill-in-save:12"}, retries=0)
    script = 'mkdir "$0" && mount -t tmpfs -o size=12m small "$0" && exec "$@"'
    run = supervisors.start(
        spec, python=["unshare", "--mount", "sh", "-c", script, spec.output_dir, sys.executable]
    )
    filler = Path(f"/proc/{run.process.pid}/root{spec.output_dir}/filler")

    run.wait_for_output("pausing at step 5")
    filler.write_bytes(bytes(shutil.disk_usage(filler.parent).free))
    go_on(run, 5)
    state = run.wait_for_phase("waiting")
    assert (state.cause, state.step, state.restarts) == ("disk-full", 8, 0)
    filler.unlink()

    run.wait_for_output("is full (0 B free) (job.space)")
    filler.unlink()
    run.wait()
    assert [restart["cause"] for restart in run.state.history] == ["disk-full"]
    assert (resumed_steps(run), weights(run)) == ([8], undisturbed(deepspeed))


def test_a_diverged_run_prunes_nothing_fails_and_can_be_taken_back(tmp_path, supervisors, undisturbed):
    poisoned = make_spec(tmp_path, None, {"FAULTS": "", "POISON_AT": "8", "KEEP": "1"}, diverged_after=6)
    state = supervisors.start(poisoned).wait(EXIT_GAVE_UP).state
    assert (state.cause, state.restarts) == ("diverged", 0)
    assert re.search(r"steps 9 to 14\..*--from-step 4\.", state.reason)
    assert steps_in(tmp_path / "out") == [4, 8, 12]
    assert not read_manifest(tmp_path / "out/checkpoint-12").is_finite

    run = supervisors.start(make_spec(tmp_path, None, {"FAULTS": "kill:10"}), "second from-step=4").wait()
    assert (resumed_steps(run), weights(run)) == ([4, 8], undisturbed(None))


def test_training_goes_on_while_a_checkpoint_is_sealed(tmp_path, supervisors, undisturbed):
    run = supervisors.start(make_spec(tmp_path, None, {"FAULTS": "", "SLOW_SEAL": "1"})).wait()
    assert "at step 7 there is .checkpoint-4.saving checkpoint-4" in run.output
    assert weights(run) == undisturbed(None)


def test_saves_by_time_change_nothing(tmp_path, supervisors, undisturbed):
    arguments = ["--steps", "18", "--save_steps", "1000", "--pause", "0.4"]
    spec = make_spec(
        tmp_path, None, {"FAULTS": "kill:14"}, args=arguments, checkpoints={"every": 1, "keep": 2}
    )
    run = supervisors.start(spec).wait()
    assert 10 <= resumed_steps(run)[0] <= 13
    assert (len(steps_in(tmp_path / "out")), weights(run)) == (2, undisturbed(None))


def test_a_stop_does_not_wait_out_a_long_evaluation(tmp_path, supervisors):
    spec = make_spec(tmp_path, "zero3", {"FAULTS": "", "EVALUATE_AT": "6"}, stop_timeout=12)
    run = supervisors.start(spec).wait_for_output("evaluating").stop()
    assert (run.state.reason, "killing" in run.output) == ("asked to stop; saved at step 6", False)


def last_loss(run):
    return float(re.findall(r"'loss': '?([\d.]+)", run.output)[-1])


@pytest.mark.parametrize(("deepspeed", "before", "after"), [("zero2", 2, 1), ("zero3", 1, 2), (None, 2, 1)])
def test_another_number_of_ranks_goes_on_from_the_same_state(tmp_path, supervisors, deepspeed, before, after):
    def spec(folder, ranks, faults):
        return make_spec(
            tmp_path / folder, deepspeed, {"FAULTS": faults, "BATCH": str(16 // ranks)}, processes=ranks
        )

    calm = supervisors.start(spec("calm", before, "")).wait()
    supervisors.start(spec("moved", before, "hold:10")).wait_for_output("holding until").stop()
    sealed = read_manifest(tmp_path / "moved/out/checkpoint-10")
    run = supervisors.start(spec("moved", after, "kill:17"), "second").wait()

    assert ("universal format" in run.output, resumed_steps(run)) == (bool(deepspeed), [10, 16])
    assert last_loss(run) == pytest.approx(last_loss(calm), abs=0.0015)
    assert sealed.world_size == before
    assert not (tmp_path / "moved/out/.universal").exists()


@pytest.mark.parametrize("deepspeed", STRATEGIES)
def test_a_replaced_node_restores_from_the_copy(tmp_path, supervisors, undisturbed, deepspeed, copy_folder):
    common = {"processes": 1, "port": free_port(), "checkpoints": {"copy_to": f":local:{copy_folder}"}}
    first = supervisors.start(
        make_spec(tmp_path / "a", deepspeed, {"FAULTS": ""}, node=0, retries=0, **common)
    )
    lost = make_spec(tmp_path / "b", deepspeed, {"FAULTS": "hold:10"}, node=1, **common)
    assert supervisors.start(lost).wait_for_output("holding until").stop().state.copied_step == 10

    run = supervisors.start(make_spec(tmp_path / "c", deepspeed, {"FAULTS": ""}, node=1, **common)).wait()

    assert "restored checkpoint-10" in run.output
    assert (resumed_steps(first.wait()), weights(first)) == ([10], undisturbed(deepspeed))
    assert {"checkpoint-18.ranks-0-0", "checkpoint-18.ranks-1-1"} <= set(os.listdir(copy_folder / "test"))


def test_torchrun_and_an_accelerate_file_of_the_users_own_start_the_same_engine(
    tmp_path, supervisors, undisturbed
):
    own = {"distributed_type": "DEEPSPEED", "num_processes": 8, "mixed_precision": "no"}
    own["deepspeed_config"] = {"zero_stage": 2, "gradient_accumulation_steps": 1, "gradient_clipping": 1.0}
    specs = [
        make_spec(tmp_path / "torchrun", "zero2", {"FAULTS": "kill:7"}, launcher="torchrun"),
        make_spec(tmp_path / "own", None, {"FAULTS": "kill:7"}, accelerate_config=own),
    ]
    for spec in specs:
        run = supervisors.start(spec).wait()
        assert "DeepSpeedEngine, stage 2, 2 ranks" in run.output
        assert (resumed_steps(run), weights(run)) == ([4], undisturbed("zero2"))


def test_fsdp_without_a_gpu_is_refused_by_name(tmp_path, supervisors):
    own = {"distributed_type": "FSDP", "fsdp_config": {"fsdp_version": 2}}
    state = supervisors.start(make_spec(tmp_path, None, accelerate_config=own)).wait(EXIT_GAVE_UP).state
    assert (state.restarts, "asks for FSDP" in state.reason) == (0, True)


def test_fsdp_resumes_from_a_folder_that_all_ranks_share(tmp_path, supervisors):
    own = {
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_version": 2, "fsdp_state_dict_type": "SHARDED_STATE_DICT"},
    }
    env = {"FSDP_ON_CPU": str(Path(__file__).parents[1] / "stand_ins")}
    calm, run = (
        supervisors.start(
            make_spec(tmp_path / name, None, env | {"FAULTS": faults}, accelerate_config=own)
        ).wait()
        for name, faults in (("calm", ""), ("hit", "kill-in-save:8 term:10"))
    )
    assert "FSDP runs 2 ranks" in run.output
    assert (resumed_steps(run), weights(run)) == ([4, 10], weights(calm))


def test_a_trl_script_needs_no_edit(tmp_path, supervisors):
    script = str(Path(__file__).with_name("sft.py"))
    calm, run = (
        supervisors.start(make_spec(tmp_path / name, None, {"FAULTS": faults}, target=script)).wait()
        for name, faults in (("calm", ""), ("hit", "kill-in-save:8 term:10"))
    )
    assert (resumed_steps(run), weights(run)) == ([4, 10], weights(calm))
