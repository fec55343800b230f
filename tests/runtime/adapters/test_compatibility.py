"""Libraries that differ from those that the hooks were written for."""

import inspect
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import pytest

from hostprep.errors import RefusalError
from hostprep.protocol.channel import Channel
from hostprep.protocol.variables import STATE_DIR_VARIABLE
from hostprep.runtime import versions
from hostprep.runtime.adapters.compatibility import mismatch, warn_if_untested
from hostprep.runtime.reporter import this_rank
from tests.runtime.configs import runtime_config
from tests.runtime.versions.sets import SETS


@pytest.fixture
def rank(tmp_path, monkeypatch):
    """This process as a node's first rank."""
    monkeypatch.setenv(STATE_DIR_VARIABLE, str(tmp_path))
    Channel(tmp_path).open(runtime_config("test", str(tmp_path)))
    this_rank.cache_clear()
    yield
    this_rank.cache_clear()


def test_the_tested_releases_are_those_that_the_tests_install():
    lines = (Path(__file__).parents[2] / "constraints.txt").read_text().splitlines()
    assert [line for line in lines if "==" in line and not versions.is_tested(*line.split("=="))] == []
    assert [versions.tested_requirement(name) for name in ("trl", "torch")] == ["trl>=1.20,<1.21", "torch"]


@pytest.mark.parametrize(
    ("version", "local_rank", "warnings"),
    [
        *(("0.20.9+a1b2", "0", 0), ("0.16.0", "0", 0), ("0.18.4", "0", 0), ("0.21.0", "1", 0)),
        *(("0.21.0.dev0", "0", 1), ("0.15.4", "0", 1), ("0.2.0", "0", 1)),
    ],
)
def test_the_first_rank_warns_once_of_another_release(
    rank, monkeypatch, capsys, version, local_rank, warnings
):
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    monkeypatch.setattr(metadata, "version", lambda _: version)
    warn_if_untested("deepspeed", "torch")
    warn_if_untested("deepspeed")
    said = capsys.readouterr().out
    assert said.count("hostprep: WARNING") == said.count(f"not tested with deepspeed {version}") == warnings


def test_the_recipe_warns_of_all_but_the_newest_release(rank, monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", lambda _: "4.51.3")
    warn_if_untested("transformers")
    assert capsys.readouterr().out == ""
    warn_if_untested("transformers", for_recipe=True)
    assert "the recipe is not tested with transformers 4.51.3" in capsys.readouterr().out
    assert versions.tested_requirement("transformers") == "transformers>=5.27,<5.28"


@pytest.mark.parametrize("package", ["transformers", "accelerate", "deepspeed", "lightning"])
def test_the_oldest_and_the_newest_set_are_the_ends_of_the_range(package):
    major, minor = versions.release_of(getattr(SETS["oldest"], package))
    assert all(versions.is_tested(package, getattr(each, package)) for each in SETS.values())
    assert not versions.is_tested(package, f"{major}.{minor - 1}.9")
    assert versions.is_tested(package, getattr(SETS["newest"], package), for_recipe=True)


@pytest.mark.parametrize(
    ("save", "problem"),
    [
        (lambda self, model, trial: None, None),
        (lambda self, model, trial, metrics=None: None, None),
        (lambda *anything, **named: None, None),
        (lambda self, trial, model: None, "Owner.save() does not take (model, trial)"),
        (lambda self, model: None, "Owner.save() does not take (model, trial)"),
        (lambda self, model, trial, folder: None, "Owner.save() does not take (model, trial)"),
        (None, "Owner has no save()"),
    ],
)
def test_a_method_must_take_what_its_hook_passes(save, problem):
    assert mismatch(type("Owner", (), {"save": save}), {"save": ("model", "trial")}) == problem


@pytest.fixture
def trainer_class(rank, monkeypatch):
    """A subclass to hook, so that the real one stays as it is."""
    from transformers import Trainer
    from transformers.trainer_callback import CallbackHandler

    monkeypatch.setattr(CallbackHandler, "on_train_begin", CallbackHandler.on_train_begin)
    return type("Trainer", (Trainer,), {})


def hook(trainer_class):
    from hostprep.runtime.adapters.transformers.trainer import hook_trainer

    hook_trainer(SimpleNamespace(Trainer=trainer_class))


def small_trainer(trainer_class, folder, **settings):
    import torch
    from transformers import TrainingArguments

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    settings = {"max_steps": 2, "save_steps": 1, "use_cpu": True, "disable_tqdm": True} | settings
    rows = [{"x": torch.ones(4), "labels": torch.zeros(4)}] * 32
    return trainer_class(Line(4, 4), TrainingArguments(str(folder), **settings), train_dataset=rows)


@pytest.mark.training
def test_the_installed_trainer_is_hooked_without_a_warning(trainer_class, tmp_path, capsys):
    hook(trainer_class)
    small_trainer(trainer_class, tmp_path / "out").train()
    assert "hostprep: WARNING" not in capsys.readouterr().out
    assert (tmp_path / "out/checkpoint-2/hostprep-manifest.json").exists()


@pytest.mark.training
def test_a_trainer_with_other_methods_is_left_alone_with_a_warning(trainer_class, capsys):
    trainer_class._save_checkpoint = lambda self, folder: None
    hook(trainer_class)
    assert "WARNING: cannot hook this Trainer: Trainer._save_checkpoint() does not" in capsys.readouterr().out
    assert "train" not in vars(trainer_class)


@pytest.mark.training
def test_a_train_that_passes_the_hook_by_gets_a_warning(trainer_class, tmp_path, capsys):
    own_train = trainer_class.train
    hook(trainer_class)
    own_train(small_trainer(trainer_class, tmp_path / "out"))
    assert "WARNING: cannot hook a trainer that does not call Trainer.train()" in capsys.readouterr().out


@pytest.mark.training
@pytest.mark.parametrize("name", ["training_step", "_save_checkpoint"])
def test_a_loop_that_passes_a_replaced_method_by_gets_a_warning(trainer_class, tmp_path, capsys, name):
    class OwnLoop(trainer_class):
        def _inner_training_loop(self, *positional, **named):
            delattr(self, name)
            return super()._inner_training_loop(*positional, **named)

    hook(trainer_class)
    small_trainer(OwnLoop, tmp_path / "out").train()
    said = capsys.readouterr().out
    assert said.count("hostprep: WARNING") == said.count(f"{name}()") == 1


@pytest.mark.training
@pytest.mark.filterwarnings("ignore:Paged optimizers are not supported")
def test_a_paged_optimizer_does_not_prefetch_what_a_resume_loaded(trainer_class, tmp_path, monkeypatch):
    import torch
    from bitsandbytes import functional

    settings = {"folder": tmp_path / "out", "optim": "paged_adamw_32bit"}
    small_trainer(trainer_class, **settings).train()
    path = tmp_path / "out/checkpoint-2/optimizer.pt"
    saved = torch.load(path)
    for state in saved["state"].values():
        (wrapped,) = (value for value in state.values() if isinstance(value, dict))
        wrapped["state1"].is_paged = True  # as a GPU saves it
    torch.save(saved, path)
    monkeypatch.setattr(functional, "prefetch_tensor", lambda _: pytest.fail("CUDA would refuse this"))
    hook(trainer_class)
    trainer = small_trainer(trainer_class, max_steps=3, **settings)
    trainer.train()
    assert trainer.state.global_step == 3 == next(iter(trainer.optimizer.state.values()))["step"]


@pytest.fixture
def engine_class(monkeypatch):
    import deepspeed

    monkeypatch.setattr(deepspeed, "DeepSpeedEngine", type("Engine", (deepspeed.DeepSpeedEngine,), {}))
    return deepspeed.DeepSpeedEngine


def use_local_storage():
    from hostprep.runtime.adapters.deepspeed import engine

    engine.use_local_storage.__wrapped__()


@pytest.mark.training
def test_trainer_can_still_tell_deepspeed_to_leave_frozen_weights_out(engine_class):
    use_local_storage()
    assert "exclude_frozen_parameters" in inspect.signature(engine_class.save_checkpoint).parameters


@pytest.mark.training
def test_a_deepspeed_that_cannot_save_on_each_node_is_refused(engine_class):
    engine_class.use_node_local_storage = None
    with pytest.raises(RefusalError, match=r"share no folder: Engine has no use_node_local_storage\(\)"):
        use_local_storage()
