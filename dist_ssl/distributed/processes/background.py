"""Work on a thread that keeps no stopping process alive, and can be called off."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
_SECONDS_TO_END = 1.5


class Cancelled(BaseException):
    """Not an Exception, so that no library takes it for a fault to get past."""


class Background(Future[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        super().__init__()
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Unfinished work stops at its next line of Python, which a blocked call puts off.

        The work may be a library's, such as compiling or a download, which looks at no flag of
        ours. Left alone, it would go on in a notebook after Ctrl-C.
        """
        if not self.done():
            ctypes.pythonapi.PyThreadState_SetAsyncExc(
                ctypes.c_ulong(self._thread.ident or 0), ctypes.py_object(Cancelled)
            )
        self._thread.join(_SECONDS_TO_END)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self.set_result(work())
        except BaseException as error:
            if not self.done():
                self.set_exception(error)


def finished(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


class OneAtATime:
    """Work that overlaps the caller's. Its fault is raised by the next call."""

    def __init__(self) -> None:
        self._last: Future[None] = finished(None)

    def start(self, work: Callable[[], None]) -> None:
        self.wait()
        self._last = Background(work)

    def wait(self) -> None:
        self._last.result()
