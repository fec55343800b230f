"""Noticing that the controller has gone, during a request that is followed."""

import select
from collections.abc import Iterable


def wait_for_controller(seconds: float, descriptors: Iterable[int] = ()) -> list[int] | None:
    """The descriptors that can be read within that time, or None once the controller has gone.

    It sends nothing after the request, so stdin is readable only at its end.
    """
    ready = select.select([0, *descriptors], [], [], seconds)[0]
    return None if 0 in ready else ready
