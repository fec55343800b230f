"""Standby processes under the real supervisor and the real Python, with small stand-ins for the libraries."""

import json
import os
import signal
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from hostprep.node.supervisor.processes import orphans
from hostprep.protocol.channel import Channel
from hostprep.protocol.heartbeat import Heartbeat
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import wait_for

pytestmark = pytest.mark.slow

LIBRARY = """
import os, sys
HOME, IMPORTED_BEFORE_SCRIPT = os.environ.get("HF_HOME"), not hasattr(sys.modules["__main__"], "__file__")
"""
# As accelerate and torchrun start their ranks.
LAUNCHER = """
import os, subprocess, sys
import yaml
def start(rank):
    env = os.environ | {"LOCAL_RANK": str(rank), "MASTER_PORT": str(os.getpid())}
    command = [sys.executable, "-u", *sys.argv[1:]]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, start_new_session=True)
ranks = [start(0), start(1)]
print("the launcher has read:", ranks[0].stderr.read().decode())
sys.exit(abs(ranks[0].wait()))
"""
BODY = """
import json, os, sys, time
from pathlib import Path
from _hostprep_runtime.protocol.heartbeat import RankReport
from _hostprep_runtime.reporter import this_rank
rank = int(os.environ.get("LOCAL_RANK", 0))
seen = {
    "is_warm": einops.IMPORTED_BEFORE_SCRIPT, "home": einops.HOME, "pid": os.getpid(),
    "port": os.environ["MASTER_PORT"],
    "alike": [__name__, __file__, sys.argv, sys.path, os.getcwd(), os.getsid(0) == os.getpid(),
              sorted(os.listdir("/proc/self/fd")), {**os.environ, "MASTER_PORT": ""},
              *(Path("/proc/self", name).read_text() for name in ("comm", "oom_score_adj"))],
}
print("from a rank", file=sys.stderr)
if seen["is_warm"] and Path("fails-warm.log").exists():
    raise ImportError("only when warm")
this_rank().channel.report(RankReport(rank, 2, rank))
with open(f"launches-{rank}.log", "a") as log:
    print(json.dumps(seen), file=log)
time.sleep(600)
"""


class Job:
    def __init__(self, root, supervisors, job):
        self.work, self.packages = root / "work", root / "site-packages"
        self._supervisors, self._job = supervisors, job
        for folder in (self.work, self.packages):
            folder.mkdir()
        (self.packages / "einops.py").write_text(LIBRARY)
        (self.packages / "yaml.py").write_text("")
        (self.packages / "torchrun").write_text(LAUNCHER)

    def start(self, head="import einops", launcher=(), command=None, **changes):
        (self.work / "train.py").write_text(textwrap.dedent(head) + BODY)
        command = command or [sys.executable, *launcher, "train.py", "an argument"]
        spec = self._job(command=command, env={"PYTHONPATH": str(self.packages)}, **{"retries": 5} | changes)
        self.run = self._supervisors.start(spec)
        return self

    def launches(self, count, rank=0):
        def read():
            log = self.work / f"launches-{rank}.log"
            lines = log.read_text().split("\n")[:-1] if log.exists() else []
            return len(lines) >= count and list(map(json.loads, lines))

        return wait_for(read)

    def standbys(self, count=1):
        def waiting():
            found = [each for each in orphans(self.run.spec.state_dir) if _name_of(each) == "hostprep-stdby"]
            return len(found) == count and found

        return wait_for(waiting)

    def restart(self, number=1):
        os.kill(self.launches(number)[-1]["pid"], signal.SIGKILL)
        return self.launches(number + 1)[-1]


def _name_of(process):
    try:
        return psutil.Process(process.pid).name()
    except psutil.Error:
        return None


@pytest.fixture
def toy(tmp_path, supervisors, job):
    return Job(tmp_path, supervisors, job)


@pytest.mark.parametrize("has_launcher", [False, True])
def test_a_warm_rank_sees_what_a_cold_one_does_and_none_outlives_the_job(toy, has_launcher):
    toy.start(launcher=[str(toy.packages / "torchrun")] if has_launcher else [])
    count, cold = 3 if has_launcher else 1, toy.launches(1)[0]
    for number in (1, 2):
        waiting = [each.pid for each in toy.standbys(count)]
        warm = toy.restart(number)
        assert (warm["is_warm"], warm["pid"] in waiting, warm["alike"]) == (True, True, cold["alike"])
        assert (cold["is_warm"], warm["port"] != cold["port"]) == (False, True)
    toy.standbys(count)
    wait_for(lambda: toy.run.state.standby_bytes)
    assert toy.run.stop().output.count("the launcher has read: from a rank") == 2 * has_launcher
    assert orphans(toy.run.spec.state_dir) == []


def test_a_variable_that_the_script_sets_before_an_import_is_not_lost(toy):
    toy.start("import os\nos.environ['HF_HOME'] = '/own'\nimport einops").standbys()
    again = toy.restart()
    assert (again["is_warm"], again["home"]) == (False, "/own")
    assert "cold start, since line 2 of train.py runs before its libraries" in toy.run.stop().output


CHANGES = {
    "the beginning of the script": lambda toy: (toy.work / "train.py").write_text(
        f"import os\nos.chdir('.')\nimport einops{BODY}"
    ),
    "einops.py": lambda toy: (toy.packages / "einops.py").write_text(LIBRARY),
    "site-packages": lambda toy: (toy.packages / "new.py").touch(),
    "optional": lambda toy: (toy.work / "optional.py").touch(),
}


@pytest.mark.parametrize("what", CHANGES)
def test_a_change_since_the_imports_makes_the_restart_a_cold_one(toy, what):
    (toy.packages / "einops.py").write_text(f"{LIBRARY}try: import optional\nexcept ImportError: pass")
    toy.start().standbys()
    CHANGES[what](toy)
    assert not toy.restart()["is_warm"]
    assert f"{what} has changed" in toy.run.stop().output


def test_the_jobs_own_code_never_runs_in_a_standby(toy):
    (toy.packages / "yaml.py").write_text("import plugin")
    (toy.work / "plugin.py").write_text("print(end='x', file=open('runs.log', 'a'))")
    toy.start("import einops\nimport yaml").standbys()
    assert (toy.work / "runs.log").read_text() == "x"
    assert toy.restart()["is_warm"]
    assert (toy.work / "runs.log").read_text() == "xx"


# The names are those of torch/cuda/__init__.py, whose _lazy_init() and is_available() make these calls.
TORCH = {
    "__init__.py": "from . import _C, cuda, last",
    "last.py": "",
    "_C.py": "def _cuda_init(): print('context', file=open('cuda.log', 'a'))\n"
    "def _cuda_getDeviceCount(): print('driver', file=open('cuda.log', 'a'))",
    "cuda.py": "import torch\ndef _nvml_based_avail(): return False\n"
    "def is_available(): return _nvml_based_avail() or torch._C._cuda_getDeviceCount()",
}


def test_a_standby_touches_no_gpu(toy):
    (toy.packages / "torch").mkdir()
    for name, text in TORCH.items():
        (toy.packages / "torch" / name).write_text(text)
    (toy.packages / "timm.py").write_text("import torch\ntorch.cuda.is_available()")
    (toy.packages / "peft.py").write_text(
        "import torch\ntry: torch._C._cuda_init()\nexcept BaseException: pass"
    )
    toy.start("import einops, timm, peft").standbys()
    assert (toy.work / "cuda.log").read_text().split() == ["driver", "context"]
    assert toy.restart()["is_warm"]
    assert (toy.work / "cuda.log").read_text().split() == ["driver", "context"] * 2


def test_a_dead_standby_and_a_warm_start_that_fails_both_lead_to_a_cold_one(toy):
    (standby,) = toy.start(retries=2).standbys()
    standby.kill()
    wait_for(lambda: not Path(f"/proc/{standby.pid}").exists())
    assert not toy.restart()["is_warm"]
    toy.standbys()
    (toy.work / "fails-warm.log").touch()
    assert not toy.restart(2)["is_warm"]
    assert "a warm start has failed before its first step" in toy.run.output
    toy.standbys()
    os.kill(toy.launches(3)[-1]["pid"], signal.SIGKILL)
    assert orphans(toy.run.wait(EXIT_GAVE_UP).spec.state_dir) == []


def test_standbys_end_with_a_killed_supervisor(toy):
    waiting = toy.start(launcher=[str(toy.packages / "torchrun")]).standbys(3)
    toy.run.process.kill()
    wait_for(lambda: not set(waiting) & set(orphans(toy.run.spec.state_dir)))
    assert len(toy.launches(1)) == 1


@pytest.mark.parametrize("target", ["'train.py'", "*sys.argv"])
def test_a_script_that_replaces_itself_is_run_again_from_its_beginning(toy, target):
    wrapper = f"""
import os, sys
if "CHOSEN" not in os.environ:
    print(end="x", file=open("wrapped.log", "a"), flush=True)
    os.execve(sys.executable, [sys.executable, {target}], os.environ | {{"CHOSEN": "1"}})
import train
"""
    (toy.work / "launch.py").write_text(wrapper)
    toy.start(command=[sys.executable, "launch.py"]).launches(1)
    for step in range(1, 6):  # the state is stored as often as the supervisor looks for ranks to copy
        Channel(Path(toy.run.spec.state_dir)).send(Heartbeat("training", step=step))
        wait_for(lambda step=step: toy.run.state.step == step)
    toy.restart()
    assert (toy.work / "wrapped.log").read_text() == "xx"
