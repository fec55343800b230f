"""The supervisor's time, which tests replace."""

import threading
import time
from collections.abc import Callable


class Clock:
    monotonic = staticmethod(time.monotonic)
    wall = staticmethod(time.time)
    sleep = staticmethod(time.sleep)

    def repeat(self, action: Callable[[], bool], seconds: float, sooner: threading.Event) -> None:
        """In the background, until the action returns False."""

        def loop() -> None:
            while action():
                sooner.wait(seconds)
                sooner.clear()

        threading.Thread(target=loop, daemon=True).start()
