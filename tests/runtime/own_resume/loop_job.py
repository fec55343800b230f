"""A job file around one of the loops, or around a test's own script, under the real supervisor."""

import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path

from hostprep.jobs.file.schema import Job, JobFile
from hostprep.jobs.launch.spec import Placement, job_spec
from hostprep.protocol.checkpoint_folder import steps_in
from hostprep.protocol.job_spec import EXIT_GAVE_UP, Start
from hostprep.protocol.resume_pattern import STORE
from tests.runtime.own_resume.loops import KINDS


class LoopJob:
    def __init__(
        self, root, supervisors, kind="plain", processes=1, python=sys.executable, node=None, **settings
    ):
        self.root, self.work, self._supervisors, self._python, self._node = (
            root,
            root / "work",
            supervisors,
            python,
            node,
        )
        self.out = self.work / "out"
        self.store = self.work / STORE / "out.demo"
        self.work.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(__file__).with_name("loops.py"), self.work / "train.py")
        # One process needs no launcher, which would take as long as the loop.
        entry = {"script": "train.py", "launcher": "torchrun"}
        self.settings = {
            "name": "demo",
            **(entry if processes > 1 or node is not None else {"command": [python, "train.py"]}),
            "args": ["--kind", kind],
            "processes": processes,
            "resume": {"checkpoints": KINDS[kind][1], "args": ["--resume_from", "{checkpoint}"]},
            "retries": 0,
            "repairs": 0,
            "ignore_checks": "all",
        } | settings

    def spec(self, **changes):
        placement = Placement(
            hosts=["a"] if self._node is None else ["a", "b"],
            rank=self._node or 0,
            main_address="127.0.0.1",
            gpus=[],
            python=self._python,
            workdir=str(self.work),
            output_dir=str(self.root / "runs/demo"),
            state_dir=str(self.root / "state"),
            peer_key_file=str(self.root.parent / "peer.key"),
        )
        return job_spec(
            Job(JobFile(**self.settings | changes), self.root / "job.yaml", None, None), placement
        )

    def launch(self, from_step=None, accept=False, replacements=(), start_id=None, **changes):
        token = Start(start_id or str(time.time_ns()), from_step, True, accept).token
        spec = replace(self.spec(**changes), replacements=list(replacements))
        self.run = self._supervisors.start(spec, token)
        return self.run

    def ended(self, phase, cause=""):
        assert self.run.process.wait(600) in (0, EXIT_GAVE_UP), self.run.output
        self.state, self.output = self.run.state, self.run.output
        assert (self.state.phase, self.state.cause) == (phase, cause), self.output
        return self

    def finish(self, **options):
        self.launch(**options)
        return self.ended("finished")

    def fail(self, cause, **options):
        self.launch(**options)
        return self.ended("failed", cause)

    @property
    def starts(self):
        return [int(step) for step in re.findall(r"going on from step (\d+)", self.output)]

    @property
    def weights(self):
        return re.findall(r"weights sha256: (\w+)", self.output)[-1]

    @property
    def sealed(self):
        return steps_in(self.store)


def kill_during_saves(root, supervisors, kind, processes, python=sys.executable):
    """In the first save and in two later ones. One retry is enough, since each new checkpoint refills it."""
    calm = LoopJob(root / "calm", supervisors, kind, processes, python).finish()
    job = LoopJob(
        root / "job", supervisors, kind, processes, python, env={"KILL_IN_SAVE": "4,8,16"}, retries=1
    )
    job.finish()
    assert (job.weights, job.starts) == (calm.weights, [0, 0, 4, 12]), job.output
    assert (job.state.step, job.sealed[-1], job.state.resume) == (16, 16, "option")
    assert "WARNING" not in "".join(re.findall(r"hostprep: .*", job.output))
