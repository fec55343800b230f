"""Scripts that train more than once."""

import pytest

from hostprep.protocol.checkpoint_folder import STAGES, steps_in

pytestmark = pytest.mark.training

TWO = """
    first = train({}, tag="one", save_total_limit=1, {})
    train({}, tag="two", model=first, save_total_limit=1, {})
"""


@pytest.mark.parametrize(
    "folders", [("OUT", "OUT"), ("'sft/checkpoints'", "'dpo/checkpoints'")], ids=["one folder", "one name"]
)
def test_each_stage_trains_and_a_kill_or_a_lost_machine_costs_neither(toy, calm, folders, copy_folder):
    toy.fields = {"copy_to": str(copy_folder)}
    calm.finish(TWO.format(folders[0], "", folders[1], ""))
    toy.finish(TWO.format(folders[0], "", folders[1], "at={7: kill}"), retries=1)
    assert (toy.trained("one"), toy.trained("two")) == ([*range(1, 11)], [*range(1, 8), *range(7, 11)])
    assert toy.weights == calm.weights
    toy.lose_the_machine()
    assert (toy.finish().steps, toy.weights) == ([], calm.weights)


def test_the_script_finds_each_stages_checkpoints_where_it_saved_them(toy):
    toy.finish(
        """
        from transformers.trainer_utils import get_last_checkpoint
        first = train(tag="one", max_steps=6)
        assert get_last_checkpoint(OUT).endswith("-6")
        train(tag="two", model=first, max_steps=4, at={3: kill})
        assert get_last_checkpoint(OUT).endswith("-4")
        """,
        retries=1,
    )
    assert (steps_in(toy.out), steps_in(toy.out / STAGES / "1")) == ([2, 4], [2, 4, 6])


def test_a_script_may_skip_a_stage_whose_result_it_finds(toy, calm):
    script = """
        if not os.path.exists("first.pt"):
            torch.save(train(tag="one").state_dict(), "first.pt")
        (model := Line()).load_state_dict(torch.load("first.pt"))
        train(tag="two", model=model, at={})
    """
    toy.finish(script.format("{7: kill}"), retries=1)
    assert toy.trained("two") == [*range(1, 8), *range(7, 11)]
    assert toy.weights == calm.finish(script.format("{}")).weights


@pytest.mark.parametrize("kill_at", [1, 5])
def test_a_shell_loop_over_seeds_that_goes_on_after_a_kill_has_not_finished(toy, calm, kill_at):
    script = "seed = sys.argv[1]\ntrain(tag=seed, model=Line(int(seed)), at={} if seed == '2' else {{}})"
    loop = ["sh", "-c", f"for seed in 1 2 3; do {toy.python} train.py $seed; done"]
    toy.finish(script.format(f"{{{kill_at}: kill}}"), command=loop, retries=1)
    assert toy.state.history[0]["cause"] == "unfinished"
    assert [len(toy.trained(seed)) for seed in "123"] == [10, 11, 10]
    assert toy.weights == calm.finish(script.format("{}"), command=loop).weights


def test_a_stage_is_not_resumed_on_top_of_an_earlier_one_that_has_changed(toy):
    toy.fail("killed", TWO.format("OUT", "", "OUT", "at={7: kill}"))
    toy.fail("settings-changed", TWO.format("OUT", "max_steps=12", "OUT", ""))
    assert (toy.trained("one"), toy.trained("two")) == ([11, 12], [])
    assert toy.finish(accept=True).trained("two") == [*range(1, 11)]


def test_going_back_is_within_the_stage_that_was_cut_short(toy):
    script = "train(tag='two', model=train(tag='one', learning_rate={0}), learning_rate={0}, at={{9: kill}})"
    toy.fail("killed", script.format(0.1))
    toy.finish(script.format(0.01), from_step=4)
    assert (toy.trained("one"), toy.trained("two")) == ([], [*range(5, 11)])
    assert toy.finish().steps == []


def test_a_script_that_continues_its_own_training_in_a_second_call_may(toy):
    toy.finish("""
        made = trainer(max_steps=4)
        made.train()
        made.args.max_steps = 8
        made.train(resume_from_checkpoint=True)
    """)
    assert toy.trained() == [*range(1, 9)]


def test_a_new_run_reaches_a_later_stage_across_a_stop(toy):
    script = "train('second', tag='two', model=train('first', tag='one', at={}))"
    toy.finish(script.format("{}"))
    toy.fail("killed", script.format("{5: kill}"), from_step=0)
    assert toy.finish().trained("two") == [*range(1, 11)]


def test_a_stage_that_diverges_at_once_begins_again_without_the_one_before(toy):
    script = """
        model = train(tag="one")
        train(tag="two", model=model, at={1: lambda: model.weight.data.fill_(torch.nan)})
    """
    assert "with --accept-changes" in toy.fail("diverged", script).state.reason
    toy.finish(accept=True)
    assert (toy.trained("one"), toy.trained("two")) == ([], [*range(1, 11)])


@pytest.mark.parametrize("step", [0, 5])
@pytest.mark.parametrize("sweep", ["model=Line(n)", "seed=n"])
def test_a_sweep_that_skips_what_is_done_gives_each_its_own_stage(toy, calm, sweep, step):
    script = """
        for n in (1, 2, 3):
            if not os.path.exists(f"done-{{n}}"):
                if (n, {1}) == (2, 0) and once("between"): kill()
                train(tag=str(n), {0}, at={{{1}: kill}} if n == 2 else {{}})
                Path(f"done-{{n}}").touch()
    """
    toy.finish(script.format(sweep, step), retries=1)
    assert (toy.weights, toy.state.restarts) == (calm.finish(script.format(sweep, None)).weights, 1)


def test_folds_of_the_same_rows_are_stages_of_their_own(toy, calm):
    script = """
        for fold in (0, 1, 2):
            rows, rest = (rows_of(n for n in range(30) if (n % 3 == fold) == out) for out in (False, True))
            if not os.path.exists(f"done-{{fold}}"):
                train(tag=str(fold), rows=rows, more={{"eval_dataset": rest}}, at={} if fold == 1 else {{}})
                Path(f"done-{{fold}}").touch()
    """
    toy.finish(script.format("{5: kill}"), retries=1)
    assert toy.weights == calm.finish(script.format("{}")).weights


def test_a_shell_loop_over_what_no_record_shows_is_told_apart_by_its_arguments(toy):
    script = "train(tag=sys.argv[1], at={5: kill} if sys.argv[1] == 'x' else {})"
    toy.finish(script, command=["sh", "-c", f"for n in x y; do {toy.python} train.py $n; done"], retries=1)
    assert (toy.trained("x"), toy.trained("y")) == ([1, 2, 3, 4, 5, *range(5, 11)], [*range(1, 11)])


def test_a_stage_survives_a_script_that_empties_the_folder_before_each(toy):
    script = """
        for n in (1, 2):
            shutil.rmtree(OUT)
            train(tag=str(n), seed=n, at={5: kill} if n == 2 else {})
    """
    assert toy.finish(script, retries=1).trained("2") == [1, 2, 3, 4, 5, *range(5, 11)]


def test_a_plain_loop_after_a_trainer_is_not_relaunched_over_its_checkpoint(toy):
    plain = "import torch; [torch.save(step, 'ckpt.pt') for step in (1, 2)]; exit(1)"
    command = ["sh", "-c", f'{toy.python} train.py && python -c "{plain}"']
    state = toy.start("train()", command=command, retries=1).state
    assert (state.restarts, "`resume: self`" in state.remedy) == (0, True)


def test_a_rank_that_was_killed_is_not_held_against_the_next_command(toy):
    script = """
        def look():
            from _hostprep_runtime.reporter import this_rank
            assert sorted(this_rank().channel.ranks().values()) == ["inside", "outside"]
        train(tag=sys.argv[1], at={1: kill if sys.argv[1] == "x" else look})
    """
    toy.fail("unfinished", script, command=["sh", "-c", f"for n in x y; do {toy.python} train.py $n; done"])
