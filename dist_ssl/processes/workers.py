"""Worker processes that outlive no parent and sit out the stop signals meant for it.

A torch DataLoader's workers do neither, cannot be waited for while the ranks vote, and are forked
from a process full of threads. These are spawned, and import torch only if their work needs it.
"""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import cycle
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from dist_ssl.errors import Failure, as_failure
from dist_ssl.processes.signals import STOP_SIGNALS, die_with

Task = TypeVar("Task")
Result = TypeVar("Result")
TASKS_PER_WORKER = 2


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    limit = Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else max(1, min(cores, int(quota) // int(period)))


class Workers(Generic[Task, Result]):
    """Each of `count` processes gets its own copy of `work`. With none, the caller does it."""

    def __init__(self, work: Callable[[Task], Result], count: int) -> None:
        self.work = work
        self.pipes: list[Connection] = []
        self.processes = []
        context = multiprocessing.get_context("spawn")
        # Children inherit the mask, so no signal can hit one while it starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            for _ in range(count):
                resource_tracker.ensure_running()  # Its start unblocks some of them.
                signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
                ours, theirs = context.Pipe()
                process = context.Process(
                    target=_serve, args=(work, theirs, os.getpid()), daemon=True
                )
                process.start()
                theirs.close()
                self.pipes.append(ours)
                self.processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def map(self, tasks: Iterable[Task]) -> Iterator[Result]:
        """Results in order. A task is sent only once the one `TASKS_PER_WORKER` rounds before it
        has been handled by the caller, so the two may use the same memory.
        """
        if not self.pipes:
            yield from map(self.work, tasks)
            return
        waiting: deque[Connection] = deque()
        try:
            for pipe, task in zip(cycle(self.pipes), tasks):
                pipe.send(task)
                waiting.append(pipe)
                if len(waiting) == TASKS_PER_WORKER * len(self.pipes):
                    yield _receive(waiting.popleft())
            while waiting:
                yield _receive(waiting.popleft())
        except (EOFError, ConnectionError):
            raise Failure(
                "A loader process died, most likely for lack of memory. Lower data.workers."
            ) from None

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join(5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _receive(pipe: Connection) -> Any:
    result = pipe.recv()
    if isinstance(result, Failure):
        raise result
    return result


def _serve(work: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    die_with(parent)
    os.environ["OMP_NUM_THREADS"] = "1"
    try:
        while True:
            pipe.send(_attempt(work, pipe.recv()))
    except (EOFError, ConnectionError):
        os._exit(0)


def _attempt(work: Callable[[Any], Any], task: Any) -> Any:
    try:
        return work(task)
    except Exception as error:
        return as_failure(error)
