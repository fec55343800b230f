"""The next attempt's launcher and ranks, started ahead as copies of this attempt's."""

import contextlib
import itertools
import operator
import os
import subprocess
from collections.abc import Collection
from dataclasses import dataclass

import psutil

from hostprep.node.supervisor import processes, workspace
from hostprep.node.supervisor.output import say
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.variables import STANDBY_VARIABLE
from hostprep.runtime import host_memory
from hostprep.runtime.launchers import is_a_launcher
from hostprep.runtime.standby.handover import OF_ONE_LAUNCH, Rank, Standby, changed, changes, parsed


@dataclass(frozen=True)
class _Template:
    """What a command turned into. A set-up or a shell may have replaced itself with a Python."""

    command: list[str]
    env: dict[str, str]
    argv: list[str]
    process_env: dict[str, str]
    folder: str
    ranks: list[Rank] | None  # None if that Python is a rank itself

    def argv_for(self, command: list[str]) -> list[str] | None:
        """`resume.args` differ from one launch to the next."""
        same = len(list(itertools.takewhile(bool, map(operator.eq, self.command, command))))
        old, new, kept = self.command[same:], command[same:], len(self.argv) - len(self.command) + same
        is_expanded = any("${" in word for word in new)
        return None if kept < 0 or self.argv[kept:] != old or is_expanded else [*self.argv[:kept], *new]


class StandbyRanks:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._template: _Template | None = None
        self._standby: Standby | None = None
        self._is_due = False  # once in an attempt
        self._ranks_seen: set[int] = set()

    def take(self, command: list[str], env: dict[str, str]) -> subprocess.Popen[bytes] | None:
        """At each launch. The process that has become this command, if one was waiting for it."""
        standby, template = self._standby, self._template
        self._launched, self._is_due, self._ranks_seen = (command, env), True, set()
        if standby and template and (argv := template.argv_for(command)):
            differences = changes(template.env, env)
            is_alike = differences.keys() <= OF_ONE_LAUNCH and self._is_a_plain_launch(template)
            if is_alike and standby.go(argv, changed(template.process_env, differences), template.folder, {}):
                self._standby = None
                return standby.process
        self.dismiss()
        self._template = None
        return None

    def keep(self, launched: int, ranks: Collection[int]) -> None:
        """Call it now and then, with the command's process and the ranks that have taken a step."""
        if self._standby and (self._standby.process.poll() is not None or host_memory.is_short()):
            self.dismiss()
        # At the second look, by when all ranks have reported.
        is_settled, self._ranks_seen = bool(ranks) and set(ranks) == self._ranks_seen, set(ranks)
        if self._is_due and is_settled:
            self._is_due = False
            with contextlib.suppress(OSError, psutil.Error):
                self._template = self._template or self._observe(psutil.Process(launched), ranks)
                if self._template and self._is_a_plain_launch(self._template):
                    self._start(self._template)

    def processes(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._standby and self._standby.process.returncode is None:
                root = psutil.Process(self._standby.process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def size(self) -> int:
        """Of the memory that is theirs alone."""
        size = 0
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                size += (memory := process.memory_info()).rss - memory.shared
        return size

    def dismiss(self) -> None:
        if standby := self._standby:
            standby.close()
            processes.kill_all(lambda: processes.running(self.processes()))
            standby.process.poll()
            if standby.process.stdout:
                standby.process.stdout.close()
        self._standby = None

    def _observe(self, root: psutil.Process, ranks: Collection[int]) -> _Template | None:
        env, children = _environment(root), [child for child in root.children() if child.pid in ranks]
        copies = [
            Rank(
                argv=child.cmdline(),
                env=changes(env, _environment(child)),
                has_session=os.getsid(child.pid) == child.pid,
            )
            for child in children
        ]
        is_rank = root.pid in ranks
        is_launcher = not is_rank and is_a_launcher(root.cmdline()) and len(children) == len(ranks)
        commands = [root.cmdline(), *(each["argv"] for each in copies)]
        if not (is_rank or is_launcher) or not all(map(parsed, commands)):
            return None
        if is_launcher:
            return _Template(*self._launched, root.cmdline(), env, root.cwd(), copies)
        # A script may have changed its folder since it began.
        folder = env.get("PWD", "") if self._spec.setup else self._spec.workdir
        return _Template(*self._launched, root.cmdline(), env, folder, None)

    def _is_a_plain_launch(self, template: _Template) -> bool:
        """A shell or a Python that has replaced itself would not get to do again what it did before."""
        spec, command = self._spec, template.command
        is_through_setup = command[1:2] == ["-I"] and os.path.dirname(command[2]) == spec.state_dir
        program, *words = command[4:] if is_through_setup else command
        # A script with a #! line gets the interpreter in front.
        programs = template.argv[: len(template.argv) - len(words)]
        is_same = (
            len(programs) in (1, 2)
            and os.path.basename(programs[-1]) == os.path.basename(program)
            and all(
                word == seen or "${" in word
                for word, seen in zip(words, template.argv[len(programs) :], strict=True)
            )
            and (is_through_setup or template.process_env == template.env)
        )
        # Without the runtime's sitecustomize, a standby would run the job at once.
        first_path = template.process_env.get("PYTHONPATH", "").partition(os.pathsep)[0]
        has_runtime = first_path == workspace.runtime_path(spec)
        return is_same and has_runtime and os.path.isfile(f"{first_path}/sitecustomize.py")

    def _start(self, template: _Template) -> None:
        if host_memory.spare_bytes() < host_memory.STANDBY_BYTES * (len(template.ranks or ()) + 1):
            say("too little memory is free for standby ranks, so a restart will be a cold one")
            return
        self._standby = Standby(
            template.argv,
            template.process_env,
            template.ranks,
            cwd=template.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )


def _environment(process: psutil.Process) -> dict[str, str]:
    return {name: value for name, value in process.environ().items() if name != STANDBY_VARIABLE}
