"""A fixed sample of the training data, for effective rank and neighbours when there are no labels.

It comes from the first batches, whose shards are needed anyway, and is kept in the run folder, so
that a resume reads no data that it has passed.
"""

import io
from contextlib import suppress
from itertools import pairwise

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.evaluation.features import Extractor
from dist_ssl.loading.order import Order
from dist_ssl.losses.rows import unit_rows
from dist_ssl.reporting import pictures
from dist_ssl.runs import folder
from dist_ssl.runs.store import Store

GALLERY = f"{folder.PICTURES}/gallery.npz"
# One image in this many makes a forward pass over the gallery about 0.3% of an epoch.
_ONE_IN = 64
_LEAST, _MOST = 256, 2048
_QUERIES, _NEIGHBOURS = 8, 7


class Gallery:
    """`pixels` is `(N, S, S, 3)` uint8."""

    def __init__(self, jpegs: list[bytes]) -> None:
        self.pixels = np.array([np.asarray(Image.open(io.BytesIO(jpeg))) for jpeg in jpegs])

    def features(self, extractor: Extractor) -> Tensor:
        """`(N, D)`."""
        size = extractor.config.eval.batch_size
        firsts = range(0, len(self.pixels), size)
        return torch.cat([extractor.encode(self.pixels[first : first + size]) for first in firsts])

    def neighbours_sheet(self, features: Tensor) -> bytes:
        unit = unit_rows(features)
        queries = torch.linspace(0, len(unit) - 1, min(_QUERIES, len(unit))).long()
        similarities = (unit[queries] @ unit.T).scatter_(1, queries[:, None], torch.inf)
        nearest = similarities.topk(min(1 + _NEIGHBOURS, len(unit))).indices.tolist()
        rows = [list(self.pixels[row]) for row in nearest]
        return pictures.sheet(rows, first_column_apart=True)


def open_gallery(store: Store, dataset: Dataset, order: Order, extractor: Extractor) -> Gallery:
    """A collective. Only the first rank's holds images. One that is lost is sampled again."""
    world = extractor.world
    gallery = world.on_each(lambda: _read(store) if world.is_first else Gallery([]))
    if world.vote(gallery is None)[0]:
        parts = world.gather(_collect(dataset, order, extractor))
        jpegs = [jpeg for turn in zip(*parts, strict=True) for part in turn for jpeg in part]
        gallery = world.on_each(lambda: _keep(jpegs, store) if world.is_first else Gallery([]))
    assert gallery
    return gallery


def _collect(dataset: Dataset, order: Order, extractor: Extractor) -> list[list[bytes]]:
    """This rank's images of each of the first batches."""
    count = min(max(len(dataset) // _ONE_IN, _LEAST), _MOST)
    steps = min(order.steps_per_epoch, max(1, count // order.batch_size))
    positions = extractor.world.share(order.batch_size)
    chosen = np.array(positions) % -(-order.batch_size // count) == 0
    skipped = np.array([shard.skipped for shard in dataset.shards])
    own = [order.indices(step, positions)[chosen] for step in range(steps)]
    own = [indices[~skipped[dataset.shard_numbers(indices)]] for indices in own]
    return [
        [
            pictures.to_jpeg(Image.fromarray(pixels), quality=95)
            for pixels, about in zip(batch.pixels[0], batch.abouts, strict=True)
            if about.fault is None
        ]
        for batch in extractor.batches(dataset, own, "Sampling images", describe=False)
    ]


def _keep(jpegs: list[bytes], store: Store) -> Gallery:
    file, content = io.BytesIO(), np.frombuffer(b"".join(jpegs), np.uint8)
    np.savez(file, version=1, content=content, ends=np.cumsum([0, *map(len, jpegs)]))
    with suppress(OSError):  # The next launch samples it again.
        store.put(GALLERY, file.getvalue())
    return Gallery(jpegs)


def _read(store: Store) -> Gallery | None:
    # Whatever is wrong with the file, it is only a copy.
    with suppress(Exception), np.load(io.BytesIO(store.get(GALLERY) or b"")) as arrays:
        content = arrays["content"]
        return Gallery([content[start:stop].tobytes() for start, stop in pairwise(arrays["ends"])])
    return None
