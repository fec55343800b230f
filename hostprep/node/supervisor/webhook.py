"""Tells a Slack-compatible webhook of a job's ends, waits and replacements. Nothing here can harm it."""

import html
import json
import threading
import time
import urllib.error
import urllib.request

from hostprep.errors import HostprepError
from hostprep.node.supervisor import workspace
from hostprep.node.supervisor.output import masked, say
from hostprep.protocol.job_spec import JobSpec
from hostprep.protocol.job_state import JobState

_PAUSES_SECONDS = (0, 1, 3)
_TIMEOUT_SECONDS = 5
_LAST_WORD_SECONDS = 10


class Webhook:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._sending: list[threading.Thread] = []

    def send(self, state: JobState) -> None:
        spec, verb = self._spec, "is waiting" if state.phase == "waiting" else f"has {state.phase}"
        text = f"Job {spec.name} on {spec.own_name} {verb}" + (f" at step {state.step}" if state.step else "")
        text += f": {state.reason}. {state.remedy}".rstrip(". ") if state.reason else ""
        self._send(text, state, {"cause": state.cause or None})

    def send_news(self, state: JobState, cause: str, text: str, **more: object) -> None:
        self._send(f"Job {self._spec.name}: {text}", state, {"cause": cause, **more})

    def _send(self, text: str, state: JobState, more: dict[str, object]) -> None:
        spec = self._spec
        if spec.webhook is None:
            return
        message = {
            "version": 1,
            "job": spec.name,
            "host": spec.own_name,
            "state": state.phase,
            "step": state.step,
        }
        message |= more
        if spec.spares or spec.replacements:
            message["spares_ready"] = sum(not each["problem"] for each in state.spares)
        self._sending = [thread for thread in self._sending if thread.is_alive()]
        self._sending.append(threading.Thread(target=self._post, args=[text, message], daemon=True))
        self._sending[-1].start()

    def finish(self) -> None:
        deadline = time.monotonic() + _LAST_WORD_SECONDS
        for thread in self._sending:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                say("WARNING: the webhook did not answer")

    def _post(self, text: str, message: dict[str, object]) -> None:
        problem = ""
        for pause in _PAUSES_SECONDS:
            time.sleep(pause)
            try:
                secrets = workspace.read_secrets(self._spec)
                address = secrets[self._spec.webhook or ""].strip()
                if not address.startswith(("https://", "http://")):
                    raise HostprepError("its address does not begin with https:// or http://")
                headers = {"Content-Type": "application/json", "User-Agent": "hostprep"}
                # Escaped, or a log line could write <!channel>.
                body = {"text": html.escape(masked(text, secrets.values()), quote=False), **message}
                request = urllib.request.Request(address, json.dumps(body).encode(), headers)
                urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS).close()
                return
            except (HostprepError, urllib.error.URLError) as error:
                problem = str(error)
            except Exception as error:
                problem = type(error).__name__  # its message may quote the address
        say(f"WARNING: the webhook failed: {problem}")
