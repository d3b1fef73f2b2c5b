"""Tells the user what a slow start is waiting for, through the logger "fusedopt"."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

PATIENCE = 3.0  # seconds of waiting, in all, that pass in silence
SHORTEST = 0.5  # a wait that ends sooner, as for a kernel in the disk cache, never counts
_waited = 0.0


@contextlib.contextmanager
def waiting_for(work: str) -> Iterator[None]:
    """Report `work`, such as "compiling a kernel", if the block is slow."""
    global _waited
    message = f"fusedopt is {work}. Later runs will find that in the cache."
    delay = max(SHORTEST, PATIENCE - _waited)
    timer = threading.Timer(delay, logging.getLogger("fusedopt").warning, [message])
    timer.daemon, start = True, time.monotonic()
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if (took := time.monotonic() - start) > SHORTEST:
            _waited += took
