"""Gives each daemon clocks that the soak can move, and a memory gauge. It is loaded as the daemon's Python starts."""

import gc
import linecache
import mmap
import signal
import sys
import time

from monitord.clock import Clock

# The places in the shared file. Seconds that have PASSED move both clocks, and JUMPED ones only the wall clock.
PASSED, JUMPED, OBJECTS = range(3)


def share(path):
    """The file is mapped, so that it can be used with no descriptor to spare."""
    with open(path, "r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("d")


def install(path):
    shared = share(path)

    def count_objects(*_):
        linecache.clearcache()  # Each traceback from a new place adds a source file to it.
        gc.collect()
        shared[OBJECTS] = sys.getallocatedblocks()

    Clock.now = lambda self: time.time() + shared[PASSED] + shared[JUMPED]
    Clock.monotonic = lambda self: time.monotonic() + shared[PASSED]
    signal.signal(signal.SIGUSR1, count_objects)
