"""Loads planned batches as bytes: ahead of need in workers, or with none, on demand."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count, cycle, islice
from typing import Any, NamedTuple, Self

import numpy as np

from dist_ssl.catalogue.dataset import Dataset, Sample
from dist_ssl.errors import Failure, UserError
from dist_ssl.loading.own_data import OwnData
from dist_ssl.loading.pulse import SECONDS_TO_END, Closed, Pulse
from dist_ssl.loading.reading import About, Reader
from dist_ssl.loading.ring import Ring, image_bytes, view_shapes
from dist_ssl.processes.workers import Workers

_BYTES_AHEAD = 512 * 2**20
_MOST_STAND_INS = 64
_SECONDS_TO_START = 60

Allocate = Callable[[tuple[int, ...]], Any]


def empty_pixels(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, np.uint8)


@dataclass
class Plan:
    """A rank's share of one batch."""

    indices: np.ndarray
    seeds: np.ndarray  # (N, views)
    # Gives the samples to try in place of a bad one. Without it, a bad one stays, with its fault.
    stand_ins: Callable[[int], Iterator[int]] | None = None
    # The side of each view, where some are smaller than the cutter's own.
    sizes: list[int] | None = None
    # Gives `(N, D)` rows for the `(N,)` samples that were really read.
    stored: Callable[[np.ndarray], np.ndarray] | None = None


@dataclass
class Batch:
    plan: Plan
    pixels: list[Any]  # for each view, what `allocate` gave: (N, S, S, bytes of a pixel) uint8
    abouts: list[About] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by sample index
    stand_ins: dict[int, int] = field(default_factory=dict)  # sample indices, by place
    stored: np.ndarray | None = None  # from `plan.stored`

    @property
    def indices(self) -> np.ndarray:
        """The plan's, with each stand-in in the place of its bad sample."""
        indices = self.plan.indices.copy()
        indices[list(self.stand_ins)] = list(self.stand_ins.values())
        return indices


class _Block(NamedTuple):
    # In the ring. With None, the pixels come back with the result.
    slot: int | None
    samples: list[Sample]
    seeds: np.ndarray
    sizes: list[int] | None


@dataclass
class _Filler:
    """Each worker gets a copy that shares the ring."""

    reader: Reader
    ring: Ring | None

    def __call__(self, block: _Block) -> tuple[list[About], list[np.ndarray]]:
        count = len(block.samples)
        if self.ring and block.slot is not None:
            views = self.ring.views(block.slot, count, block.sizes)
            return _read(self.reader, block.samples, block.seeds, views), []
        views = list(map(empty_pixels, view_shapes(count, self.reader.cutter, block.sizes)))
        return _read(self.reader, block.samples, block.seeds, views), views


class Loader:
    """`share` is the most samples in a plan. `allocate` makes an empty uint8 array or tensor.
    `reached` is told the number of each plan that is asked for.

    A user's code seeds the random generators of the process that runs it. With workers, that is
    never this one. With none, it runs only between `next` and the end of that future, and the
    generators are put back: wait for the future before drawing from them.
    """

    def __init__(
        self,
        dataset: Dataset,
        plans: Iterable[Plan],
        reader: Reader,
        share: int,
        workers: int,
        allocate: Allocate = empty_pixels,
        reached: Callable[[int], None] = lambda _: None,
    ) -> None:
        if isinstance(dataset, OwnData):
            reader = replace(reader, items=dataset.items)
        self.dataset, self.workers = dataset, workers
        self._reader, self._allocate, self._reached = reader, allocate, reached
        self._numbers, self._pulse = count(), Pulse()
        reader.store.storage.beat = self._pulse.beat
        ring = Ring(reader.cutter, share, workers) if workers else None
        self._workers = Workers(_Filler(reader, ring), workers)
        self._pulse.beat(_SECONDS_TO_START * bool(workers))
        batches = self._through_ring(plans, ring) if ring else map(self._in_place, plans)
        # Even with no workers, a thread reads, so that the caller can vote and heed signals.
        self._requests: queue.SimpleQueue[Future[Batch] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(batches,), daemon=True)
        self._thread.start()
        fits = _BYTES_AHEAD // (share * image_bytes(reader.cutter))
        self._ahead = deque(self._request() for _ in range(min(3, max(1, fits)) * bool(workers)))

    def next(self) -> Future[Batch]:
        self._pulse.beat()
        self._reached(next(self._numbers))
        self._ahead.append(self._request())
        return self._ahead.popleft()

    def check_alive(self, timeout: float) -> None:
        """Fetching and indexing count as progress, however long they take."""
        if time.monotonic() > self._pulse.alive_until + timeout:
            raise Failure(
                f"Loading data has made no progress for {timeout:g} s (train.timeout). "
                "Check the file system that holds it."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pulse.closed = True
        self._requests.put(None)
        self._workers.kill()
        self._thread.join(SECONDS_TO_END)
        self._workers.close()
        self._ahead.clear()

    def _request(self) -> Future[Batch]:
        future: Future[Batch] = Future()
        self._requests.put(future)
        return future

    def _serve(self, batches: Iterator[Batch]) -> None:
        while (future := self._requests.get()) is not None:
            try:
                batch = self._replace_bad(next(batches))
                if batch.plan.stored:
                    batch.stored = batch.plan.stored(batch.indices)
                future.set_result(batch)
            except Closed:
                future.cancel()
            except Exception as error:
                future.set_exception(error)

    def _empty(self, plan: Plan) -> Batch:
        shapes = view_shapes(len(plan.indices), self._reader.cutter, plan.sizes)
        return Batch(plan, list(map(self._allocate, shapes)))

    def _in_place(self, plan: Plan) -> Batch:
        batch = self._empty(plan)
        samples = self.dataset.samples(plan.indices)
        batch.abouts = _read(self._reader, samples, plan.seeds, batch.pixels)
        return batch

    def _through_ring(self, plans: Iterable[Plan], ring: Ring) -> Iterator[Batch]:
        sent: deque[tuple[Plan, int, int]] = deque()

        def blocks() -> Iterator[_Block]:
            slots = cycle(range(ring.slots))
            for plan in plans:
                for first in range(0, max(1, len(plan.indices)), ring.images):
                    slot, part = next(slots), slice(first, first + ring.images)
                    sent.append((plan, first, slot))
                    samples = self.dataset.samples(plan.indices[part])
                    yield _Block(slot, samples, plan.seeds[part], plan.sizes)

        for abouts, _ in self._workers.map(blocks()):
            plan, first, slot = sent.popleft()
            if first == 0:
                batch = self._empty(plan)
            _place(batch, first, ring.views(slot, len(abouts), plan.sizes))
            batch.abouts += abouts
            if len(batch.abouts) == len(plan.indices):
                yield batch

    def _replace_bad(self, batch: Batch) -> Batch:
        plan = batch.plan
        for place, about in enumerate(batch.abouts):
            if about.fault is None:
                continue
            batch.faults[int(plan.indices[place])] = about.fault
            if plan.stand_ins is None:
                continue
            for index in islice(plan.stand_ins(int(plan.indices[place])), _MOST_STAND_INS):
                samples = self.dataset.samples(np.array([index]))
                block = _Block(None, samples, plan.seeds[place : place + 1], plan.sizes)
                (([other], views),) = self._workers.map([block])
                if other.fault is None:
                    break
                batch.faults[index] = other.fault
            else:
                share = self._reader.store.settings.max_bad_share
                raise UserError(
                    f"{about.fault}. None of {_MOST_STAND_INS} other samples can be read either, "
                    f"far more than the {100 * share:g}% that a run may replace. Check the data."
                )
            _place(batch, place, views)
            batch.abouts[place], batch.stand_ins[place] = other, index
        return batch


def _read(
    reader: Reader, samples: list[Sample], seeds: np.ndarray, views: list[Any]
) -> list[About]:
    typed = [np.asarray(it).view(reader.cutter.pixels.dtype) for it in views]
    return reader.read(samples, seeds, typed)


def _place(batch: Batch, first: int, views: list[np.ndarray]) -> None:
    for target, view in zip(batch.pixels, views, strict=True):
        np.asarray(target)[first : first + len(view)] = view
