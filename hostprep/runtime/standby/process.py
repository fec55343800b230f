"""The standby itself. It has the command line of the process that it replaces, and waits in sitecustomize.

So Python has yet to read the script, and runs it as in any launch. Where anything could differ from a cold
launch, the standby replaces itself with one.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from hostprep.protocol.variables import STANDBY_VARIABLE
from hostprep.runtime.standby import adoption, launch
from hostprep.runtime.standby.handover import OF_ONE_LAUNCH, Command, await_order, changes, parsed
from hostprep.runtime.standby.plan import LIBRARIES, Plan, plan_for
from hostprep.runtime.standby.preload import Preload

_NAME, _OOM_SCORE = Path("/proc/self/comm"), Path("/proc/self/oom_score_adj")
_WORTH_NAMING = ("torch", "transformers", "lightning", "pytorch_lightning", "trl", "accelerate", "deepspeed")


def stand_by(env: dict[str, str]) -> None:
    """`env` is the one that the process was started with. Returns once it is to run the script."""
    _Standby(env).run()


class _Standby:
    def __init__(self, env: dict[str, str]) -> None:
        self._told: dict[str, Any] = json.loads(env.pop(STANDBY_VARIABLE))
        del os.environ[STANDBY_VARIABLE]
        self._env, self._folder = env, os.stat(".")
        command = parsed(self._told["argv"])
        assert command is not None
        self._command: Command = command

    def run(self) -> None:
        told = self._told
        launch.stand_by()
        with self._as_in_the_program():
            plan = self._plan()
            preload = Preload(self._begin_again)
            preload.run(plan.imports[: told["most_imports"]])
        # A Trainer begins with a full collection, which would go through all that the libraries have made.
        gc.collect()
        gc.freeze()
        # Only now: if the launcher's imports had to begin again, the ranks would be left over.
        if told["ranks"]:
            adoption.start_ranks(told["ranks"], self._env)
        with _as_standby():
            order = await_order(told["socket"])
        if order is None:
            os._exit(0)
        os.chdir(order["folder"])
        importlib.invalidate_caches()
        if difference := self._difference(order, plan, preload):
            self._say(f"cold start, since {difference}")
            os.execvpe(order["argv"][0], order["argv"], order["env"])
        self._take_on(order)
        preload.catch_up()
        launch.launch()
        self._say(self._news(plan))

    def _plan(self) -> Plan:
        if site.ENABLE_USER_SITE and importlib.util.find_spec("usercustomize"):
            return Plan(end="usercustomize")
        return plan_for(self._command.target, self._command.is_module)

    @contextlib.contextmanager
    def _as_in_the_program(self) -> Iterator[None]:
        """Python adds the first entry of the path only after sitecustomize."""
        command = self._command
        first = os.getcwd() if command.is_module else os.path.dirname(os.path.realpath(command.target))
        added = [] if getattr(sys.flags, "safe_path", False) else [first]
        sys.path[:0] = added
        yield
        for entry in added:
            sys.path.remove(entry)

    def _begin_again(self, most_imports: int) -> NoReturn:
        """An import cannot be undone."""
        told = json.dumps(self._told | {"most_imports": most_imports})
        os.execvpe(self._told["argv"][0], self._told["argv"], self._env | {STANDBY_VARIABLE: told})

    def _difference(self, order: dict[str, Any], plan: Plan, preload: Preload) -> str | None:
        command = parsed(order["argv"])
        if (
            not command
            or command.head != self._command.head
            or not os.path.samestat(os.stat("."), self._folder)
        ):
            return "the command or its folder has changed"
        if names := changes(self._env, order["env"]).keys() - OF_ONE_LAUNCH:
            return f"the variable {min(names)} has changed"
        with self._as_in_the_program():
            if self._plan().imports != plan.imports:
                return "the beginning of the script has changed"
        return (name := preload.what_has_changed()) and f"{name} has changed"

    def _take_on(self, order: dict[str, Any]) -> None:
        for name, value in changes(self._env, order["env"]).items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        sys.argv[1:] = order["argv"][len(self._command.head) :]
        if hasattr(sys, "orig_argv"):
            sys.orig_argv = order["argv"]

    def _news(self, plan: Plan) -> str:
        if not any(name in sys.modules for name in LIBRARIES):
            if self._told["most_imports"] is not None:
                return "cold start, since the script's imports use a GPU or its own modules"
            return f"cold start, since {plan.end or 'the script'} runs before its libraries are imported"
        named = [name for name in _WORTH_NAMING if name in sys.modules] or ["some libraries"]
        return f"warm start, with {', '.join(named)} imported ahead"

    def _say(self, message: str) -> None:
        if not self._told["ranks"] and self._env.get("LOCAL_RANK", "0") == "0":
            print(f"hostprep: {message}\n", end="", flush=True)


@contextlib.contextmanager
def _as_standby() -> Iterator[None]:
    """So that `top` tells it from a rank, and the OOM killer takes it first."""
    before = {}
    for path, value in ((_NAME, b"hostprep-stdby"), (_OOM_SCORE, b"1000")):
        with contextlib.suppress(OSError):
            before[path] = path.read_bytes().rstrip(b"\n")
            path.write_bytes(value)
    yield
    for path, value in before.items():
        with contextlib.suppress(OSError):
            path.write_bytes(value)
