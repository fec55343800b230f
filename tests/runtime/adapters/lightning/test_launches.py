"""Who starts the ranks, and under which strategy. Each launch here imports Lightning anew."""

import subprocess

import pytest

from tests.runtime.adapters.lightning.conftest import INTERPRETER
from tests.runtime.runs import resumed_steps

pytestmark = [pytest.mark.training, pytest.mark.full]


def require(statement):
    if subprocess.run([INTERPRETER, "-c", statement], capture_output=True).returncode:
        pytest.skip(f"the job's Python cannot `{statement}`")


def as_launched(job, ranks, on_each_node):
    """What a launcher tells the first rank."""
    names = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": on_each_node}
    return job.spec().env | {name: str(value) for name, value in names.items()}


@pytest.mark.parametrize(
    ("settings", "launch", "told"),
    [
        ("devices=1", (2, 2), "2 process(es) on each of 1 node(s), but the script's Trainer has devices=1"),
        ("devices=2, num_nodes=3", (4, 2), "has devices=2 and num_nodes=3"),
        ("strategy='ddp_spawn'", (2, 2), "spawns its own ranks"),
    ],
)
def test_a_trainer_that_disagrees_with_the_launch_is_refused(job, settings, launch, told):
    job.start(f"fit(trainer({settings}))", env=as_launched(job, *launch))

    assert (job.state.phase, job.steps) == ("failed", [])
    assert told in job.state.reason


def test_deepspeed_in_the_job_file_is_refused(job):
    job.start("fit(trainer())", env=job.spec().env | {"ACCELERATE_USE_DEEPSPEED": "true"})

    assert "takes that only from the Trainer's `strategy`" in job.state.reason


@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts(job, alone, strategy):
    code = """
        if __name__ == "__main__":
            model = fit(trainer(every(2), at={{3: kill}}, devices=2, strategy={!r}))
    """
    job.finish(code.format(strategy), retries=1, command=[INTERPRETER, "train.py"])

    assert job.output.count("Lightning runs 2 ranks") == 2
    assert resumed_steps(job) == [2]
    assert job.steps[-4:] == (undisturbed := alone(code.format("ddp_fork"))).steps[-4:]
    assert job.weights == undisturbed.weights


# Lightning allows these only on GPUs. The subclasses lift that, and change nothing about saving or loading.
SHARDED = {
    "deepspeed": """
        from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
        class OnCpu(DeepSpeedStrategy):
            setup_environment = DDPStrategy.setup_environment
            def setup_distributed(self):
                self.set_world_ranks()
                self._init_deepspeed_distributed()
            def _setup_model_and_optimizer(self, model, optimizer, scheduler=None):
                import deepspeed
                self.config |= {"train_micro_batch_size_per_gpu": 2}
                parts = {"model": model, "optimizer": optimizer, "lr_scheduler": scheduler}
                return deepspeed.initialize(**parts, config=self.config)[:2]
        strategy = OnCpu(stage=2, reduce_bucket_size=100, allgather_bucket_size=100, overlap_comm=False)
        model = Net(0.01, by_step)
    """,
    "fsdp": """
        from torch.distributed.fsdp import fully_shard
        class Sharded(Net):
            def configure_model(self):
                fully_shard(self.net, mesh=self.device_mesh["data_parallel"])
        strategy, model = pl.strategies.ModelParallelStrategy(2, 1), Sharded(0.01, by_step)
    """,
}
TRAIN_SHARDED = """
        class Losses(pl.Callback):
            def on_train_batch_end(self, trainer, module, outputs, *_):
                if trainer.is_global_zero:
                    note(loss=float(outputs["loss"]), step=trainer.global_step)
        trainer(Losses(), every(2), strategy=strategy, at={3: kill}).fit(model, loader())
"""


@pytest.mark.parametrize("name", SHARDED)
def test_a_strategy_that_shards(job, name):
    if name == "fsdp":
        require("from torch.distributed.fsdp import fully_shard")
    launch = job.on_ranks(2)
    job.finish(SHARDED[name] + TRAIN_SHARDED, retries=1, **launch)
    assert resumed_steps(job) == [2]
    assert (job.out / "checkpoint-6/model.ckpt").is_dir()
    resumed, steps = job.noted(), job.steps[-4:]

    job.finish(from_step=0, **launch)
    assert (job.trained(), job.steps[-4:], job.noted()) == (list(range(1, 7)), steps, resumed)


def test_lightning_cli(job, alone):
    require("import jsonargparse, docstring_parser, typeshed_client")
    code = """
        from lightning.pytorch.cli import LightningCLI
        class Model(Net):
            def __init__(self, lr: float = 0.1, kind: str = "AdamW"):
                super().__init__(lr, kind=kind)
        class Data(pl.LightningDataModule):
            def train_dataloader(self):
                return loader()
        defaults = {"callbacks": [Steps("a", {8: kill})], "default_root_dir": str(OUT)}
        words = "fit --seed_everything 0 --model.lr 0.01 --trainer.max_epochs 2 --trainer.logger false"
        note(weights=digest(LightningCLI(Model, Data, trainer_defaults=defaults, args=words.split()).model))
    """
    job.finish(code, retries=1)

    assert resumed_steps(job) == [6]
    assert job.noted() == alone(code).noted()
