"""The starter script under the supervisor, with real torch, accelerate and DeepSpeed.

Each disturbed run must end with the very weights of an undisturbed one. A launch takes 10 s or more, so
one run goes through several faults.
"""

import re
from pathlib import Path

import pytest

from hostprep.node.supervisor.workspace import free_port
from hostprep.protocol.checkpoint_folder import SET_ASIDE, steps_in
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import Supervised, Supervisors
from tests.runtime.runs import ENGINES, make_spec, resumed_steps, slow, weights, zero_a_block


@pytest.mark.training
@pytest.mark.parametrize(
    ("deepspeed", "resume"), [(None, "last"), slow("zero2", "nothing"), slow("zero3", "true")]
)
def test_kills_damage_and_a_stop_leave_the_final_weights_unchanged(
    tmp_path, supervisors, undisturbed, deepspeed, resume
):
    out = tmp_path / "out"
    faults = {"FAULTS": "kill-in-save:8 hold:10 kill:13", "RESUME": resume}
    spec = make_spec(tmp_path, deepspeed, faults, retries=1)

    stopped = supervisors.start(spec).wait_for_output("holding until").stop()
    assert resumed_steps(stopped) == [4]
    assert "set checkpoint-8 aside" in stopped.output
    assert (stopped.state.phase, stopped.state.step, stopped.state.restarts) == ("stopped", 10, 1)
    assert stopped.state.checkpoint == str(out / "checkpoint-10")
    assert not (out / "final").exists()

    # The restart after the kill at 13 would go on from 12; the damage sends it back to the stop's save.
    killed = supervisors.start(spec).wait_for_output("attempt failed because")
    zero_a_block(out / "checkpoint-12")
    killed.wait()
    assert resumed_steps(killed) == [10, 10]
    assert re.search(r"set checkpoint-12 aside in .* has the wrong checksum", killed.output)
    assert sorted(path.name.split(".")[0] for path in (out / SET_ASIDE).iterdir()) == [
        "checkpoint-12",
        "checkpoint-8",
    ]
    assert f"{ENGINES[deepspeed]}, 2 ranks" in killed.output
    assert (killed.state.phase, killed.state.step) == ("finished", 18)
    assert weights(killed) == undisturbed(deepspeed)


@pytest.mark.training
@pytest.mark.full
@pytest.mark.parametrize("deepspeed", [None, "zero2", "zero3"])
def test_a_frozen_rank_is_found_and_the_final_weights_are_unchanged(
    tmp_path, supervisors, undisturbed, deepspeed
):
    run = supervisors.start(
        make_spec(tmp_path, deepspeed, {"FAULTS": "freeze:10"}, deadlines={"step": 15})
    ).wait()
    assert re.search(r"rank 1 \(pid \d+\) was stopped:", run.output)
    assert re.search(r"rank 0 \(pid \d+\) was \w+:", run.output)
    assert "in end_step" in run.output
    assert (resumed_steps(run), weights(run)) == ([8], undisturbed(deepspeed))


@pytest.mark.training
@pytest.mark.full
def test_a_long_evaluation_is_not_taken_for_a_hang(tmp_path, supervisors):
    env = {"FAULTS": "none", "BY_EPOCH": "1", "EVALUATE_FOR": "12"}
    run = supervisors.start(make_spec(tmp_path, None, env, deadlines={"step": 8}, retries=0)).wait()
    assert "eval_loss" in run.output


@pytest.mark.training
@pytest.mark.full
def test_a_limit_of_one_checkpoint_and_kills_in_the_first_save_and_after_the_last_lose_nothing(
    tmp_path, supervisors, undisturbed
):
    faults = {
        "FAULTS": "kill-in-save:4 kill-in-save:12 kill-after-training:18",
        "KEEP": "1",
        "RESUME": "true",
    }
    run = supervisors.start(make_spec(tmp_path, None, faults)).wait()
    assert "starting over from step 0" in run.output
    assert resumed_steps(run) == [8, 18]
    assert steps_in(tmp_path / "out") == [18]
    assert weights(run) == undisturbed(None)


@pytest.mark.training
@pytest.mark.full
@pytest.mark.parametrize("deepspeed", [None, "zero2"])
def test_unsealed_checkpoints_are_adopted_and_damaged_ones_end_the_job(
    tmp_path, supervisors, undisturbed, deepspeed
):
    out = tmp_path / "out"
    spec = make_spec(tmp_path, deepspeed, {"FAULTS": "hold:10"})
    supervisors.start(spec).wait_for_output("holding until").stop()
    for manifest in out.glob("*/hostprep-manifest.json"):
        manifest.unlink()
    (out / "checkpoint-10" / "rng_state_1.pth").unlink()
    run = supervisors.start(spec).wait()
    assert f"adopted {out / 'checkpoint-8'}" in run.output
    assert weights(run) == undisturbed(deepspeed)

    for step in steps_in(out):
        zero_a_block(out / f"checkpoint-{step}")
    refused = supervisors.start(spec, "second").wait(EXIT_GAVE_UP)
    assert f"no checkpoint in {out} is usable" in refused.state.reason
    assert refused.state.restarts == 0
    assert steps_in(out) == [12, 16, 18]


@pytest.mark.training
@pytest.mark.full
@pytest.mark.parametrize(
    ("deepspeed", "shared"), [(None, True), (None, False), ("zero2", False), ("zero3", False)]
)
def test_a_node_waits_for_its_peer_that_stops_or_dies(tmp_path, supervisors, undisturbed, deepspeed, shared):
    common = {"processes": 1, "port": free_port(), "output": tmp_path / "shared" if shared else None}
    first_spec = make_spec(tmp_path / "a", deepspeed, {"FAULTS": ""}, node=0, **common)
    second_spec = make_spec(tmp_path / "b", deepspeed, {"FAULTS": "hold:10 kill:11"}, node=1, **common)

    first = supervisors.start(first_spec)
    second = supervisors.start(second_spec).wait_for_output("holding until").stop()
    first.wait_for_output("waiting for b, which is stopped")
    assert (second.state.phase, second.state.step) == ("stopped", 10)
    assert first.wait_for_phase("waiting").failures_in_a_row == 0  # stored just after it is logged
    assert ("do not share" in first.output) is not shared

    zero_a_block(Path(second_spec.output_dir, "checkpoint-10"))
    second = supervisors.start(second_spec).wait()
    first.wait()
    is_repaired = not (shared or deepspeed)  # from the other node
    assert resumed_steps(first) == resumed_steps(second) == [10 if is_repaired else 8] * 2
    warnings = re.findall(r"hostprep: WARNING: (.{27})", first.output + second.output)
    assert set(warnings) == (set() if shared or not deepspeed else {"one lost node loses the run"})
    assert first.state.failures_in_a_row == 0
    assert (first.state.phase, second.state.phase) == ("finished", "finished")
    assert weights(first) == undisturbed(deepspeed)


@pytest.mark.training
@pytest.mark.parametrize("deepspeed", ["zero3", *map(slow, ("zero1", "zero2-offload", "zero3-offload"))])
def test_a_killed_zero_run_ends_with_the_same_weights(tmp_path_factory, tmp_path, supervisors, deepspeed):
    # One folder for all, since DeepSpeed's CPU optimizer takes minutes to compile.
    built = {"TORCH_EXTENSIONS_DIR": str(tmp_path_factory.getbasetemp() / "extensions")}
    plain = supervisors.start(
        make_spec(tmp_path / "plain", deepspeed, {"FAULTS": "", **built}, retries=0)
    ).wait(seconds=900)
    assert ("building DeepSpeed's operators" in plain.output) is ("offload" in deepspeed)
    assert "could not be built" not in plain.output
    killed = supervisors.start(
        make_spec(tmp_path / "killed", deepspeed, {"FAULTS": "kill:7", **built})
    ).wait()
    assert f"{ENGINES[deepspeed]}, 2 ranks" in killed.output
    assert resumed_steps(killed) == [4]
    assert weights(killed) == weights(plain)


@pytest.mark.training
@pytest.mark.full
def test_a_stop_at_the_end_of_an_epoch_keeps_its_evaluation(tmp_path, supervisors):
    plain = make_spec(tmp_path / "plain", None, {"FAULTS": "", "BY_EPOCH": "1"}, processes=1)
    spec = make_spec(tmp_path / "stopped", None, {"FAULTS": "hold:64", "BY_EPOCH": "1"}, processes=1)
    stopped = supervisors.start(spec).wait_for_output("holding until").stop()
    assert stopped.output.count("'eval_loss'") == 1
    resumed = supervisors.start(spec).wait()
    assert resumed_steps(resumed) == [64]
    assert weights(resumed) == weights(supervisors.start(plain).wait())


def kill_and_resume_one_process(tmp_path: Path, supervisors: Supervisors, gpus: int) -> Supervised:
    plain = supervisors.start(make_spec(tmp_path / "plain", None, processes=1, gpus=gpus, retries=0)).wait()
    faults = {"FAULTS": "kill:7 kill-in-save:12"}
    killed = supervisors.start(make_spec(tmp_path / "killed", None, faults, processes=1, gpus=gpus)).wait()
    assert resumed_steps(killed) == [4, 8]
    assert weights(killed) == weights(plain)
    return killed


@pytest.mark.training
@pytest.mark.full
def test_a_single_process_resumes_to_the_same_weights(tmp_path, supervisors):
    assert "runs 1 rank on" in kill_and_resume_one_process(tmp_path, supervisors, gpus=0).output
