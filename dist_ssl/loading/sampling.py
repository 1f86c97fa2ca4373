"""Reads a few images of a data set in this process, to learn what its pixels are like."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import wait
from typing import Any, Generic, TypeVar

import numpy as np

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.config.pixel_format import PHOTOS
from dist_ssl.config.schema import Config
from dist_ssl.decoding.images import Photo
from dist_ssl.loading.loader import Plan
from dist_ssl.loading.opening import Demand, Node, open_loader
from dist_ssl.loading.reading import name_of
from dist_ssl.randomness import mix, permutation

T = TypeVar("T")
_LEAST_SHARDS, _IMAGES_AT_ONCE = 8, 32


class Looker(Generic[T]):
    """A cutter that makes no views, and keeps what `look` finds, by sample index."""

    sizes: list[int] = []  # noqa: RUF012
    pixels, transform = PHOTOS, None

    def __init__(self, look: Callable[[Photo, int], T]) -> None:
        self.look = look
        self.found: dict[int, T] = {}

    def draws(self, seeds: np.ndarray) -> list[Any]:
        return seeds[:, 0].tolist()

    def cut(self, source: Photo, draws: int, only: Sequence[int] | None = None) -> list[np.ndarray]:
        self.found[draws] = self.look(source, draws)
        return []


def spread_shards(dataset: Dataset, images: int) -> np.ndarray:
    """The numbers of a few shards from all over the data. Each may have to be fetched whole."""
    counts = dataset.counts * [not shard.skipped for shard in dataset.shards]
    wanted = max(_LEAST_SHARDS, images * np.count_nonzero(counts) // counts.sum())
    middles = (np.arange(wanted) + 0.5) * counts.sum() / wanted
    return np.unique(np.searchsorted(counts.cumsum(), middles, side="right"))


def spread_indices(dataset: Dataset, shards: np.ndarray, images: int) -> np.ndarray:
    """At most `images` samples of these shards, in an order of which any start is well spread."""
    ends = dataset.counts[shards].cumsum()
    count = min(images, int(ends[-1]))
    edges = np.arange(count + 1) * ends[-1] // count
    places = edges[:-1] + (mix(edges[:-1]) >> np.uint64(1)).astype(np.int64) % np.diff(edges)
    which = np.searchsorted(ends, places, side="right")
    return (dataset.starts[shards[which] + 1] - ends[which] + places)[permutation(count)]


def look_at(
    dataset: Dataset, indices: np.ndarray, config: Config, look: Callable[[Photo, int], T]
) -> Generator[tuple[str, T], None, None]:
    """For each readable sample, its name and what `look` makes of its image and its index."""
    parts = np.array_split(indices, -(-len(indices) // _IMAGES_AT_ONCE))
    shards = np.unique(dataset.shard_numbers(indices)).tolist()
    demand = Demand((Plan(it, it[:, None]) for it in parts), _IMAGES_AT_ONCE, lambda _: shards)
    looker, settings = Looker(look), config.data.model_copy(update={"workers": 0})
    with open_loader(dataset, demand, looker, settings, Node()) as loader:
        for part in parts:
            future = loader.next()
            while not wait([future], 0.5).done:
                loader.check_alive(config.train.timeout)
            abouts, samples = future.result().abouts, dataset.samples(part)
            for index, sample, about in zip(part.tolist(), samples, abouts, strict=True):
                if about.fault is None:
                    yield name_of(sample, about), looker.found.pop(index)
