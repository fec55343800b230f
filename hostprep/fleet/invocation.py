"""One invocation of hostprep: its id, its log, and a private folder for what Ansible is handed."""

import fcntl
import getpass
import os
import secrets
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hostprep.config.user_folders import user_folder
from hostprep.errors import HostprepError

_LOGS_KEPT = 100


@dataclass
class Invocation:
    id: str
    command: str
    folder: Path
    keep_log: bool = False
    changes_hosts: bool = False

    @property
    def log(self) -> Path:
        return self.folder / "ansible.log"

    @property
    def scratch(self) -> Path:
        return self.folder / "scratch"

    @property
    def operator(self) -> str:
        try:
            user = os.environ.get("SUDO_USER") or getpass.getuser()
        except (KeyError, OSError):
            user = str(os.getuid())
        return f"{user}@{socket.gethostname()}"

    def note(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as log:
            log.write(f"\n{text}\n")

    def knows_dead(self, other: str) -> bool:
        """Whether `other` was started here and has ended. A live run holds a lock on its folder."""
        folder = self.folder.with_name(os.path.basename(other))
        if not (folder / "changes-hosts").exists():
            return False
        return not _is_locked(folder)

    def will_change_hosts(self) -> None:
        self.keep_log = self.changes_hosts = True
        (self.folder / "changes-hosts").touch()


@contextmanager
def new_invocation(command: str) -> Iterator[Invocation]:
    # Ids sort by time, to the millisecond, which is how "the last run" is found across hosts.
    now = time.time()
    identity = (
        f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(now))}-{int(now % 1 * 1000):03d}{secrets.token_hex(1)}"
    )
    invocation = Invocation(
        identity, command, user_folder("XDG_STATE_HOME", ".local/state") / "runs" / identity
    )
    try:
        invocation.folder.mkdir(mode=0o700, parents=True)
    except OSError as error:
        remedy = "Set XDG_STATE_HOME to a folder that you can write to."
        raise HostprepError(
            f"cannot keep a log in {invocation.folder.parent}: {error.strerror}", remedy
        ) from None
    lock = os.open(invocation.folder, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    invocation.scratch.mkdir()
    try:
        yield invocation
    finally:
        shutil.rmtree(invocation.scratch if invocation.keep_log else invocation.folder, ignore_errors=True)
        for old in sorted(invocation.folder.parent.iterdir())[:-_LOGS_KEPT]:
            if not _is_locked(old):
                shutil.rmtree(old, ignore_errors=True)
        os.close(lock)


def _is_locked(folder: Path) -> bool:
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False
