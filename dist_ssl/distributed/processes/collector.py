"""Python's garbage collector, in the processes that are ours alone."""

import atexit
import gc


def collect_old_objects_rarely() -> None:
    """torch's modules are a million objects that never die. Going through them again and again
    takes a quarter of the start, and a second at the exit. Young cycles are still freed at once.
    """
    youngest, middle, _ = gc.get_threshold()
    gc.set_threshold(youngest, middle, 1000)
    atexit.register(gc.freeze)
