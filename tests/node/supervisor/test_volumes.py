"""The real supervisor over a stand-in mount, on which every call blocks while a file says so."""

import sys
import tarfile
from dataclasses import replace

import pytest

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.state_store import StateStore
from hostprep.node.supervisor.volume_watch import VolumeWatch
from hostprep.protocol.job_spec import EXIT_GAVE_UP
from tests.node.supervisor.harness import attempts, is_running, wait_for

# Like a hard mount, it lets no signal handler run in the thread that it blocks.
ON_A_MOUNT = """
import os, signal, sys, time
from pathlib import Path
from hostprep.node.jobs import volumes
from hostprep.node.supervisor import outage_guard, volume_watch
from hostprep.node.system.machine import Machine

top = Path(__file__).parent
volumes.SILENT_SECONDS, volume_watch._LOOK_SECONDS, outage_guard._STOP_SECONDS = 0.3, 0.1, 0.3
path_of = Machine.path
Machine.path = lambda self, path: top / "mountinfo" if path.endswith("mountinfo") else path_of(self, path)

def blocking(call):
    def wrapped(path=".", *arguments, **options):
        while str(path).startswith(str(top / "out")) and os.access(top / "dead", os.F_OK):
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            time.sleep(0.05)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
        return call(path, *arguments, **options)
    return wrapped

for name in ("stat", "lstat", "statvfs", "scandir", "listdir"):
    setattr(os, name, blocking(getattr(os, name)))
del sys.argv[:2]
exec(sys.argv[0])
"""
# It has the supervisor itself look into the folder.
ASKS_FOR_LINKS = """
seal(4)
start_worker()
while not Path("../dead").exists():
    time.sleep(0.02)
channel.ask_for_links("link", Path.cwd().parent / "out")
idle()
"""


@pytest.fixture
def start(supervisors, tmp_path):
    table = f"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:50 / {tmp_path}/out rw - nfs4 filer:/out rw\n"
    (tmp_path / "mountinfo").write_text(table)
    (tmp_path / "on_a_mount.py").write_text(ON_A_MOUNT)
    python = [sys.executable, str(tmp_path / "on_a_mount.py")]
    return lambda spec, token="first": supervisors.start(spec, token, python=python)


def test_a_blocked_supervisor_says_why_stops_and_starts_again_without_its_server(start, job, tmp_path):
    spec, dead = job(ASKS_FOR_LINKS, retries=0), tmp_path / "dead"
    run = start(spec)
    wait_for(lambda: attempts(spec) and run.state.checkpoint and (tmp_path / "work/worker-1").exists())
    dead.touch()
    reason = f"the NFS server filer does not answer for {tmp_path}/out"
    assert run.wait_for_phase("waiting").reason == reason
    assert run.stop().state.reason == f"asked to stop, and {reason}; saved at step 4"
    assert not is_running(int((tmp_path / "work/worker-1").read_text()))

    resuming = replace(spec, resume_checkpoints=f"{tmp_path}/out/step_*")
    start(resuming, "with the script's own checkpoints").wait_for_output(reason, 30).stop()
    run = start(spec, "second")
    assert (run.wait_for_phase("waiting", 30).reason, attempts(spec)) == (reason, 1)
    dead.unlink()
    wait_for(lambda: attempts(spec) == 2)
    assert (run.state.phase, run.state.checkpoint) == ("running", f"{tmp_path}/out/checkpoint-4")


@pytest.mark.parametrize("need", ["python", "datasets", "copy_to", "env", "command", "folders"])
def test_every_folder_of_the_job_is_watched(machine, job, need):
    machine.put({"/etc/fstab": "filer:/far /far nfs4\n"})
    named = {"env": {"HF_HOME": "/far/x"}, "command": ["train", "--data=/far/x"]}.get(need, "/far/x")
    spec = job() if need == "folders" else job(**{need: named})
    store = StateStore(spec, Clock())
    watch = VolumeWatch(machine, spec, store)
    if need == "folders":
        assert watch.look() is None
        store.state.output_dir, store.state.folders = spec.output_dir, [named]
    assert watch.look().reason == "/far is not mounted from the NFS server filer"
    assert watch.keeps_from_saving() == (need == "folders")


def test_a_node_that_was_replaced_leaves_the_shared_folder_alone(start, job, tmp_path):
    tarfile.open(tmp_path / "code.tar.gz", "w:gz").close()
    old = job("idle()", code_archive=str(tmp_path / "code.tar.gz"))
    new = replace(old, hosts=["b"], state_dir=str(tmp_path / "state-b"))
    for spec in (old, new):
        start(spec).wait_for_output("idling").stop()
    assert start(old).wait(EXIT_GAVE_UP).state.reason.startswith("a later start has moved the job to b")
    assert attempts(old) == 2
    start(old, "moved back").wait_for_output("idling")
