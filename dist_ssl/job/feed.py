"""This rank's share of each training batch, and the count of bad images."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Self

import numpy as np

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.console import say
from dist_ssl.errors import UserError
from dist_ssl.evaluation.features import worker_count
from dist_ssl.loading.fetch_ahead import FetchAhead, check_cache
from dist_ssl.loading.loader import Batch, Loader, Plan, check_shared_memory, ring_bytes
from dist_ssl.loading.order import Order
from dist_ssl.loading.reading import Reader
from dist_ssl.training.step import Step
from dist_ssl.views.geometry import RandomCrops

_MOST_BAD_SHARE, _MOST_BAD_FILES = 0.01, 10


class Feed:
    """Making one is a collective, and so is `next`."""

    def __init__(self, dataset: Dataset, order: Order, step: Step) -> None:
        self.dataset, self.order, self.state, self.world = dataset, order, step.state, step.world
        self.config, self.last_step = step.state.config, step.schedule.last_step
        self.positions = self.world.share(order.batch_size)
        self.workers = worker_count(self.config.data, self.world)
        self.seconds_waited = 0.0
        self._usable = np.array([bool(it.count) and not it.skipped for it in dataset.shards])
        self._rows = step.chunks.rows if step.chunks.count > 1 else None
        store = ShardStore(self.config.data)
        if line := self.world.on_each(partial(self._check_room, store)):
            say(line)
        bad = np.array(sorted(self.state.bad_samples), np.int64)
        self.state.bad_samples = set(bad[self._usable[dataset.shard_numbers(bad)]].tolist())
        reader = Reader(store, RandomCrops(self.config.views))
        plans = self._plans(self.state.step)
        wanted = partial(order.shards_ahead, positions=self.positions, last_step=self.last_step)
        self._stack = ExitStack()
        self._ahead = self._stack.enter_context(FetchAhead(dataset, store, wanted, self.workers))
        self._loader = self._stack.enter_context(
            Loader(
                dataset, plans, reader, len(self.positions), self.workers, step.hardware.host_pixels
            )
        )

    def next(self) -> Batch:
        """This is where the ranks vote before each step."""
        started = time.monotonic()
        self._ahead.reached(self.state.step)
        future = self._loader.next()
        ready_at: list[float] = []

        def check() -> None:
            if not future.done():
                self._loader.check_alive(self.config.train.timeout)
            elif not ready_at and not future.exception():
                ready_at.append(time.monotonic())
                self.world.outbox += future.result().faults.items()

        batch = self.world.wait_for(future, check=check)
        self.seconds_waited += ready_at[0] - started
        self._count_bad()
        return batch

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _check_room(self, store: ShardStore) -> str | None:
        world = self.world
        ring = ring_bytes(self.config.views.sizes, len(self.positions), self.workers)
        check_shared_memory(ring * world.local_size)
        first_rank = world.rank - world.local_rank
        first, last = (
            world.share(self.order.batch_size, rank)
            for rank in (first_rank, min(world.size, first_rank + world.local_size) - 1)
        )
        lanes = np.unique(self.order.lanes_of(range(first.start, last.stop)))
        return check_cache(self.dataset, store, len(lanes))

    def _plans(self, first_step: int) -> Iterator[Plan]:
        for step in range(first_step, self.last_step):
            indices = self.order.indices(step, self.positions)
            seeds = self.order.view_seeds(step, indices, len(self.config.views.sizes))
            stand_ins = partial(self.order.stand_ins, step, usable=self._usable)
            for place in np.flatnonzero(~self._usable[self.dataset.shard_numbers(indices)]):
                indices[place] = next(stand_ins(int(indices[place])))
            yield Plan(indices, seeds, self._rows, stand_ins)

    def _count_bad(self) -> None:
        bad = self.state.bad_samples
        if not self.world.inbox:
            return
        for index, fault in self.world.inbox:
            if index not in bad:
                bad.add(index)
                say(f"Bad image, replaced: {fault}.")
        self.world.inbox.clear()
        if len(bad) > max(_MOST_BAD_FILES, _MOST_BAD_SHARE * len(self.dataset)):
            raise UserError(
                f"{len(bad):,} of {len(self.dataset):,} images cannot be read, more than the 1% "
                "that a run may replace. Remove the files named above, or leave their shards out "
                "with data.skip_shards."
            ).on_all_ranks()
