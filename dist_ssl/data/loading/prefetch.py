"""Gets shards ready before the loader needs them, and says what room that takes."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Self

from dist_ssl.console import count_bytes
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.loading.heartbeat import SECONDS_TO_END, Closed
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.distributed.processes.workers import Workers
from dist_ssl.errors import Failure
from dist_ssl.storage.faults import FileFault

_DOWNLOADS_AT_ONCE = 4


def check_cache(dataset: Dataset, store: ShardStore, lanes: int) -> str | None:
    """Refuse a cache that is too small for a node with `lanes`. Return a line on what it needs."""
    shards = (shard for shard in dataset.shards if shard.url not in dataset.folders)
    cached = [shard for shard in shards if shard.needs_cache and shard.count and not shard.skipped]
    if not cached:
        return None
    known = [shard for shard in cached if shard.unpacked_size or shard.size]
    known_bytes = sum(shard.unpacked_size or shard.size or 0 for shard in known)
    per_sample = known_bytes / max(1, sum(shard.count or 0 for shard in known))
    sizes = [
        shard.unpacked_size or shard.size or int(per_sample * (shard.count or 0))
        for shard in cached
    ]
    # Even one shard needs room for its compressed form and its index while it arrives.
    need = max(min(2 * lanes * max(sizes), sum(sizes)), 3 * max(sizes))
    if need > (limit := store.cache.limit()):
        raise store.cache.too_small(need)
    return (
        f"Shard cache {store.cache.folder}: needs {count_bytes(need)} of disk, may use "
        f"{count_bytes(limit)}; all shards take {count_bytes(sum(sizes))}."
    )


class Prefetcher:
    """`wanted(step)` gives the shards that this rank reads at that step, then the next ones."""

    def __init__(
        self, dataset: Dataset, store: ShardStore, wanted: Callable[[int], list[int]], workers: int
    ) -> None:
        self._dataset, self._wanted = dataset, wanted
        # Indexing a local tar is Python's work: worth doing early only in another process.
        self._early = {
            number
            for number, shard in enumerate(dataset.shards)
            if not shard.skipped
            and shard.url not in dataset.folders
            and not isinstance(dataset, OwnData)
            and (workers or shard.needs_cache)
        }
        self._workers = Workers(partial(_prepare, store=store), min(1, workers, len(self._early)))
        self._steps: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        if self._early:
            self._thread.start()

    def reached(self, step: int) -> None:
        if self._early:
            self._steps.put(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._steps.put(None)
        self._workers.kill()
        if self._early:
            self._thread.join(SECONDS_TO_END)
        self._workers.close()

    def _follow(self) -> None:
        held: set[int] = set()
        while (step := self._steps.get()) is not None:
            if not self._steps.empty():
                continue
            wanted = [number for number in self._wanted(step) if number in self._early]
            done = [self._dataset.shards[number] for number in held.difference(wanted)]
            new = [self._dataset.shards[number] for number in wanted if number not in held]
            held = set(wanted)
            if done or new:
                with suppress(Failure, Closed):
                    list(self._workers.map([(done, new)]))


def _prepare(shards: tuple[list[Shard], list[Shard]], store: ShardStore) -> None:
    # A fault is reported when the loader needs the shard, so always at the same step.
    def fetch(shard: Shard) -> None:
        with suppress(FileFault, Failure), store.open(shard):
            pass

    for shard in shards[0]:
        with suppress(FileFault, Failure):
            store.retire(shard)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, shards[1]))
