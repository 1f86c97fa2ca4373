"""Puts a loader together with all that it needs, for training and for evaluation alike."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dist_ssl.config.schema import Data
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.loader import Loader, Plan, Wrap, as_array
from dist_ssl.data.loading.prefetch import Prefetcher, check_cache
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import Cutter
from dist_ssl.distributed.processes.workers import usable_cores
from dist_ssl.models.tokenizer import Tokenizer

_MOST_WORKERS = 16
_IMAGES_WORTH_A_WORKER = 2048


@dataclass(frozen=True)
class Node:
    """The machine that this rank shares with others."""

    ranks: int = 1
    has_gpu: bool = False
    # Runs a check on every rank, so that all of them fail if one does.
    on_each: Callable[[Callable[[], Any]], Any] = lambda check: check()


@dataclass(frozen=True)
class Demand:
    """What a rank is going to read."""

    plans: Iterable[Plan]
    # The most samples in a plan.
    share: int
    # For the plan of this number, from 0: the shards that it reads, then those that come next.
    shards: Callable[[int], list[int]]
    # The samples of all plans. Given for a short pass, which is worth fewer workers.
    total: int | None = None
    # The places in the data that the node's ranks read at once. With 0, the cache is not checked.
    lanes: int = 0


def worker_count(settings: Data, node: Node, demand: Demand) -> int:
    if settings.workers != "auto":
        count = settings.workers
    elif demand.total is not None and demand.total <= _IMAGES_WORTH_A_WORKER:
        count = 0
    else:
        cores = max(1, usable_cores() // node.ranks)
        # On a CPU the model needs most cores for itself.
        count = min(_MOST_WORKERS, max(1, cores - 1) if node.has_gpu else (cores + 2) // 4)
    return count if demand.total is None else min(count, -(-demand.total // demand.share) // 2)


@contextmanager
def open_loader(
    dataset: Dataset,
    demand: Demand,
    cutter: Cutter,
    settings: Data,
    node: Node,
    *,
    describe: bool = False,
    label_field: str | None = None,
    tokenizer: Tokenizer | None = None,
    wrap: Wrap = as_array,
) -> Iterator[Loader]:
    """Calls `node.on_each` once. With `describe`, a batch's `metadata` has labels and paths.
    With a `tokenizer`, the workers draw one of each sample's captions, and tokenise it.
    """
    store, workers = ShardStore(settings), worker_count(settings, node, demand)

    def check_room() -> str | None:
        return check_cache(dataset, store, demand.lanes) if demand.lanes else None

    if line := node.on_each(check_room):
        say(line)
    reader = Reader(
        store,
        cutter,
        describe,
        label_field,
        former_labels=dataset.selection.is_former,
        captions=dataset.selection.captions,
    )
    with (
        Prefetcher(dataset, store, demand.shards, workers) as ahead,
        Loader(
            dataset, demand.plans, reader, demand.share, workers, wrap, ahead.reached, tokenizer
        ) as loader,
    ):
        yield loader
