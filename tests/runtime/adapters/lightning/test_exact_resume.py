"""A run that is killed or stopped takes the steps, and ends with the weights, of Lightning by itself."""

import re

import pytest

from tests.runtime.runs import resumed_steps, slow

pytestmark = pytest.mark.training

AT_EVERY_STEP = 1e-6
# An epoch has six batches, unless the script says otherwise.
SCRIPTS = {
    "shuffled": "fit(trainer(at=AT), Net(schedule=by_step), validation=held_out())",
    "accumulated": """
        made = trainer(at=AT, max_epochs=4, accumulate_grad_batches=2, val_check_interval=3)
        fit(made, Net(schedule=by_epoch), loader(Rows(14)), held_out())
    """,
    "steps across epochs": """
        made = trainer(at=AT, max_epochs=-1, max_steps=11, val_check_interval=4, check_val_every_n_epoch=None)
        fit(made, Net(schedule=by_epoch), validation=held_out())
    """,
    "plateau of validation": """
        made = trainer(at=AT, max_epochs=4, val_check_interval=0.5)
        fit(made, Net(schedule=by_plateau("val_loss")), validation=held_out())
    """,
    "mean of the epoch": """
        import torchmetrics
        class Steered(Net):
            def __init__(self):
                super().__init__()
                self.mean = torchmetrics.MeanMetric()
            def training_step(self, batch, index):
                self.mean(loss := super().training_step(batch, index))
                return loss
            def on_train_epoch_end(self):
                rate = self.trainer.callback_metrics["loss"] + self.mean.compute()
                self.trainer.optimizers[0].param_groups[0]["lr"] = float(rate) / 50
                self.mean.reset()
        fit(trainer(at=AT, max_epochs=3), Steered())
    """,
    "augmented": "fit(trainer(at=AT), data=loader(Rows(is_noisy=True)))",
    "workers": "fit(trainer(at=AT), data=loader(Rows(is_noisy=True), num_workers=2))",
    "persistent workers": """
        options = {"num_workers": 1, "persistent_workers": True}
        fit(trainer(at=AT), data=loader(**options), validation=held_out(**options))
    """,
    "own generator": "fit(trainer(at=AT), data=loader(generator=torch.Generator().manual_seed(1)))",
    "weighted": "fit(trainer(at=AT), data=loader(sampler=WeightedRandomSampler([1] * 12, 12)))",
    "stream": "fit(trainer(at=AT), Net(schedule=by_epoch), loader(Stream()), held_out())",
    "two loaders": "fit(trainer(at=AT), data={'long': loader(), 'short': loader(Rows(4))})",
    "loader with a state": """
        class Counting:
            done = 0
            def __len__(self):
                return 6
            def __iter__(self):
                while True:
                    self.done += 1
                    yield [value[None] for value in row(self.done)]
            def state_dict(self):
                return {"done": self.done}
            def load_state_dict(self, state):
                self.done = state["done"]
        fit(trainer(at=AT), data=Counting())
    """,
    "data module": """
        class Data(pl.LightningDataModule):
            def train_dataloader(self):
                chosen = torch.randperm(40)[:6] + self.trainer.current_epoch
                return DataLoader(torch.utils.data.Subset(Rows(), chosen.tolist()), 2, True)
            def val_dataloader(self):
                return held_out()
        fit(trainer(at=AT, max_epochs=4, reload_dataloaders_every_n_epochs=2), Net(schedule=by_step), Data())
    """,
    "manual": "fit(trainer(at={1: kill, 4: kill, 9: kill, 13: kill} if AT else {}), TwoOptimizers())",
    "averaged weights": """
        if hasattr(pl.callbacks, "EMAWeightAveraging"):
            averaging = pl.callbacks.EMAWeightAveraging(decay=0.5)
        else:
            averaging = pl.callbacks.StochasticWeightAveraging(0.005, 1, annealing_epochs=2, device="cpu")
        fit(trainer(averaging, at=AT, max_epochs=3), validation=held_out())
    """,
    "a Trainer that is pickled": """
        import pickle
        class Pickling(pl.Callback):  # as for spawned workers whose collate_fn is a data module's method
            def on_train_batch_end(self, trainer, *_):
                assert pickle.loads(pickle.dumps(trainer)).global_step == trainer.global_step
        fit(trainer(Pickling(), at=AT), validation=held_out())
    """,
    "hooks": """
        class Averaged(Net):
            def __init__(self):
                super().__init__()
                self.register_buffer("average", torch.zeros(1))
                self.net[0].requires_grad_(False)
            def on_train_batch_end(self, *_):  # after ModelCheckpoint has saved
                self.average.lerp_(self.net[2].bias.data, 0.1)
            def on_train_epoch_start(self):
                self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5
                if self.current_epoch == 1 and self.trainer.world_size == 1:
                    self.net[0].requires_grad_(True)
        fit(trainer(every(1), at=AT, max_epochs=4), Averaged(), loader(Rows(6)))
    """,
    "pruned by a callback": """
        pruning = pl.callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.2)
        fit(trainer(pruning, every(1), at=AT, max_epochs=3), validation=held_out())
    """,
    "pruning made permanent by a hook": """
        from torch.nn.utils import prune
        class Pruned(Net):
            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    prune.remove(self.net[0], "weight")
        model = Pruned()
        prune.l1_unstructured(model.net[0], "weight", 0.3)
        fit(trainer(at=AT), model)
    """,
    "optimizers made again by a hook": """
        class Thawed(Net):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW([it for it in self.parameters() if it.requires_grad], 0.01)
                return [optimizer], [by_epoch(optimizer, self.trainer)]
            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    self.requires_grad_(True)
                    self.trainer.strategy.setup_optimizers(self.trainer)
        model = Thawed()
        model.net[0].requires_grad_(False)
        fit(trainer(at=AT, max_epochs=3), model)
    """,
    "pruned by a hook": """
        from torch.nn.utils import prune
        class Pruned(Net):
            def on_train_epoch_start(self):
                prune.random_unstructured(self.net[2], "weight", 0.3)
        model = Pruned()
        prune.l1_unstructured(model.net[0], "weight", 0.3)
        fit(trainer(at=AT, max_epochs=3), model)
    """,
    "a group added by a hook": """
        class Thawed(Net):
            def configure_optimizers(self):
                optimizer = torch.optim.AdamW(self.net[2].parameters(), 0.01)
                return [optimizer], [by_epoch(optimizer, self.trainer)]
            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    self.optimizers().add_param_group({"params": self.net[0].parameters(), "lr": 0.003})
                    self.zero_grad()
        fit(trainer(at=AT, max_epochs=3), Thawed())
    """,
    "weights changed by a hook": """
        class Shrunk(Net):
            def on_train_epoch_start(self):
                self.net[0].weight.data *= 0.5
                self.trainer.optimizers[0].state.pop(self.net[0].weight, None)
        fit(trainer(at=AT), Shrunk())
    """,
}
QUICK = ("accumulated", "stream")


def script(name, at, ranks=1):
    ranks = f"trainer = functools.partial(trainer, devices={ranks}, strategy='ddp_fork')\n" * (ranks > 1)
    return f"import functools\nAT = {at}\n{ranks}" + re.sub(r"(?m)^ {8}", "", SCRIPTS[name])


def assert_same_run(job, undisturbed):
    assert list({step["step"]: step for step in job.steps}.values()) == undisturbed.steps, job.output
    assert job.weights == undisturbed.weights
    assert "may repeat" not in job.output


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in SCRIPTS])
def test_kills_within_and_between_epochs(job, alone, name):
    steps = [1, 4, 9, 13] if name == "manual" else [2, 6, 9]
    code = script(name, f"dict.fromkeys({steps}, kill)")
    job.finish(code, retries=9, save_every=AT_EVERY_STEP)

    assert resumed_steps(job) == steps
    assert_same_run(job, alone(code))


@pytest.mark.full
@pytest.mark.parametrize(
    "name", ["accumulated", "plateau of validation", "workers", "weighted", "manual", "pruned by a callback"]
)
def test_kills_on_two_ranks(job, alone, name):
    code = script(name, "dict.fromkeys([1, 4, 5], kill)", ranks=2)
    job.finish(code, retries=9, save_every=AT_EVERY_STEP)

    assert resumed_steps(job)[:2] == [1, 4]
    assert_same_run(job, alone(code))


@pytest.mark.full
def test_a_longer_run_does_not_lower_an_added_group_s_rate_twice(job, alone):
    code = script("a group added by a hook", "{}")
    job.finish(code)
    longer = code.replace("max_epochs=3", "max_epochs=4")
    job.finish(longer)

    assert resumed_steps(job) == [18]
    assert job.weights == alone(longer).weights


@pytest.mark.full
def test_an_optimizer_that_a_hook_has_replaced_with_another_kind_is_not_loaded_into_the_first(job):
    code = """
        class Switching(Net):
            def on_train_epoch_start(self):
                if self.current_epoch == 1:
                    self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.01)]
        fit(trainer(every(2), at={9: kill}), Switching())
    """
    state = job.start(code, retries=1).state
    assert (state.cause, "with SGD" in state.reason) == ("cannot-resume", True)


@pytest.mark.full
def test_a_kill_at_every_step(job, alone):
    code = script("accumulated", "dict.fromkeys(range(16), kill)")
    job.finish(code, retries=20, save_every=AT_EVERY_STEP)

    assert resumed_steps(job) == list(range(1, 16))
    assert_same_run(job, alone(code))


@pytest.mark.full
@pytest.mark.parametrize("workers", [0, 1])
def test_used_batches_that_take_long_to_read_are_skipped_in_the_sampler(job, alone, workers):
    code = f"""
        if "HOSTPREP_STATE_DIR" in os.environ:
            from _hostprep_runtime.adapters.lightning import data_order
            data_order._READ_SECONDS = 0
        fit(trainer(every(10), max_epochs=1, at={{11: kill}}), data=loader(Rows(40), num_workers={workers}))
    """
    job.finish(code, retries=1)

    assert ("skipped 7 used batches unread" in job.output) == bool(workers)
    assert_same_run(job, alone(code))


@pytest.mark.full
def test_an_order_that_cannot_be_drawn_again_is_said(job):
    code = """
        class Unseeded(torch.utils.data.Sampler):
            def __init__(self):
                pass
            def __len__(self):
                return 12
            def __iter__(self):
                return iter(random.Random().sample(range(10**6), 12))
        fit(trainer(every(2), at={3: kill}), data=loader(sampler=Unseeded()))
    """
    assert "may repeat some rows" in job.finish(code, retries=1).output
