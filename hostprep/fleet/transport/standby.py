"""ansible-playbook processes, started ahead of their work. Its imports take as long as a short playbook."""

import json
import os
import subprocess
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

# The user's ansible.cfg holds for everything else, host key checking included.
_SETTINGS = {
    # Ansible refuses to start outside a UTF-8 locale.
    "LC_ALL": "C.UTF-8" if sys.platform == "linux" else "en_US.UTF-8",
    "ANSIBLE_NOCOLOR": "true",
    "ANSIBLE_FORCE_COLOR": "false",
    "ANSIBLE_RETRY_FILES_ENABLED": "false",
    "ANSIBLE_INVENTORY_ANY_UNPARSED_IS_FAILED": "true",
    "ANSIBLE_HOST_PATTERN_MISMATCH": "warning",
    "ANSIBLE_RUN_TAGS": "all",
    "ANSIBLE_NO_LOG": "false",
    # One command is several playbooks, and hostprep asks once for all of them.
    "ANSIBLE_ASK_PASS": "false",
    "ANSIBLE_ASK_VAULT_PASS": "false",
    "ANSIBLE_BECOME_ASK_PASS": "false",
}
_spares: list["Playbook"] = []


class Playbook:
    """Good for one run."""

    def __init__(self) -> None:
        reader, writer = os.pipe()
        self.events = os.fdopen(reader, "rb")
        self.process = subprocess.Popen(
            # -P keeps the script's neighbours out of it.
            [sys.executable, "-P", Path(__file__).with_name("waiting_playbook.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[writer],
            env=os.environ | _SETTINGS | {"HOSTPREP_EVENTS_FD": str(writer)},
        )
        os.close(writer)

    def run(self, arguments: list[str], variables: Mapping[str, str], log: Path) -> None:
        assert self.process.stdin is not None
        command = {"argv": [_script(), *arguments], "variables": variables, "log": str(log)}
        with suppress(BrokenPipeError), self.process.stdin as stream:  # its silence is reported
            stream.write(json.dumps(command).encode() + b"\n")

    def close(self) -> None:
        assert self.process.stdin is not None
        self.process.stdin.close()
        self.process.wait()
        self.events.close()


def _script() -> str:
    """This interpreter's, not PATH's. Ansible looks beside it for the helper that types passwords."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    scripts = [Path(sysconfig.get_path("scripts", scheme), "ansible-playbook") for scheme in schemes]
    return str(next(filter(Path.is_file, scripts), scripts[0]))


@contextmanager
def keeping_one_ready() -> Iterator[None]:
    _spares.append(Playbook())
    try:
        yield
    finally:
        _spares.pop().close()


def next_playbook() -> Playbook:
    if not _spares:
        return Playbook()
    ready, _spares[-1] = _spares[-1], Playbook()
    if ready.process.poll() is None:
        return ready
    ready.close()
    return Playbook()
