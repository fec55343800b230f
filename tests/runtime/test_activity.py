"""Reading the stacks of threads that are running."""

import gc
import sys
import threading

from hostprep.runtime import activity


def test_no_collection_runs_while_another_threads_frames_are_walked():
    """On Python 3.11 one could free the frame in hand, and the rank died of a segmentation fault."""
    is_deep, may_end, collected_in = threading.Event(), threading.Event(), set()

    def descend(depth):
        if depth:
            return descend(depth - 1)
        is_deep.set()
        return may_end.wait()

    def note(phase, _):
        collected_in.add(sys._getframe(1).f_code.co_name)

    thread, before = threading.Thread(target=descend, args=(200,)), gc.get_threshold()
    thread.start()
    is_deep.wait()
    gc.callbacks.append(note)
    gc.set_threshold(20)
    try:
        stack = activity.stacks(only=thread.ident)[thread.ident]
        after = gc.get_threshold()
    finally:
        gc.set_threshold(*before)
        gc.callbacks.remove(note)
        may_end.set()
        thread.join()
    assert [each.code.co_name for each in stack].count("descend") == 201
    assert "_positions" not in collected_in
    assert after[0] == 20
