"""In a launcher's standby: each rank that the launcher starts is one that has been waiting.

They are its children from the start, so it watches, signals and reaps them as it does any other.
"""

from __future__ import annotations

import inspect
import os
import subprocess
from typing import Any

from hostprep.runtime.adapters.patching import patch
from hostprep.runtime.standby.handover import Rank, Standby, changed, parsed

_STREAMS = {0: "p2cread", 1: "c2pwrite", 2: "errwrite"}
_PIPES = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
# What only a new process can be given, with the values that ask for nothing.
_UNUSED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("executable", "preexec_fn", "gid", "gids", "uid"), (None,)),
    "shell": (False,),
    "pass_fds": ((),),
    "umask": (-1,),
    "process_group": (-1,),
}


def start_ranks(ranks: list[Rank], env: dict[str, str]) -> None:
    waiting = {}
    for rank in ranks:
        own = changed(env, rank["env"])
        standby = Standby(rank["argv"], own, None, start_new_session=rank["has_session"])
        waiting[_key(rank["argv"], own, rank["has_session"])] = standby

    @patch(subprocess.Popen, "_execute_child")
    def execute(original: Any, process: Any, *positional: Any, **named: Any) -> None:
        asked = inspect.signature(original).bind(process, *positional, **named).arguments
        if isinstance(asked["args"], (list, tuple)) and all(
            asked.get(name, usual[0]) in usual for name, usual in _UNUSED.items()
        ):
            argv, own = (
                list(map(os.fsdecode, asked["args"])),
                dict(os.environ if asked["env"] is None else asked["env"]),
            )
            standby = waiting.pop(_key(argv, own, asked["start_new_session"]), None)
            streams = {number: asked[name] for number, name in _STREAMS.items() if asked[name] != -1}
            if standby and standby.go(argv, own, os.path.abspath(asked["cwd"] or "."), streams):
                process.pid, process._child_created = standby.process.pid, True
                standby.process.returncode = 0  # or it would reap the process too
                process._close_pipe_fds(*(asked[name] for name in _PIPES))
                return
        original(process, *positional, **named)


def _key(argv: list[str], env: dict[str, str], has_session: bool) -> tuple[object, ...]:
    command = parsed(argv)
    return command and tuple(command.head), env.get("LOCAL_RANK"), has_session
