"""Runs a backbone over a data set, shared among the ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.config.schema import Config, Data
from dist_ssl.console import progress, say
from dist_ssl.distributed.world import World, finished
from dist_ssl.loading.fetch_ahead import FetchAhead
from dist_ssl.loading.loader import Batch, Loader, Plan, check_shared_memory, ring_bytes
from dist_ssl.loading.reading import About, Reader
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.processes.workers import usable_cores
from dist_ssl.trained.opening import centre_crop
from dist_ssl.views.colour import Normalise

_MOST_WORKERS = 16
_IMAGES_WORTH_A_WORKER = 2048


def worker_count(settings: Data, world: World) -> int:
    if settings.workers != "auto":
        return settings.workers
    cores = max(1, usable_cores() // world.local_size)
    # On a CPU the model needs most cores for itself.
    return min(
        _MOST_WORKERS, max(1, cores - 1) if world.device.type == "cuda" else (cores + 2) // 4
    )


def readable_blocks(dataset: Dataset, size: int) -> list[range]:
    """Runs of at most `size` sample indices, the same on any number of ranks."""
    blocks, start = [], 0
    for number in [*(n for n, it in enumerate(dataset.shards) if it.skipped), len(dataset.shards)]:
        stop = int(dataset.starts[number])
        blocks += [range(first, min(first + size, stop)) for first in range(start, stop, size)]
        start = int(dataset.starts[min(number + 1, len(dataset.shards))])
    return blocks


class Block(NamedTuple):
    """The samples that could be read."""

    indices: np.ndarray
    abouts: list[About]
    features: Tensor  # (n, D) on the host


@dataclass
class Extractor:
    backbone: nn.Module
    spec: BackboneSpec
    config: Config
    world: World
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self.cutter = centre_crop(self.spec, self.config.eval.fit)
        self._normalise = Normalise(self.spec.mean, self.spec.std, self.world.device, self.dtype)
        self._named: set[str] = set()

    @cached_property
    def width(self) -> int:
        return self.encode(np.zeros((1, self.spec.size, self.spec.size, 3), np.uint8)).shape[1]

    @torch.no_grad()
    def encode(self, pixels: np.ndarray) -> Tensor:
        """`(N, S, S, 3)` uint8 to `(N, D)` on the host. The backbone must be in eval mode."""
        images = self._normalise(torch.from_numpy(pixels).to(self.world.device))
        return self.backbone(images).cpu()

    def batches(
        self,
        dataset: Dataset,
        own: Sequence[np.ndarray | range],
        label: str,
        *,
        describe: bool = True,
    ) -> Iterator[Batch]:
        """Load this rank's runs of indices. A collective: all ranks must run it to its end."""
        world, settings = self.world, self.config.data
        store = ShardStore(settings)
        reader = Reader(store, self.cutter, describe, self.config.eval.label_field)
        # A few images are read sooner than a process starts.
        few = settings.workers == "auto" and sum(map(len, own)) <= _IMAGES_WORTH_A_WORKER
        workers = 0 if few else min(worker_count(settings, world), len(own) // 2)
        share = max(map(len, own), default=1) or 1
        world.on_each(lambda: check_shared_memory(ring_bytes([self.spec.size], share, workers)))
        plans = (Plan(np.asarray(it, np.int64), np.zeros((len(it), 1))) for it in own)

        def wanted(turn: int) -> list[int]:
            now = np.unique(dataset.shard_numbers(np.asarray(own[turn], np.int64))).tolist()
            # Ranges go through the data in order, so they come to the next shard.
            goes_on = isinstance(own[-1], range) and dataset.starts[now[-1] + 1] < own[-1].stop
            return [*now, now[-1] + 1] if goes_on else now

        with (
            Loader(dataset, plans, reader, share, workers) as loader,
            FetchAhead(dataset, store, wanted, workers) as ahead,
            progress(label, len(own)) as advance,
        ):
            for turn in range(max(world.gather(len(own)))):
                if turn >= len(own):
                    world.wait_for(finished(None))
                    continue
                ahead.reached(turn)
                check = partial(loader.check_alive, self.config.train.timeout)
                yield world.wait_for(loader.next(), check=check)
                advance()

    def blocks(self, dataset: Dataset, own: list[range], label: str) -> Iterator[Block]:
        """As `batches`, but with features. Bad images are named and left out."""
        for batch in self.batches(dataset, own, label):
            for fault in batch.faults.values():
                if fault not in self._named:
                    self._named.add(fault)
                    say(f"Left out {fault}.", any_rank=True)
            good = np.array([about.fault is None for about in batch.abouts])
            batch.pixels[0][~good] = 0
            abouts = [about for about in batch.abouts if about.fault is None]
            yield Block(batch.plan.indices[good], abouts, self.encode(batch.pixels[0])[good])
