"""A job whose script a test writes and rewrites, under the real supervisor."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import textwrap
import uuid
from pathlib import Path

from hostprep.protocol import manifest
from hostprep.protocol.job_spec import EXIT_GAVE_UP, JobSpec, Start
from tests.runtime.runs import make_spec

HERE = Path(__file__).parent
PRELUDE = "import json, os, random, shutil, signal, sys, torch\nfrom pathlib import Path\nfrom toy import *\n"


@contextlib.contextmanager
def warm_server(*modules):
    address = uuid.uuid4().hex
    command = [sys.executable, "-u", HERE / "warm_python.py", "serve", address, *modules]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        assert b"ready\n" in server.stdout
        yield address
        server.kill()


class ToyJob:
    def __init__(self, root, supervisors, warm, interpreter=sys.executable, **fields):
        """`interpreter` is the one that serves at `warm`."""
        self.interpreter = interpreter
        self.root, self.work, self.out = root, root / "work", root / "runs/demo"
        self.python = f"{sys.executable} -I -S {HERE / 'warm_python.py'} {warm}"
        self.fields = fields
        self._supervisors = supervisors
        self.work.mkdir(parents=True, exist_ok=True)
        shutil.copy(HERE / "toy.py", self.work)

    def spec(self, **changes):
        fields = {
            "name": "demo",
            "command": [*self.python.split(), "train.py"],
            "env": {"HOSTPREP_OUTPUT_DIR": str(self.out)},
            "python": self.interpreter,
            "workdir": str(self.work),
            "output_dir": str(self.out),
            "state_dir": str(self.root / "state"),
            "files": {},
            "hosts": ["a"],
            "retries": 0,
            "stop_timeout": 60,
            "repairs": 0,
            "pin": False,
            "diverged_after": None,
            "ignore_checks": ["all"],
        }
        return JobSpec(**fields | self.fields | changes)

    def on_ranks(self, processes, deepspeed=None, launcher="torchrun", **settings):
        """The changes to its description for a real launcher."""
        spec = make_spec(
            self.root,
            deepspeed,
            processes=processes,
            output=self.out,
            launcher=launcher,
            python=self.interpreter,
            script="train.py",
            args=[],
            **settings,
        )
        # The presets size these by a transformers model's configuration.
        sizes = r'("(?:reduce_bucket|stage3_p)\w+": )"auto"'
        files = {name: re.sub(sizes, r"\g<1>10", text) for name, text in spec.files.items()}
        return {"command": spec.command, "env": spec.env, "files": files}

    def start(self, code=None, from_step=None, accept=False, **changes):
        """Returns once the job has finished or failed. `steps` are then those of this start."""
        if code is not None:
            (self.work / "train.py").write_text(PRELUDE + textwrap.dedent(code))
        for name in ("steps.log", "weights.log"):
            (self.work / name).write_text("")
        run = self._supervisors.start(
            self.spec(**changes), Start(uuid.uuid4().hex, from_step, True, accept).token
        )
        assert run.process.wait(300) in (0, EXIT_GAVE_UP), run.output
        self.state, self.output = run.state, run.output
        self.steps = self._lines("steps.log")
        self.weights = dict(self._lines("weights.log"))
        return self

    def finish(self, code=None, **options):
        assert self.start(code, **options).state.phase == "finished", self.output
        return self

    def fail(self, cause, code=None, **options):
        assert (self.start(code, **options).state.phase, self.state.cause) == ("failed", cause), self.output
        return self

    def refuse(self, cause, code=None, **options):
        """Before a step, and with every sealed checkpoint whole."""
        places = [self.root, *filter(None, [(self.fields | options).get("copy_to")])]
        before = sealed_under(*places)
        assert self.fail(cause, code, **options).steps == []
        assert sealed_under(*places) >= before
        return self.state.reason

    def trained(self, tag="a"):
        return [step["step"] for step in self.steps if step["tag"] == tag]

    def lose_the_machine(self):
        """All but the job's code and its copies."""
        for folder in (self.root / "state", self.out, *filter(Path.is_dir, self.work.iterdir())):
            shutil.rmtree(folder, ignore_errors=True)

    def _lines(self, name):
        return [json.loads(line) for line in (self.work / name).read_text().splitlines()]


def rows_seen(job, last=1000):
    return [row for step in job.steps if step["step"] <= last for row in step["rows"]]


def sealed_under(*roots):
    """The ids of the saves that are whole, and not set aside."""
    found = set()
    for path in (at for root in roots for at in Path(root).rglob(manifest.FILE_NAME)):
        sealed = manifest.read_manifest(path.parent)
        is_whole = not any(manifest.damage(path.parent, name, file) for name, file in sealed.files.items())
        if is_whole and "_set_aside" not in path.parts:
            found.add((sealed.save_id, "copy" in path.parts))
    return found
