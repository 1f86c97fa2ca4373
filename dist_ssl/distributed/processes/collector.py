"""Python's garbage collector, in the processes that are ours alone."""

import atexit
import gc
import sys


def collect_old_objects_rarely() -> None:
    """torch's modules are a million objects that never die. Going through them again and again
    takes a quarter of the start, and a second at the exit. Young cycles are still freed at once.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, 1000)
    atexit.register(_skip_the_last_collection)


def _skip_the_last_collection() -> None:
    # From 3.9 on, triton lists its uncollected objects as leaks, below our last line.
    version = getattr(sys.modules.get("triton"), "__version__", "0.0")
    if tuple(map(int, version.split(".")[:2])) < (3, 9):
        gc.freeze()
