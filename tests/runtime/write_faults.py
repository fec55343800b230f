"""Runs SCRIPT ARGS... so that each write in the background begins only once the weights have changed.

With $KILL_IN_WRITE=STEP, the first rank dies once, with a file of that save half written; with
$KILL_AFTER_SEAL=STEP, once that save is sealed. With $AWAIT_STANDBY it first waits until the
standby processes are ready.
"""

import os
import runpy
import signal
import sys
import time
from pathlib import Path

import psutil
from _hostprep_runtime.background.writes import Writes
from _hostprep_runtime.checkpoints.finalizer import Finalizer
from _hostprep_runtime.reporter import this_rank

STATE_DIR = os.environ["HOSTPREP_STATE_DIR"]


def standbys():
    found = (
        each for each in psutil.process_iter(["name", "environ"]) if each.info["name"] == "hostprep-stdby"
    )
    return [each for each in found if (each.info["environ"] or {}).get("HOSTPREP_STATE_DIR") == STATE_DIR]


def strikes(name, step):
    mark = Path(STATE_DIR, "struck")
    if os.environ.get(name) != str(step) or not this_rank().is_first_on_node or mark.exists():
        return False
    mark.touch()
    return True


def die():
    while "AWAIT_STANDBY" in os.environ and len(standbys()) <= int(os.environ["HOSTPREP_PROCESSES"]):
        time.sleep(0.1)
    gpu_files = [os.path.realpath(at) for each in standbys() for at in Path(f"/proc/{each.pid}/fd").iterdir()]
    print("standbys have started CUDA:", "/dev/nvidia-uvm" in gpu_files, flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def submit(writes, path, task, buffer=None, original=Writes.submit):
    heartbeat, step = this_rank().heartbeat, writes._step

    def late():
        while heartbeat.step <= step == writes._step:  # Lightning begins a save before the step has ended
            time.sleep(0.01)
        task()
        print(f"wrote {path.name} of step {step} after the next step\n", end="", flush=True)
        if strikes("KILL_IN_WRITE", step):
            if "checkpoint-" in str(path):  # Lightning's own file appears whole or not at all
                os.truncate(path, path.stat().st_size // 2)
            die()

    original(writes, path, late, buffer)


def note_sealed(finalizer, step, size, original=Finalizer._note_sealed):
    original(finalizer, step, size)
    if strikes("KILL_AFTER_SEAL", step):
        die()


def run():
    Writes.submit, Finalizer._note_sealed = submit, note_sealed
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
