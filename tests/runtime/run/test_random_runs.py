"""A toy run goes through random launches, kills, edits, stages and copies.

The expected weights come from plain torch, which takes each step under the settings in force for it.
"""

import itertools
import json
import random
from dataclasses import asdict, dataclass, replace

import pytest

from hostprep.protocol.manifest import FILE_NAME, read_manifest
from tests.runtime.runs import slow

pytestmark = pytest.mark.training

SCRIPT = """
class KillInSave(TrainerCallback):
    def on_save(self, args, state, control, **_):
        if [number, state.global_step, "save"] == plan["kill"] and once(plan["id"]):
            kill()

plan, model = json.loads(Path("plan.log").read_text()), None
if plan["empties"]:
    shutil.rmtree(OUT, ignore_errors=True)
for number, (folder, stage) in enumerate(plan["stages"]):
    at = {{}}
    if plan["kill"][::2] == [number, "step"]:
        at[plan["kill"][1]] = kill
    rows = range(stage.pop("first_row"), 100)[:23]
    model = train(
        folder or OUT, tag=f"{{number}}:{{plan['id']}}", model=model if plan["chained"] else Line(number),
        rows=rows, at=at, more={{"callbacks": [KillInSave()]}}, save_steps=plan["save_steps"],
        save_total_limit=2, logging_steps={}, **stage,
    )
"""
LAYOUTS = [[""], ["", ""], ["a/checkpoints", "b/checkpoints"], ["", "own", ""]]


@dataclass(frozen=True)
class Settings:
    learning_rate: float = 0.01
    batch: int = 2
    first_row: int = 0
    max_steps: int = 9


def replay(model, history):
    import torch

    from tests.runtime.toy import rows_of

    optimizer, epoch, done = torch.optim.AdamW(model.parameters(), weight_decay=0), 0, 0
    for step, settings in enumerate(history):
        order = torch.randperm(23, generator=torch.Generator().manual_seed(42 + epoch)).tolist()
        rows = rows_of(settings.first_row + index for index in order[done : done + settings.batch])
        epoch, done = (epoch + 1, 0) if done + settings.batch >= 23 else (epoch, done + settings.batch)
        optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 - step / settings.max_steps)
        model(**torch.utils.data.default_collate(rows))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [value for weight in model.parameters() for value in weight.flatten().tolist()]


class Experiment:
    def __init__(self, job, chance, copy_folder):
        self.job, self.chance = job, chance
        self.folders = chance.choice(LAYOUTS)
        self.settings = [Settings() for _ in self.folders]
        self.histories = [[] for _ in self.folders]  # the settings of each step that a checkpoint holds
        self.plan = {"chained": chance.random() < 0.5, "empties": chance.random() < 0.3}
        self.ids = itertools.count()
        self.copy_folder = copy_folder
        job.fields = {"copy_to": str(copy_folder)}

    def sealed_steps(self, number, with_copies=True):
        folder = self.folders[number]
        places = [self.job.work / folder if folder else self.job.out]
        if with_copies:
            places.append(self.copy_folder / "demo" / (f"_workdir/{folder}" if folder else ""))
        patterns = (f"*checkpoint-*/{FILE_NAME}", f"_stages/*/*/{FILE_NAME}")
        found = [read_manifest(path.parent) for at in places for each in patterns for path in at.glob(each)]
        call = self.folders[: number + 1].count(folder)
        return sorted({each.step for each in found if each.train_call == call})

    @property
    def current(self):
        """The first stage with steps to go, or the last."""
        stages = zip(self.histories, self.settings, strict=True)
        unfinished = [
            at for at, (history, settings) in enumerate(stages) if len(history) < settings.max_steps
        ]
        return unfinished[0] if unfinished else len(self.folders) - 1

    def edit(self):
        number, choice = self.current, self.chance.choice
        edit = choice(
            [{"learning_rate": choice([0.003, 0.03])}, {"batch": choice([1, 3, 5])}, {"first_row": 40}, {}]
        )
        if not edit or len(self.histories[number]) == self.settings[number].max_steps:
            edit["max_steps"] = self.settings[number].max_steps + 3
        self.settings[number] = replace(self.settings[number], **edit)

    def lose_the_machine(self):
        self.job.lose_the_machine()
        self.forget_unsaved()

    def forget_unsaved(self):
        for number, history in enumerate(self.histories):
            newest = max(self.sealed_steps(number), default=0)
            self.histories[number] = (history + [self.settings[number]] * newest)[:newest]

    def launch(self, may_kill=True, **way):
        chance, number = self.chance, self.current
        history, wanted = self.histories[number], self.settings[number]
        kill = [number, len(history) + chance.randint(1, 6), chance.choice(["step", "save"])]
        stages = [(folder, asdict(each)) for folder, each in zip(self.folders, self.settings, strict=True)]
        plan = {"id": f"launch-{next(self.ids)}", "stages": stages, "save_steps": chance.randint(1, 3)}
        (self.job.work / "plan.log").write_text(
            json.dumps(self.plan | plan | {"kill": kill if may_kill else []})
        )
        script = SCRIPT.format(chance.randint(1, 100))
        if history and replace(history[-1], max_steps=wanted.max_steps) != wanted and not way:
            self.job.refuse("settings-changed", script)
            return
        if (step := way.get("from_step")) is not None:
            self.histories = [
                each[: step if at == number else None] if step else []
                for at, each in enumerate(self.histories)
            ]
        state = self.job.start(script, retries=chance.choice([0, 0, 1]), **way).state
        assert state.phase == "finished" or (may_kill and state.cause == "killed"), self.job.output
        self.forget_unsaved()
        if state.phase == "finished":
            self.check_weights()

    def check_weights(self):
        from tests.runtime.toy import Line

        found, model = {tag.partition(":")[0]: each for tag, each in self.job.weights.items()}, None
        for number, history in enumerate(self.histories):
            assert (len(history), history[-1]) == (self.settings[number].max_steps, self.settings[number])
            model = (
                model if model and self.plan["chained"] else Line(number if not self.plan["chained"] else 0)
            )
            assert found[str(number)] == pytest.approx(replay(model, history), abs=1e-5), self.job.output


@pytest.mark.parametrize("seed", [seed if seed in (20, 24) else slow(seed) for seed in range(30)])
def test_it_ends_with_the_weights_for_the_settings_in_force_or_refuses_and_loses_nothing(
    toy, seed, copy_folder
):
    chance = random.Random(seed)
    experiment = Experiment(toy, chance, copy_folder)
    experiment.launch()
    for _ in range(8):
        if chance.random() < 0.5:
            experiment.edit()
        ways = [{}, {}, {}, {"accept": True}, {"accept": True}]
        if chance.random() < 0.2:
            experiment.lose_the_machine()
        elif steps := experiment.sealed_steps(experiment.current, with_copies=False):
            ways.append({"from_step": chance.choice([0, *steps[:-1]])})
        experiment.launch(**chance.choice(ways))
    experiment.launch(may_kill=False, accept=True)
