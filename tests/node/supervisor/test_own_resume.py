"""The parts of `resume: {checkpoints, args}` that need no training."""

import pytest

from hostprep.errors import RefusalError
from hostprep.node.supervisor.own_resume.arguments import command_resuming_from, differences, options_of
from hostprep.node.supervisor.own_resume.choice import Offer, agreed_step
from hostprep.node.supervisor.own_resume.sending import is_whole
from hostprep.node.supervisor.proposal import resume_lines
from hostprep.protocol.manifest import Fingerprint, Manifest


@pytest.mark.parametrize(
    ("command", "resuming"),
    [
        (["python", "a.py"], ["python", "a.py", "--from=/a b/step_5", "step_5"]),
        (["bash", "-ec", "python a.py\n"], ["bash", "-ec", "python a.py '--from=/a b/step_5' step_5"]),
        (
            ["sh", "-c", 'python a.py "$@"', "sh"],
            ["sh", "-c", 'python a.py "$@"', "sh", "--from=/a b/step_5", "step_5"],
        ),
    ],
)
def test_the_arguments_reach_the_script_as_text(job, tmp_path, command, resuming):
    spec = job(command=command, resume_args=["--from={checkpoint}", "{name}"])
    assert command_resuming_from(spec, tmp_path.joinpath("/a b/step_5")) == resuming


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("--lr 1 --max_iters 5 --eval_interval=2", "--max_iters=9 --lr=1 --wandb_log", []),
        ("--epochs 1 --ckpt-every 5 trainer.max_steps=3", "--epochs 2 --num_workers 4", []),
        (
            "--warmup_steps 1 --gradient_accumulation_steps 2",
            "",
            ["--warmup_steps", "--gradient_accumulation_steps"],
        ),
        ("small.py optim.lr=1", "large.py optim.lr=2 --bf16", ["arguments", "optim.lr", "--bf16"]),
        ("--save_dir a --config a.py", "--save_dir a --config b.py", ["arguments"]),
        ("--log_dir a --init_checkpoint a", "--log_dir b --init_checkpoint b", ["--init_checkpoint"]),
    ],
)
def test_only_arguments_that_are_known_not_to_shape_training_may_change(old, new, changed):
    assert [each.name for each in differences(options_of(old.split()), options_of(new.split()))] == changed


def offer(*steps, **fields):
    return Offer.loads(Offer(saves=[(step, f"save-{step}") for step in steps], **fields).dumps())


@pytest.mark.parametrize(
    ("offers", "step"),
    [
        ([offer(12, 8), offer(8, 4)], 8),
        ([offer(12, 8), Offer(saves=[(12, "another"), (8, "save-8")])], 8),
        ([offer(12), offer(follows=True)], 12),
        ([offer(), offer()], None),
        ([offer(4), offer(lacks_first_save=True)], None),
    ],
)
def test_nodes_go_on_from_the_newest_save_that_all_have(tmp_path, offers, step):
    assert agreed_step(offers, ["a", "b"], tmp_path) == step


def test_a_node_that_has_lost_its_part_does_not_send_all_back_to_step_0(tmp_path):
    with pytest.raises(RefusalError, match="a has step 12, b has none"):
        agreed_step([offer(12), offer()], ["a", "b"], tmp_path)


@pytest.mark.parametrize(
    ("files", "source", "pattern", "words"),
    [
        (["work/out/ckpt.pt"], "if init_from == 'resume': pass", "out/ckpt.pt", '["--init_from=resume"]'),
        (
            ["work/run1/e_1.pt", "work/run1/best.pt"],
            "f('--resume', action='store_true')",
            "run1/e_*.pt",
            '["--resume"]',
        ),
        (
            ["work/o/step_5/model.safetensors", "work/o/step_5/optimizer.bin"],
            "f('--checkpointing_steps')\nf('--resume_from')",
            "o/step_*",
            '["--resume_from", "{checkpoint}"]',
        ),
        (
            ["out/global_step5/mp_rank_00_model_states.pt", "out/latest"],
            "f('--download')",
            "$HOSTPREP_OUTPUT_DIR/global_step*",
            '["--YOUR-OPTION", "{checkpoint}"]',
        ),
    ],
)
def test_lines_are_proposed_from_the_files_and_the_source(job, tmp_path, files, source, pattern, words):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/train.py").write_text(source)
    spec = job(command=["python", "train.py", "config.py"])
    told = resume_lines(spec, [str(tmp_path / file) for file in files])
    assert told == f'resume: {{checkpoints: "{pattern}", args: {words}}}'


@pytest.mark.parametrize(
    ("names", "ranks", "is_sent"),
    [
        ("ckpt.pt", [0], True),
        ("epoch_0/model-00001-of-00002.safetensors epoch_0/random_states_1.pkl", [1], True),
        ("ckpt_500.pt", [0, 1], True),
        ("step_4/random_states_1.pkl", [1], False),
        ("ckpt_500_1.pt", [1], False),
        ("step_4/model.pt step_4/optimizer0.pt step_4/optimizer1.pt", [0, 1], False),
        ("step_4/__0_0.distcp", [0], False),
        ("global_step4/zero_pp_rank_0_mp_rank_00_optim_states.pt", [0], False),
    ],
)
def test_one_ranks_shard_is_never_handed_to_another_node(names, ranks, is_sent):
    files = dict.fromkeys(names.split(), Fingerprint(5000, ""))
    assert is_whole(Manifest(4, 4, 1, files, ranks)) is is_sent
