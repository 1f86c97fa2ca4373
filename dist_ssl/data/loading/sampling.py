"""Reads a few images of a data set in this process, to learn what its pixels are like."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Config
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.data.loading.loader import Plan
from dist_ssl.data.loading.opening import Demand, Node, open_loader
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.reading import Metadata, name_of
from dist_ssl.randomness import mix, permutation

T = TypeVar("T")
_LEAST_SHARDS, _IMAGES_AT_ONCE = 8, 4


class Seen(NamedTuple, Generic[T]):
    name: str
    meta: Metadata
    result: T


class Inspector(Generic[T]):
    """A cutter that makes no views, and keeps what `look` finds, by sample index."""

    sizes: list[int] = []  # noqa: RUF012
    transform = None

    def __init__(self, look: Callable[[Photo, int], T], pixels: PixelFormat = PHOTOS) -> None:
        self.look, self.pixels = look, pixels
        self.found: dict[int, T] = {}

    def draws(self, seeds: np.ndarray) -> list[Any]:
        return seeds[:, 0].tolist()

    def cut(self, source: Photo, draws: int, only: Sequence[int] | None = None) -> list[np.ndarray]:
        self.found[draws] = self.look(source, draws)
        return []


def first_shard(dataset: Dataset, order: Order | None = None) -> np.ndarray:
    """`(1,)`: the number of the shard that is read first, and so fetched anyway."""
    usable = np.array([bool(shard.count) and not shard.skipped for shard in dataset.shards])
    if order is None:
        return np.flatnonzero(usable)[:1]
    first = next(order.stand_ins(0, int(order.indices(0, range(1))[0]), usable))
    return dataset.shard_numbers(np.array([first]))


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
    dataset: Dataset,
    indices: np.ndarray,
    config: Config,
    look: Callable[[Photo, int], T],
    pixels: PixelFormat = PHOTOS,
    most_bytes: int | None = None,
    *,
    label_field: str | None = None,
    describe: bool = False,
) -> list[Seen[T]]:
    """What `look` makes of the image and the index of each readable sample.

    It ends with the image that takes them past `most_bytes` decoded, but not among the first few.
    """

    def measured(photo: Photo, index: int) -> tuple[T, int]:
        result = look(photo, index)
        return result, _decoded_bytes(photo) if most_bytes else 0

    parts = np.split(indices, range(_IMAGES_AT_ONCE, len(indices), _IMAGES_AT_ONCE))
    shards = np.unique(dataset.shard_numbers(indices)).tolist()
    demand = Demand(
        (Plan(part, part[:, None]) for part in parts), _IMAGES_AT_ONCE, lambda _: shards
    )
    inspector, settings = Inspector(measured, pixels), config.data.model_copy(update={"workers": 0})
    seen: list[Seen[T]] = []
    decoded = 0
    with open_loader(
        dataset, demand, inspector, settings, Node(), describe=describe, label_field=label_field
    ) as loader:
        for part in parts:
            future = loader.next()
            while not wait([future], 0.5).done:
                loader.check_alive(config.train.timeout)
            metadata, samples = future.result().metadata, dataset.samples(part)
            for index, sample, meta in zip(part.tolist(), samples, metadata, strict=True):
                if meta.fault is None:
                    result, size = inspector.found.pop(index)
                    seen.append(Seen(name_of(sample, meta), meta, result))
                    decoded += size
                if most_bytes and decoded > most_bytes and len(seen) >= _IMAGES_AT_ONCE:
                    return seen
    return seen


def _decoded_bytes(photo: Photo) -> int:
    try:
        return math.prod(photo.size) * photo.stored.channels * photo.stored.dtype.itemsize
    except BadImage:  # A stack, whose first page is all that `data.as_photos` takes.
        return math.prod(photo.size) * 3
