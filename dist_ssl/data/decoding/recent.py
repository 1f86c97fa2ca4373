"""What was decoded last, kept for the tiles that lie next to it."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
# A row of tiles in a striped scene of 100,000 px fits.
_BYTES_OF_ARRAYS = 2**27


class Recent(Generic[T]):
    """Keeps up to `most_bytes`, and always the newest. Threads may share one."""

    def __init__(self, most_bytes: int, bytes_of: Callable[[T], int]) -> None:
        self._most_bytes, self._bytes_of = most_bytes, bytes_of
        self._kept: OrderedDict[Hashable, T] = OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def put(self, key: Hashable, value: T) -> T:
        with self._lock:
            if key not in self._kept:
                self._kept[key] = value
                self._bytes += self._bytes_of(value)
            while self._bytes > self._most_bytes and len(self._kept) > 1:
                self._bytes -= self._bytes_of(self._kept.popitem(last=False)[1])
        return value

    def get_or_make(self, key: Hashable, make: Callable[[], T]) -> T:
        found = self.get(key)
        return self.put(key, make()) if found is None else found


def recent_arrays() -> Recent[np.ndarray]:
    return Recent(_BYTES_OF_ARRAYS, lambda array: array.nbytes)
