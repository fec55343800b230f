"""What the supervisor tells and asks systemd. All of it is harmless without one."""

import contextlib
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from hostprep.node.supervisor.clock import Clock
from hostprep.node.supervisor.output import say
from hostprep.node.system.machine import Machine

# A large checkpoint can stall an fsync for minutes, so only a far longer silence counts as a hang.
_HUNG_AFTER_SECONDS = 1800


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def notify(message: str) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
            connection.settimeout(5)
            connection.sendto(message.encode(), "\0" + address[1:] if address[0] == "@" else address)


def is_shutting_down() -> bool:
    try:
        answer = subprocess.run(
            ["systemctl", "is-system-running"], capture_output=True, text=True, timeout=5, check=False
        ).stdout.strip()
    except OSError:
        return False
    except subprocess.TimeoutExpired:
        answer = ""
    # A user's systemctl asks through D-Bus, which a shutdown may have stopped already.
    return answer == "stopping" or (answer in ("", "unknown") and "NOTIFY_SOCKET" in os.environ)


@contextlib.contextmanager
def keeping_awake(job: str) -> Iterator[None]:
    """For `job run`. Only root or a login's own process may do this, so the unit does it by itself."""
    if "NOTIFY_SOCKET" in os.environ or not (Machine().has_systemd and shutil.which("systemd-inhibit")):
        yield
        return
    command = ["systemd-inhibit", "--what=sleep", "--who=hostprep", f"--why=job {job} is running", "cat"]
    # cat ends with its input, and so with this process. Without a terminal it is never asked for a password.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as inhibitor:
        with contextlib.suppress(subprocess.TimeoutExpired):
            inhibitor.wait(0.3)
            say("WARNING: logind would not keep this machine from suspending under the job")
        yield


class Watchdog:
    """Feeds systemd's watchdog for as long as the main loop keeps calling alive()."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._last_alive = clock, clock.monotonic()

    def alive(self) -> None:
        self._last_alive = self._clock.monotonic()

    def start(self) -> None:
        interval = int(os.environ.get("WATCHDOG_USEC", "120000000")) / 1e6 / 4
        self._clock.repeat(self._feed, interval, threading.Event())

    def _feed(self) -> bool:
        if self._clock.monotonic() - self._last_alive < _HUNG_AFTER_SECONDS:
            notify("WATCHDOG=1")
        return "NOTIFY_SOCKET" in os.environ
