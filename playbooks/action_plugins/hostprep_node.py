"""Runs hostprep's program on a host in one remote command, from memory, so that nothing is left there."""

import json
import os
import re
import shlex
import time
import zipfile
from pathlib import Path
from typing import Any

from ansible.errors import AnsibleActionFail, AnsibleConnectionFailure, AnsibleError
from ansible.plugins.action import ActionBase
from ansible.utils.display import Display

REPLY_MARK = "hostprep-reply "


class ActionModule(ActionBase):  # type: ignore[misc]
    # The first line of its input brings the loader and the request, so every request is this one command.
    COMMAND = "/bin/sh -c " + shlex.quote(
        "python=$(command -v /usr/bin/python3 || command -v python3)"
        " || { echo hostprep-no-python >&2; exit 1; }; echo hostprep-ready; "
        'exec "$python" -I -B -c "import json, sys; '
        "header = json.loads(sys.stdin.buffer.readline().decode()); exec(header['loader']); load(header)\""
    )
    _supports_check_mode = False
    _VALID_ARGS = frozenset({"request", "reply", "step"})

    def run(self, tmp: None = None, task_vars: dict[str, Any] | None = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        arguments = self._task.args
        asked = Path(arguments["request"])
        request = json.loads(asked.read_bytes())
        if step := arguments.get("step"):
            request = {"action": "write", "step": str(step), "plan": request | {"playbook_pid": os.getppid()}}
        self._program = (asked.parents[1] / "node.pyz").read_bytes()
        self._loader_text = zipfile.Path(asked.parents[1] / "node.pyz", "hostprep/node/loader.py").read_text()

        if request["action"] == "fetch":
            reply = self._fetch(request["pieces"])
        elif request["action"] == "reach":
            asked_at, reply = time.time(), self._ask(request)
            reply.get("result", {}).update(asked=asked_at, answered=time.time())
        elif step == "confirm" and (command := request["plan"]["confirm_command"]):
            # For a saved plan. hostprep sends this to its log, and prints its own.
            within = request["plan"]["confirm_within"]
            Display().display(f"Within {within} s, run this in a NEW SSH login to this machine: {command}")
            reply = self._ask(request)
        else:
            reply = self._ask_over_new_login(request) if step == "confirm" else self._ask(request)
        if "error" in reply:
            return {"failed": True, "msg": reply["error"], "remedy": reply["remedy"]}
        # Through a file: a snapshot would swell the log, and need not be valid UTF-8.
        if "reply" in arguments:
            Path(arguments["reply"]).write_text(json.dumps(reply["result"]))
        return {"changed": step not in (None, "begin", "confirm", "done", "failed")}

    def _fetch(self, pieces: list[dict[str, Any]]) -> dict[str, Any]:
        """Root lays each piece out for the login to download. Ansible's own fetch would hold it in memory."""
        results = []
        for piece in pieces:
            if "error" in (reply := self._ask(piece["request"])):
                return reply
            if piece["target"]:
                self._connection.fetch_file(reply["result"]["path"], piece["target"])
            results.append(reply["result"])
        return {"result": results}

    def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        header = json.dumps({"loader": self._loader_text, "request": request})
        payload = f"{header}\n{len(self._program)}\n".encode() + self._program
        done = self._low_level_execute_command(
            self.COMMAND, in_data=payload, sudoable=not request.get("as_login")
        )
        for line in reversed(done["stdout"].splitlines()):
            if line.startswith(REPLY_MARK):
                return dict(json.loads(line.removeprefix(REPLY_MARK)))
        printed = re.sub(r"hostprep-(ready|needs-program)\s+", "", done["stdout"])
        said = (done["stderr"] + printed).strip()[-2000:]
        raise AnsibleActionFail(said or f"hostprep's program ended with status {done['rc']} and no reply")

    def _ask_over_new_login(self, request: dict[str, Any]) -> dict[str, Any]:
        if self._connection.has_option("ssh_extra_args"):
            # -S outranks any ControlPath, whether from ansible.cfg or from ~/.ssh/config.
            others = self._connection.get_option("ssh_extra_args") or ""
            self._connection.set_option("ssh_extra_args", f"{others} -S none")
        try:
            try:
                return self._ask(request)
            except AnsibleConnectionFailure:
                # sshd does not listen for a moment while it reloads.
                time.sleep(2)
                return self._ask(request)
        except AnsibleError as error:
            return {
                "error": f"a new login failed after the firewall and sshd changes: {error.message.strip()}",
                "remedy": "The host takes them back by itself. Correct access.firewall or access.ssh.",
            }
