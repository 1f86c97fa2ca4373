"""Loads planned batches as bytes: ahead of need in workers, or with none, on demand."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from itertools import count, islice
from typing import Any, NamedTuple, Self

import numpy as np

from dist_ssl.config.mask_classes import UNLABELLED
from dist_ssl.data.catalogue.dataset import Dataset, Sample
from dist_ssl.data.loading.heartbeat import SECONDS_TO_END, Closed, Heartbeat
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Metadata, Reader, name_of
from dist_ssl.data.loading.ring import Ring, image_bytes, view_shapes, views_in
from dist_ssl.data.loading.stored_features import NO_STORES, Stores
from dist_ssl.data.loading.tokens import DrawnCaptions, draw_captions
from dist_ssl.data.views.geometry import Cutter
from dist_ssl.distributed.processes.workers import Workers
from dist_ssl.errors import Failure, UserError
from dist_ssl.models.tokenizer import Tokenizer

_BYTES_AHEAD = 512 * 2**20
_BLOCK_IMAGES, _BLOCK_BYTES = 256, 16 * 2**20
_MOST_STAND_INS = 64
_SECONDS_TO_START = 60

# Takes the bytes of a slot of the ring, and gives an array or a tensor on the same memory.
Wrap = Callable[[np.ndarray], Any]


def as_array(memory: np.ndarray) -> np.ndarray:
    return memory


@dataclass
class Plan:
    """A rank's share of one batch."""

    indices: np.ndarray
    seeds: np.ndarray  # (N, views)
    # Gives the samples to try in place of a bad one. Without it, a bad one stays, with its fault.
    stand_ins: Callable[[int], Iterator[int]] | None = None
    # The side of each view, where some are smaller than the cutter's own.
    sizes: list[int] | None = None
    stores: Stores = NO_STORES
    # (views, N): the row into which each view of each sample goes. None is the samples' order.
    rows: np.ndarray | None = None

    def rows_of(self, places: np.ndarray) -> np.ndarray:
        """`(views, n)`, for `(n,)` places among the samples."""
        if self.rows is None:
            return np.broadcast_to(places, (self.seeds.shape[1], len(places)))
        return self.rows[:, places]


@dataclass
class Batch:
    plan: Plan
    pixels: list[Any]  # for each view, (N, S, S, bytes of a pixel) uint8, in the plan's rows
    metadata: list[Metadata] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by sample index
    stand_ins: dict[int, int] = field(default_factory=dict)  # sample indices, by place
    captions: DrawnCaptions | None = None
    # (N, D) each, from `plan.stores`.
    stored: np.ndarray | None = None
    stored_captions: np.ndarray | None = None

    @property
    def indices(self) -> np.ndarray:
        """The plan's, with each stand-in in the place of its bad sample."""
        indices = self.plan.indices.copy()
        indices[list(self.stand_ins)] = list(self.stand_ins.values())
        return indices

    def read_stored(self) -> None:
        """For the samples that were really read."""
        of_images, of_captions = self.plan.stores
        if of_images:
            self.stored = of_images(self.indices)
        if of_captions and self.captions:
            self.stored_captions = of_captions(self.indices, self.captions.numbers)

    def views_at(self, view: int, places: np.ndarray) -> Any:
        """One view of the samples at these places. No copy, if their rows follow each other."""
        rows = self.plan.rows_of(places)[view]
        if (np.diff(rows) == 1).all():
            return self.pixels[view][rows[0] : rows[-1] + 1]
        return self.pixels[view][rows.copy()]

    def masks_at(self, view: int, places: np.ndarray) -> np.ndarray:
        """`(n, S, S)` uint8 class numbers that go with `views_at`, from `CropsWithMasks`."""
        masks = np.full((len(places), *self.pixels[view].shape[1:3]), UNLABELLED, np.uint8)
        for row, place in enumerate(places):
            if (of_views := self.metadata[place].mask) is not None:
                masks[row] = of_views[view]
        return masks

    def first(self, count: int) -> "Batch":
        """Those samples alone, with their pixels in their own order."""
        places = np.arange(min(count, len(self.metadata)))
        plan = Plan(self.plan.indices[places], self.plan.seeds[places])
        pixels = [self.views_at(view, places) for view in range(len(self.pixels))]
        return Batch(plan, pixels, self.metadata[:count])


class _Block(NamedTuple):
    """Some of the samples of the batch in a slot."""

    slot: int
    shapes: list[tuple[int, ...]]
    samples: list[Sample]
    seeds: np.ndarray
    rows: np.ndarray  # (views, samples)


class _Rows:
    """Stands for the array of a block's views, and writes to where they lie in the batch."""

    def __init__(self, pixels: np.ndarray, rows: np.ndarray) -> None:
        self._pixels, self._rows = pixels, rows.tolist()
        self.shape = (len(rows), *pixels.shape[1:])

    def __setitem__(self, place: int, view: np.ndarray) -> None:
        self._pixels[self._rows[place]] = view


@dataclass
class _Filler:
    """Each worker gets a copy that shares the ring."""

    reader: Reader
    ring: Ring
    tokenizer: Tokenizer | None

    def __call__(self, block: _Block) -> tuple[list[Metadata], DrawnCaptions | None]:
        views = views_in(self.ring.bytes_of(block.slot), block.shapes)
        dtype = self.reader.cutter.pixels.dtype
        pairs = zip(views, block.rows, strict=False)
        targets: list[Any] = [_Rows(pixels.view(dtype), rows) for pixels, rows in pairs]
        metadata = self.reader.read(block.samples, block.seeds, targets)
        if self.tokenizer is None:
            return metadata, None
        return metadata, draw_captions(metadata, block.seeds[:, 0], self.tokenizer)


class Loader:
    """`share` is the most samples in a plan. `reached` is told the number of each plan that is
    asked for. With a `tokenizer`, a batch has one of each sample's captions as tokens.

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
        wrap: Wrap = as_array,
        reached: Callable[[int], None] = lambda _: None,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        if isinstance(dataset, OwnData):
            reader = replace(reader, items=dataset.items)
        self.dataset, self.workers = dataset, workers
        self._reader, self._wrap, self._reached = reader, wrap, reached
        self._numbers, self._heartbeat = count(), Heartbeat()
        reader.store.storage.beat = self._heartbeat.beat
        self.ring = Ring(reader.cutter, share)
        self._workers = Workers(_Filler(reader, self.ring, tokenizer), workers)
        self._heartbeat.beat(_SECONDS_TO_START * bool(workers))
        batches = self._batches(plans, _block_images(reader.cutter, share) if workers else share)
        # Even with no workers, a thread reads, so that the caller can vote and heed signals.
        self._requests: queue.SimpleQueue[Future[Batch] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(batches,), daemon=True)
        self._thread.start()
        fits = _BYTES_AHEAD // (share * image_bytes(reader.cutter))
        self._ahead = deque(self._request() for _ in range(min(3, max(1, fits)) * bool(workers)))

    def next(self) -> Future[Batch]:
        self._heartbeat.beat()
        self._reached(next(self._numbers))
        self._ahead.append(self._request())
        return self._ahead.popleft()

    def check_alive(self, timeout: float) -> None:
        """Fetching and indexing count as progress, however long they take."""
        if time.monotonic() > self._heartbeat.alive_until + timeout:
            raise Failure(
                f"Loading data has made no progress for {timeout:g} s (train.timeout). "
                "Check the file system that holds it."
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.closed = True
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
                future.set_result(next(batches))
            except Closed:
                future.cancel()
            except Exception as error:
                future.set_exception(error)

    def _batches(self, plans: Iterable[Plan], block_images: int) -> Iterator[Batch]:
        sent: deque[tuple[Batch, int]] = deque()

        def blocks() -> Iterator[_Block]:
            for plan in plans:
                slot, memory = self.ring.take()
                places = np.arange(len(plan.indices))
                batch = Batch(plan, views_in(self._wrap(memory), self._shapes(plan)))
                for first in range(0, max(1, len(places)), block_images):
                    part = places[first : first + block_images]
                    sent.append((batch, slot))
                    yield self._block(plan, slot, part, plan.indices[part])

        drawn: list[DrawnCaptions] = []
        for metadata, captions in self._workers.map(blocks()):
            batch, slot = sent.popleft()
            batch.metadata += metadata
            drawn += [captions] if captions else []
            if len(batch.metadata) == len(batch.plan.indices):
                if drawn:
                    batch.captions = DrawnCaptions(*map(np.concatenate, zip(*drawn, strict=True)))
                    drawn.clear()
                self._mark_unstored(batch, batch.plan.indices, batch.metadata)
                self._replace_bad(batch, slot)
                batch.read_stored()
                yield batch

    def _mark_unstored(self, batch: Batch, indices: np.ndarray, metadata: list[Metadata]) -> None:
        """Where features take the place of pixels, a row of zeros stands for a bad image."""
        if batch.pixels or not (stored := batch.plan.stores.images):
            return
        for place in np.flatnonzero(~stored(indices).any(1)):
            meta, (sample,) = metadata[place], self.dataset.samples(indices[place : place + 1])
            fault = f"{name_of(sample, meta)}: the locked tower's pass could not read its image"
            metadata[place] = meta._replace(fault=meta.fault or fault)

    def _shapes(self, plan: Plan) -> list[tuple[int, ...]]:
        return view_shapes(len(plan.indices), self._reader.cutter, plan.sizes)

    def _block(self, plan: Plan, slot: int, places: np.ndarray, indices: np.ndarray) -> _Block:
        samples = self.dataset.samples(indices)
        return _Block(slot, self._shapes(plan), samples, plan.seeds[places], plan.rows_of(places))

    def _replace_bad(self, batch: Batch, slot: int) -> None:
        plan = batch.plan
        for place, meta in enumerate(batch.metadata):
            if meta.fault is None:
                continue
            batch.faults[int(plan.indices[place])] = meta.fault
            if plan.stand_ins is None:
                continue
            for index in islice(plan.stand_ins(int(plan.indices[place])), _MOST_STAND_INS):
                block = self._block(plan, slot, np.array([place]), np.array([index]))
                ((read, caption),) = self._workers.map([block])
                self._mark_unstored(batch, np.array([index]), read)
                if (other := read[0]).fault is None:
                    break
                batch.faults[index] = other.fault
            else:
                share = self._reader.store.settings.max_bad_share
                raise UserError(
                    f"{meta.fault}. None of {_MOST_STAND_INS} other samples can be read either, "
                    f"far more than the {100 * share:g}% that a run may replace. Check the data."
                )
            batch.metadata[place], batch.stand_ins[place] = other, index
            if batch.captions and caption:
                for rows, own in zip(batch.captions, caption, strict=True):
                    rows[place] = own[0]


def _block_images(cutter: Cutter, share: int) -> int:
    """As few blocks to a share as the limits allow, and those of equal size."""
    most = max(1, min(_BLOCK_IMAGES, _BLOCK_BYTES // image_bytes(cutter)))
    return -(-share // -(-share // most))
