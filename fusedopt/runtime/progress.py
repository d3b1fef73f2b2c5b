"""Tells the user what a slow start is waiting for, through the logger "fusedopt"."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Iterator

PATIENCE = 3.0  # seconds of waiting, in all, that pass in silence
SHORTEST = 0.5  # a wait that ends sooner, as for a kernel in the disk cache, never counts
_waited = 0.0


@functools.cache  # the variants of one kernel share a name
def _report(work: str) -> None:
    logging.getLogger("fusedopt").warning(
        "fusedopt is %s. Later runs will find that in the cache.", work
    )


@contextlib.contextmanager
def waiting_for(work: str) -> Iterator[None]:
    """Report `work`, such as "compiling a kernel", if the block is slow."""
    global _waited
    delay = max(SHORTEST, PATIENCE - _waited)
    timer = threading.Timer(delay, _report, [work])
    timer.daemon, start = True, time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if (took := time.monotonic() - start) > SHORTEST:
            _waited += took
