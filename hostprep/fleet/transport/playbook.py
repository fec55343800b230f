"""ansible-playbook as a child process."""

import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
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


class Playbook:
    def __init__(self, arguments: list[str], variables: Mapping[str, str], log: Path, pipe: str) -> None:
        """`pipe` names the variable by which a plugin finds where to write the `lines`."""
        reader, writer = os.pipe()
        self.lines = os.fdopen(reader, "rb")
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                # -P keeps the script's neighbours out of it.
                [sys.executable, "-P", Path(__file__).with_name("playbook_script.py"), _script(), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writer],
                env={**os.environ, **_SETTINGS, **variables, pipe: str(writer)},
            )
        os.close(writer)

    def close(self) -> None:
        self.process.wait()
        self.lines.close()


def _script() -> str:
    """This interpreter's, not PATH's. Ansible looks beside it for the helper that types passwords."""
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    scripts = [Path(sysconfig.get_path("scripts", scheme), "ansible-playbook") for scheme in schemes]
    return str(next(filter(Path.is_file, scripts), scripts[0]))
