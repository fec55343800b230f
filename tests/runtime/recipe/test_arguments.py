import pytest

from hostprep.errors import RefusalError
from hostprep.jobs.file.loading import load_job
from hostprep.jobs.launch.recipe import settings_of
from tests.runtime.recipe.runs import write_job

pytestmark = pytest.mark.training


def test_what_passes_through_gets_the_type_that_trl_declares():
    from hostprep.runtime.recipe.arguments import passed_through

    pairs = {
        "save_strategy": ("no", "no"),
        "assistant_only_loss": ("no", False),
        "run_name": ("1e3", "1e3"),
        "warmup_steps": ("0.03", 0.03),
        "save_steps": ("1e3", 1000),
        "adam_epsilon": ("1e-8", 1e-8),
        "label_names": ("labels", ["labels"]),
        "save_total_limit": (None, None),
        "lr_scheduler_kwargs": ({"min_lr": "1e-6", "kind": "no"}, {"min_lr": 1e-6, "kind": "no"}),
    }
    found = passed_through({name: typed for name, (typed, _) in pairs.items()})
    assert repr(found) == repr({name: meant for name, (_, meant) in pairs.items()})


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ({"seed": "1.5"}, "takes a whole number"),
        ({"weight_decay": "some"}, "takes a number"),
        ({"shuffle_dataset": "maybe"}, "takes true or false"),
        ({"optim": ["a"]}, "takes a single value"),
        ({"warmup_step": "5"}, "Did you mean 'warmup_steps'"),
    ],
)
def test_a_wrong_argument_is_named(typed, complaint):
    from hostprep.runtime.recipe.arguments import passed_through

    with pytest.raises(RefusalError, match=complaint):
        passed_through(typed)


@pytest.mark.parametrize(("by_fsdp", "by_trainer"), [("true", False), ("false", True)])
def test_activations_are_checkpointed_by_fsdp_or_by_trainer(tmp_path, monkeypatch, by_fsdp, by_trainer):
    from hostprep.runtime.recipe.arguments import training_arguments

    monkeypatch.setenv("HOSTPREP_JOB", "test")
    monkeypatch.setenv("FSDP_ACTIVATION_CHECKPOINTING", by_fsdp)  # as accelerate's launcher sets it
    job = load_job(write_job(tmp_path, {"model": "some/model", "method": "lora", "data": "some/data"}))
    assert training_arguments(settings_of(job, None), tmp_path).activation_checkpointing is by_trainer
