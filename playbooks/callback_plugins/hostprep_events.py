"""Tells hostprep what each host is doing, a JSON line at a time. Under plain ansible-playbook it is idle."""

import json
import os
import signal
import threading
from typing import Any

from ansible.plugins.callback import CallbackBase


class CallbackModule(CallbackBase):  # type: ignore[misc]
    CALLBACK_VERSION = 2.0
    CALLBACK_TYPE = "notification"
    CALLBACK_NAME = "hostprep_events"
    CALLBACK_NEEDS_ENABLED = False

    def __init__(self) -> None:
        super().__init__()
        descriptor = os.environ.get("HOSTPREP_EVENTS_FD")
        self.disabled = descriptor is None
        self._descriptor = int(descriptor or -1)
        self._lock = threading.Lock()

    def _emit(self, event: str, host: str, **fields: object) -> None:
        line = json.dumps({"event": event, "host": host, **fields}).encode() + b"\n"
        try:
            with self._lock, open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(line)
        except BrokenPipeError:
            # hostprep was killed. Nobody would see the rest, and the next run takes over the lock.
            os.kill(os.getpid(), signal.SIGTERM)

    def v2_runner_on_start(self, host: Any, task: Any) -> None:
        self._emit("task", host.get_name(), task=task.get_name(), shown_for=task.vars.get("shown_for"))

    def v2_runner_on_ok(self, result: Any) -> None:
        if result.task.args.get("step") == "begin":
            self._emit("begun", result.host.get_name())
        elif "reply" in result.task.args:
            self._emit("answered", result.host.get_name())

    def v2_runner_on_failed(self, result: Any, ignore_errors: bool = False) -> None:
        self._failure("failed", result)

    def v2_runner_on_unreachable(self, result: Any) -> None:
        self._failure("unreachable", result)

    def v2_playbook_on_stats(self, stats: Any) -> None:
        for host in stats.processed:
            self._emit("end", host)

    def _failure(self, event: str, result: Any) -> None:
        # Only the words: a whole result repeats the task's arguments.
        fields = next(
            (item for item in result.result.get("results", ()) if item.get("failed")), result.result
        )
        said = [str(fields.get(name) or "").strip() for name in ("stdout", "msg", "stderr", "module_stderr")]
        message = "\n".join(
            part for index, part in enumerate(said) if not any(part in x for x in said[:index])
        )
        remedy = str(fields.get("remedy") or "")
        self._emit(
            event, result.host.get_name(), task=result.task.get_name(), message=message.strip(), remedy=remedy
        )
