"""Reduce the frequency of garbage collection during a traversal of a large model."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATION_THRESHOLD = 1_000_000


@contextmanager
def defer_garbage_collection() -> Iterator[None]:
    """Raise the collector's allocation threshold for the duration of the block.

    Allocating an object per module would trigger several full collections. The collector stays enabled, so
    the garbage of other threads is still bounded. Only the main thread changes the threshold, so overlapping
    blocks cannot restore it out of order.
    """
    thresholds = gc.get_threshold()
    if (
        threading.current_thread() is not threading.main_thread()
        or not 0 < thresholds[0] < _ALLOCATION_THRESHOLD
    ):
        yield
        return
    gc.set_threshold(_ALLOCATION_THRESHOLD, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
