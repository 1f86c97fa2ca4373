"""Loads planned batches ahead of need, as uint8, through a fixed ring of shared memory."""

import ctypes
import multiprocessing
import os
import queue
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple, Self

import numpy as np

from dist_ssl.catalogue.dataset import Dataset, Sample
from dist_ssl.console import count_bytes
from dist_ssl.errors import Failure, UserError
from dist_ssl.loading.reading import About, Reader
from dist_ssl.processes.workers import TASKS_PER_WORKER, Workers

SHARED_MEMORY = "/dev/shm"
_BLOCK_IMAGES = 256
_BLOCK_BYTES = 8 * 2**20
_BYTES_AHEAD = 512 * 2**20
_MOST_STAND_INS = 64
_SECONDS_TO_START = 60


@dataclass
class Plan:
    """A rank's share of one batch."""

    indices: np.ndarray
    seeds: np.ndarray  # (N, views)
    # For each view, the row of its array in which each sample goes. None keeps their order.
    rows: list[np.ndarray] | None = None
    # Gives the samples to try in place of a bad one. Without it, a bad one stays, with its fault.
    stand_ins: Callable[[int], Iterator[int]] | None = None


@dataclass
class Batch:
    plan: Plan
    pixels: list[Any]  # for each view, what `allocate` gave: (N, S, S, 3) uint8
    abouts: list[About] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by sample index


class _Block(NamedTuple):
    slot: int
    samples: list[Sample]
    seeds: np.ndarray


def _image_bytes(sizes: list[int]) -> int:
    return sum(3 * size * size for size in sizes)


def _block_images(sizes: list[int], share: int) -> int:
    """As few blocks to a share as the limits allow, and those of equal size."""
    most = max(1, min(_BLOCK_IMAGES, _BLOCK_BYTES // _image_bytes(sizes)))
    return -(-share // -(-share // most))


def ring_bytes(sizes: list[int], share: int, workers: int) -> int:
    return TASKS_PER_WORKER * workers * _block_images(sizes, share) * _image_bytes(sizes)


def check_shared_memory(need: int) -> None:
    if (
        need
        and os.path.isdir(SHARED_MEMORY)
        and need > (free := shutil.disk_usage(SHARED_MEMORY).free)
    ):
        raise UserError(
            f"The loaders of this node need {count_bytes(need)} of shared memory, and "
            f"{SHARED_MEMORY} has {count_bytes(free)} free. Give the container more (docker run "
            f"--shm-size={max(1, -(-2 * need // 2**30))}g; in Kubernetes, a memory emptyDir at "
            f"{SHARED_MEMORY}), or lower data.workers."
        )


class _Filler:
    """Fills a slot of the ring. Each worker gets a copy that shares the memory."""

    def __init__(self, reader: Reader, share: int, workers: int) -> None:
        self.reader = reader
        self.images = _block_images(reader.cutter.sizes, share)
        self.slots = max(1, TASKS_PER_WORKER * workers)
        size = self.slots * self.images * _image_bytes(reader.cutter.sizes)
        self.ring: Any = multiprocessing.RawArray("B", size) if workers else bytearray(size)
        self.alive_until: Any = multiprocessing.RawValue("d") if workers else ctypes.c_double()

    def beat(self, grace: float = 0.0) -> None:
        self.alive_until.value = max(self.alive_until.value, time.monotonic() + grace)

    def views(self, slot: int) -> list[np.ndarray]:
        sizes = self.reader.cutter.sizes
        memory = np.frombuffer(self.ring, np.uint8).reshape(self.slots, -1)[slot]
        parts = np.split(
            memory, np.cumsum([self.images * 3 * size * size for size in sizes[:-1]], dtype=int)
        )
        return [part.reshape(-1, size, size, 3) for part, size in zip(parts, sizes, strict=True)]

    def __call__(self, block: _Block) -> list[About]:
        self.reader.store.storage.beat = self.beat
        return self.reader.read(block.samples, block.seeds, self.views(block.slot))


class Loader:
    """`share` is the most samples in a plan. `allocate` makes an empty uint8 array or tensor."""

    def __init__(
        self,
        dataset: Dataset,
        plans: Iterable[Plan],
        reader: Reader,
        share: int,
        workers: int,
        allocate: Callable[[tuple[int, ...]], Any] = lambda shape: np.empty(shape, np.uint8),
    ) -> None:
        self.dataset, self.reader, self.allocate = dataset, reader, allocate
        self._filler = _Filler(reader, share, workers)
        self._workers = Workers(self._filler, workers)
        self._filler.beat(_SECONDS_TO_START * bool(workers))
        self._requests: queue.SimpleQueue[Future[Batch] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, args=(self._batches(plans),), daemon=True).start()
        # With no workers, loading beside the step would only fight it for the interpreter.
        fits = _BYTES_AHEAD // (share * _image_bytes(reader.cutter.sizes))
        self._ahead = deque(self._request() for _ in range(min(3, max(1, fits)) * bool(workers)))

    def next(self) -> Future[Batch]:
        self._filler.beat()
        self._ahead.append(self._request())
        return self._ahead.popleft()

    def check_alive(self, timeout: float) -> None:
        """Fetching and indexing count as progress, however long they take."""
        if time.monotonic() > self._filler.alive_until.value + timeout:
            raise Failure(
                f"Loading data has made no progress for {timeout:g} s (train.timeout). "
                "Check the file system that holds it."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.put(None)
        self._workers.close()

    def _request(self) -> Future[Batch]:
        future: Future[Batch] = Future()
        self._requests.put(future)
        return future

    def _serve(self, batches: Iterator[Batch]) -> None:
        while (future := self._requests.get()) is not None:
            try:
                future.set_result(next(batches))
            except Exception as error:
                future.set_exception(error)

    def _batches(self, plans: Iterable[Plan]) -> Iterator[Batch]:
        sent: deque[tuple[Plan, int, int]] = deque()
        sizes = self.reader.cutter.sizes
        for abouts in self._workers.map(self._blocks(plans, sent)):
            plan, first, slot = sent.popleft()
            if first == 0:
                shapes = [(len(plan.indices), size, size, 3) for size in sizes]
                batch = Batch(plan, [self.allocate(shape) for shape in shapes])
            self._place(batch, first, [view[: len(abouts)] for view in self._filler.views(slot)])
            batch.abouts += abouts
            if len(batch.abouts) == len(plan.indices):
                self._replace_bad(batch)
                yield batch

    def _blocks(
        self, plans: Iterable[Plan], sent: deque[tuple[Plan, int, int]]
    ) -> Iterator[_Block]:
        numbers = count()
        for plan in plans:
            for first in range(0, max(1, len(plan.indices)), self._filler.images):
                slot = next(numbers) % self._filler.slots
                part = slice(first, first + self._filler.images)
                sent.append((plan, first, slot))
                yield _Block(slot, self.dataset.samples(plan.indices[part]), plan.seeds[part])

    def _place(self, batch: Batch, first: int, views: list[np.ndarray]) -> None:
        for number, (target, view) in enumerate(zip(batch.pixels, views, strict=True)):
            part = slice(first, first + len(view))
            np.asarray(target)[
                part if batch.plan.rows is None else batch.plan.rows[number][part]
            ] = view

    def _replace_bad(self, batch: Batch) -> None:
        plan = batch.plan
        for place, about in enumerate(batch.abouts):
            if about.fault is None:
                continue
            batch.faults[int(plan.indices[place])] = about.fault
            if plan.stand_ins is None:
                continue
            views = [np.empty((1, size, size, 3), np.uint8) for size in self.reader.cutter.sizes]
            self.reader.store.storage.beat = self._filler.beat
            for index in islice(plan.stand_ins(int(plan.indices[place])), _MOST_STAND_INS):
                samples = self.dataset.samples(np.array([index]))
                (other,) = self.reader.read(samples, plan.seeds[place : place + 1], views)
                if other.fault is None:
                    break
                batch.faults[index] = other.fault
            else:
                raise UserError(
                    f"{about.fault}. None of {_MOST_STAND_INS} other samples can be read either, "
                    "far more than the 1% that a run may replace. Check the data."
                )
            self._place(batch, place, views)
            batch.abouts[place] = other
