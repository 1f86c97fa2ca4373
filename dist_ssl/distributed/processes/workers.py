"""Worker processes that outlive no parent and sit out the stop signals meant for it.

A torch DataLoader's workers do neither, cannot be waited for while the ranks vote, and are forked
from a process full of threads. Those of multiprocessing run the caller's script again, and leave a
helper process behind. These are new interpreters, and import torch only if their work needs it.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import cycle
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from dist_ssl.distributed.processes.collector import collect_old_objects_rarely
from dist_ssl.distributed.processes.sharing import parcel, unwrap
from dist_ssl.distributed.processes.signals import STOP_SIGNALS, die_with
from dist_ssl.errors import Failure, UserError, as_failure

Task = TypeVar("Task")
Result = TypeVar("Result")
_TASKS_PER_WORKER = 2
_START = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import _serve; _serve()"
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# glibc would hand each image's memory back to the kernel, and fault it in again for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 * 2**20), "MALLOC_TRIM_THRESHOLD_": str(2**27)}


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


class _Worker:
    def __init__(self, descriptors: list[int]) -> None:
        self.pipe, theirs = Pipe()
        # For each task that is not answered yet, the list into which its result goes.
        self._owed: deque[list[Any]] = deque()
        numbers = (os.getpid(), theirs.fileno(), descriptors[0])
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-uc", _START, *map(str, (*numbers, *sys.path))],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *descriptors],
                env=_KEEP_MEMORY | os.environ | _ONE_THREAD,
            )

    def send(self, task: Any) -> Callable[[], Any]:
        """Return a function that waits for the result."""
        box: list[Any] = []

        def result() -> Any:
            while not box:
                received = self.pipe.recv()
                self._owed.popleft().append(received)
            if isinstance(box[0], Failure):
                raise box[0]
            return box[0]

        self.pipe.send(task)
        self._owed.append(box)
        return result


class Workers(Generic[Task, Result]):
    """Each of `count` processes gets its own copy of `work`. With none, the caller does it."""

    def __init__(self, work: Callable[[Task], Result], count: int) -> None:
        self.work = work
        self._workers: list[_Worker] = []
        if not count:
            return
        try:
            with parcel(work) as descriptors:
                # Children inherit the mask, so no signal can hit one, even while it starts.
                mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*STOP_SIGNALS, signal.SIGHUP})
                try:
                    self._workers.extend(_Worker(descriptors) for _ in range(count))
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError | MemoryError) or not isinstance(error, Exception):
                raise
            raise _cannot_travel(error) from None

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results in order. The thread that runs one map may run another between two results."""
        if not self._workers:
            yield from map(self.work, tasks)
            return
        waiting: deque[Callable[[], Result]] = deque()
        try:
            for worker, task in zip(cycle(self._workers), tasks):
                waiting.append(worker.send(task))
                if len(waiting) == _TASKS_PER_WORKER * len(self._workers):
                    yield waiting.popleft()()
            while waiting:
                yield waiting.popleft()()
        except (EOFError, ConnectionError):
            raise Failure(
                "A loader process died, most likely for lack of memory. Lower data.workers."
            ) from None

    def kill(self) -> None:
        """Makes a `map` in another thread fail, so that the thread can be joined before `close`."""
        for worker in self._workers:
            worker.process.kill()

    def close(self) -> None:
        self.kill()
        for worker in self._workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(5)
            worker.pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cannot_travel(error: Exception) -> UserError:
    return UserError(
        f"Your dataset or transform cannot be sent to a loader process ({error!r}). Let it open "
        "files and connections on first use, or set data.workers=0."
    )


def _serve() -> None:
    parent, pipe_descriptor, parcel_descriptor = map(int, sys.argv[1:4])
    die_with(parent)
    collect_old_objects_rarely()
    pipe = Connection(pipe_descriptor)
    tasks: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    # Else the parent, sending a large task, and we, sending a large result, wait for each other.
    def take_tasks() -> None:
        try:
            while True:
                tasks.put(pipe.recv_bytes())
        finally:
            os._exit(0)

    threading.Thread(target=take_tasks, daemon=True).start()
    try:
        work = unwrap(parcel_descriptor)
    except Exception as error:
        work = _always(_cannot_travel(error))
    with suppress(ConnectionError):
        while True:
            pipe.send(_attempt(work, tasks.get()))


def _always(failure: Failure) -> Callable[[Any], Failure]:
    return lambda _: failure


def _attempt(work: Callable[[Any], Any], task: bytes) -> Any:
    try:
        return work(pickle.loads(task))
    except Exception as error:
        return as_failure(error)
