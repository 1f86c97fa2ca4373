"""Tells a loader that its readers are alive, and tells them when it has closed."""

import mmap
import struct
import time
from functools import cached_property

from dist_ssl.distributed.processes.sharing import SharedFile

# A thread that is stuck in a call to the system, as on a dead mount, ends when that returns.
SECONDS_TO_END = 2
_SECONDS = struct.Struct("d")


class Closed(BaseException):
    """Unwinds a thread that is still reading when its loader closes. No retry catches it."""


class Heartbeat:
    """Whoever reads calls `beat` often, in any process. That is also where it learns to give up."""

    def __init__(self) -> None:
        self._file, self.closed = SharedFile(), False
        self._file.grow(_SECONDS.size)

    def __getstate__(self) -> dict[str, object]:
        return {"_file": self._file, "closed": self.closed}

    @cached_property
    def _memory(self) -> mmap.mmap:
        return self._file.mapped(0, _SECONDS.size)

    @property
    def alive_until(self) -> float:
        return _SECONDS.unpack(self._memory)[0]

    def beat(self, grace: float = 0.0) -> None:
        if self.closed:
            raise Closed
        if (until := time.monotonic() + grace) > self.alive_until:
            self._memory[:] = _SECONDS.pack(until)
