"""How a rank learns that it is to stop: from its supervisor, or from a SIGTERM of its own."""

import os
import signal
import threading
import time
from typing import Any

from hostprep.protocol.channel import Channel


class StopSignal:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._since: float | None = None
        self._previous: Any = None
        # A pool ends its workers with SIGTERM, and waits for them.
        os.register_at_fork(after_in_child=self.release)

    def catch(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._previous = signal.signal(signal.SIGTERM, self._note)

    def release(self) -> None:
        if self._previous is not None:
            signal.signal(signal.SIGTERM, self._previous)
            self._previous = None

    def is_pending(self, for_seconds: float = 0) -> bool:
        if self._channel.stop_requested() or self._channel.got_sigterm():
            self._note()
        return self._since is not None and time.monotonic() - self._since >= for_seconds

    def _note(self, *_: object) -> None:
        self._since = self._since or time.monotonic()
