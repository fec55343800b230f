"""A clock that jumps from one event to the next, and lets one thread run at a time."""

import heapq
import itertools
import threading
import time

from hostprep.node.supervisor.clock import Clock


class Killed(BaseException):
    """Unwinds a supervisor that a test has killed."""


class Timeline:
    def __init__(self):
        self.now = 1000.0
        self._due = []
        self._order = itertools.count()

    def after(self, seconds, event):
        """An event is a function to call, or a lock that a thread waits for."""
        heapq.heappush(self._due, (self.now + seconds, next(self._order), event))

    def sleep(self, seconds):
        turn = self._turn_after(seconds)
        self._hand_over()
        turn.acquire()

    def spawn(self, function):
        turn = self._turn_after(0)

        def run():
            turn.acquire()
            try:
                function()
            finally:
                self._hand_over()

        threading.Thread(target=run, daemon=True).start()

    def _turn_after(self, seconds):
        turn = threading.Lock()
        turn.acquire()
        self.after(seconds, turn)
        return turn

    def _hand_over(self):
        while True:
            self.now, _, event = heapq.heappop(self._due)
            if not callable(event):
                event.release()
                return
            event()


class FakeClock(Clock):
    """One supervisor's, which stops with it."""

    def __init__(self, timeline):
        self._timeline = timeline
        self._epoch = time.time() - timeline.now  # files get their times from the real one
        self.is_frozen = self.is_killed = False

    def monotonic(self):
        return self._timeline.now

    def wall(self):
        return self._epoch + self._timeline.now

    def sleep(self, seconds):
        self._timeline.sleep(seconds)
        while self.is_frozen and not self.is_killed:
            self._timeline.sleep(1)
        if self.is_killed:
            raise Killed

    def repeat(self, action, seconds, sooner):
        def once():
            if not self.is_killed and (self.is_frozen or action()):
                self._timeline.after(seconds, once)

        self._timeline.after(0, once)
