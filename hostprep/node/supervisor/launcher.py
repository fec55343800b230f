"""What starts the job's processes for an attempt, and finds, signals and kills them."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Iterable
from typing import Protocol

import psutil

from hostprep.errors import HostprepError
from hostprep.node.supervisor import container, devices, hangs, processes, toolchain, workspace
from hostprep.node.supervisor.output import Relay, say
from hostprep.node.supervisor.standby import StandbyRanks
from hostprep.node.system.machine import Machine
from hostprep.protocol.channel import Channel
from hostprep.protocol.job_spec import JobSpec
from hostprep.runtime.pinning import Topology
from hostprep.runtime.startup import TOPOLOGY_VARIABLE

_MORTAL = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execvp(sys.argv[1], sys.argv[1:])"


class Launcher(Protocol):
    """It has one launch at a time. Both sweeps return the processes that would not die."""

    is_warm: bool  # the last launch

    def start(self, spec: JobSpec, gpus: list[devices.Gpu], secrets: dict[str, str]) -> Relay: ...
    def keep_standby(self, ranks: Collection[int]) -> int: ...  # returns the bytes that it takes
    def dismiss_standby(self) -> None: ...
    def status(self) -> int | None: ...  # the command's; negative for a signal
    def pids(self) -> set[int]: ...  # the command's and its descendants'
    def running(self, pids: Iterable[int]) -> set[int]: ...
    def has_processes(self) -> bool: ...
    def stacks(self, channel: Channel) -> Iterable[str]: ...
    def terminate(self) -> None: ...  # SIGTERM to the command; once that has ended, to what it left
    def kill(self, pids: Iterable[int]) -> None: ...
    def sweep(self) -> set[int]: ...
    def sweep_orphans(self) -> set[int]: ...  # of an earlier supervisor


class ColdLauncher:
    """Starts the command anew each time, as a process or in a container."""

    is_warm = False

    def __init__(self, spec: JobSpec, dies_with_supervisor: bool = False) -> None:
        self._spec = spec
        self._prefix = [sys.executable, "-I", "-c", _MORTAL] if dies_with_supervisor else []
        self._topology: Topology | None = None  # kept, since NVML takes seconds to start

    def suited_to_node(
        self, machine: Machine, spec: JobSpec, gpus: list[devices.Gpu], env: dict[str, str]
    ) -> dict[str, str]:
        """The variables that only the node can work out."""
        added, pinned = {}, None
        if spec.pin and gpus and (pinned := self._topology or devices.topology(machine)):
            self._topology, added[TOPOLOGY_VARIABLE] = pinned, json.dumps(pinned)
            say(f"the GPUs' NUMA nodes are {', '.join(card['node'] or '?' for card in pinned['cards'])}")
        # torchrun would give each rank one thread.
        if spec.offloads_optimizer and "OMP_NUM_THREADS" not in env:
            threads = devices.cores_per_rank(machine, gpus, int(spec.env["HOSTPREP_PROCESSES"]), pinned)
            added["OMP_NUM_THREADS"] = str(threads)
            say(f"the optimizer runs on the CPU, so OMP_NUM_THREADS is {threads}")
        if gpus and (home := toolchain.cuda_home(machine, spec, env)):
            added["CUDA_HOME"] = home
        return added

    def start(self, spec: JobSpec, gpus: list[devices.Gpu], secrets: dict[str, str]) -> Relay:
        command, machine = spec.command, Machine()
        env = workspace.environment(spec, secrets)
        env |= self.suited_to_node(machine, spec, gpus, env)
        if spec.image is not None:
            command, env = container.command(spec, env, machine)
        processes.become_subreaper()
        self._has_signalled = False
        self._child = self._spawn(command, env, spec)
        assert self._child.stdout is not None
        return Relay(self._child.stdout, secrets.values())

    def keep_standby(self, ranks: Collection[int]) -> int:
        return 0

    def dismiss_standby(self) -> None:
        return None

    def _spawn(self, command: list[str], env: dict[str, str], spec: JobSpec) -> subprocess.Popen[bytes]:
        self._earlier = set(psutil.Process().children(recursive=True))
        try:
            return subprocess.Popen(
                [*self._prefix, *command],
                cwd=spec.workdir,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # a Ctrl-C must reach only the supervisor
            )
        except OSError as error:
            raise HostprepError(
                f"cannot run {error.filename or command[0]}: {error.strerror}",
                "Check the job's command, and that its user may run it.",
            ) from error

    def status(self) -> int | None:
        return self._child.poll()

    def pids(self) -> set[int]:
        self._reap()
        return {self._child.pid, *(process.pid for process in self._descendants())}

    def running(self, pids: Iterable[int]) -> set[int]:
        return {process.pid for process in processes.with_ids(pids)}

    def has_processes(self) -> bool:
        return bool(self._alive())

    def stacks(self, channel: Channel) -> Iterable[str]:
        return hangs.stacks(channel, self._alive())

    def terminate(self) -> None:
        if self._child.returncode is None:
            self._has_signalled = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, signal.SIGTERM)
            return
        for process in self._alive():
            with contextlib.suppress(ProcessLookupError):
                # A shell dies at once, while the program that it started may still be saving.
                if not (self._has_signalled and os.getpgid(process.pid) == self._child.pid):
                    processes.send([process], signal.SIGTERM)

    def kill(self, pids: Iterable[int]) -> None:
        processes.send(processes.with_ids(pids), signal.SIGKILL)

    def sweep(self) -> set[int]:
        survivors = processes.kill_all(self._alive)
        container.remove(self._spec)
        self._reap()
        return survivors

    def sweep_orphans(self) -> set[int]:
        if left := processes.orphans(self._spec.state_dir):
            say(f"killing {len(left)} process(es) that an earlier supervisor left behind")
        survivors = processes.kill_all(lambda: processes.orphans(self._spec.state_dir)) if left else set()
        container.remove(self._spec)
        return survivors

    def _reap(self) -> None:
        """Collect the adopted processes that have exited."""
        for child in set(psutil.Process().children()) - self._others():
            if child.pid != self._child.pid:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(child.pid, os.WNOHANG)

    def _descendants(self) -> list[psutil.Process]:
        return processes.running(set(psutil.Process().children(recursive=True)) - self._others())

    def _others(self) -> set[psutil.Process]:
        """Descendants that are not this attempt's."""
        return self._earlier

    def _alive(self) -> list[psutil.Process]:
        contained = processes.orphans(self._spec.state_dir) if self._spec.image else []
        return list({*self._descendants(), *contained})


class StandbyLauncher(ColdLauncher):
    """Hands the command to processes that have been waiting for it, where it can."""

    def __init__(self, spec: JobSpec) -> None:
        super().__init__(spec)
        self._standby = StandbyRanks(spec)

    def keep_standby(self, ranks: Collection[int]) -> int:
        self._standby.keep(self._child.pid, ranks)
        return self._standby.size()

    def dismiss_standby(self) -> None:
        self._standby.dismiss()

    def sweep_orphans(self) -> set[int]:
        self.dismiss_standby()
        return super().sweep_orphans()

    def _spawn(self, command: list[str], env: dict[str, str], spec: JobSpec) -> subprocess.Popen[bytes]:
        self._earlier = set(psutil.Process().children(recursive=True)) - set(self._standby.processes())
        taken = self._standby.take(command, env)
        self.is_warm = taken is not None
        return taken or super()._spawn(command, env, spec)

    def _others(self) -> set[psutil.Process]:
        return {*self._earlier, *self._standby.processes()}


def launcher_for(spec: JobSpec) -> Launcher:
    return (
        StandbyLauncher(spec) if spec.standby and spec.runtime and spec.image is None else ColdLauncher(spec)
    )
