"""A fixed sample of the training data, for effective rank and neighbours when there are no labels.

It comes from the first batches, whose shards are needed anyway, and is kept in the run folder, so
that a resume reads no data that it has passed.
"""

import io
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.order import Order
from dist_ssl.data.views.colour import Normalise
from dist_ssl.evaluation.features import Extractor
from dist_ssl.losses.rows import unit_rows
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.tokens import patch_grid
from dist_ssl.runs import folder
from dist_ssl.runs.reporting import pictures
from dist_ssl.storage.disk import Disk

GALLERY = f"{folder.PICTURES}/gallery.npz"
# One image in this many makes a forward pass over the gallery about 0.3% of an epoch.
_ONE_IN = 64
_LEAST, _MOST = 256, 2048
_QUERIES, _NEIGHBOURS = 8, 7
_POWER_STEPS = 20
# Photos are kept as JPEGs, in version 1 of the file. Other views are kept whole, in version 2.
_MOST_WHOLE_BYTES, _LEAST_WHOLE = 128 * 2**20, 16


class Gallery:
    """`pixels` is `(N, S, S, bytes of a pixel)` uint8."""

    def __init__(self, images: list[bytes], spec: BackboneSpec) -> None:
        self._format, shape = spec.pixels, (spec.size, spec.size, spec.pixels.pixel_bytes)
        if spec.pixels.photos:
            self.pixels = np.array([np.asarray(Image.open(io.BytesIO(image))) for image in images])
        else:
            self.pixels = np.array(
                [np.frombuffer(image, np.uint8).reshape(shape) for image in images]
            )

    def features(self, extractor: Extractor) -> Tensor:
        """`(N, D)`."""
        size = extractor.config.eval.batch_size
        firsts = range(0, len(self.pixels), size)
        return torch.cat([extractor.encode(self.pixels[first : first + size]) for first in firsts])

    def neighbours_sheet(self, features: Tensor) -> bytes:
        unit = unit_rows(features)
        queries = self._queries()
        similarities = (unit[queries] @ unit.T).scatter_(1, queries[:, None], torch.inf)
        nearest = similarities.topk(min(1 + _NEIGHBOURS, len(unit))).indices.tolist()
        rows = legible_rows([self.pixels[row] for row in nearest], self._format)
        return pictures.sheet(rows, first_column_apart=True)

    def patches_sheet(self, extractor: Extractor) -> bytes:
        """Some images, and below each its patch features as colours."""
        pixels = self.pixels[self._queries().numpy()]
        parts = torch.from_numpy(pixels).split(extractor.config.eval.batch_size)
        network = partial(patch_grid, extractor.backbone)
        patches = torch.cat([extractor.run(network, part).float().cpu() for part in parts])
        (images,) = legible_rows([pixels], self._format)
        return pictures.sheet([images, patch_colours(patches, images)])

    def _queries(self) -> Tensor:
        return torch.linspace(0, len(self.pixels) - 1, min(_QUERIES, len(self.pixels))).long()


def patch_colours(patches: Tensor, images: np.ndarray) -> list[np.ndarray]:
    """`(N, h, w, D)` to N sheet cells: the first three principal components over all patches.

    Their signs and order can change from step to step. So they are turned to agree best with the
    brightness of the `(N, S, S, 3)` images and with the two axes, which keeps the colours steady.
    """
    count, side = patches.shape[:2]
    rows = patches.flatten(0, 2).double().nan_to_num(0, 0, 0)
    rows = F.pad(rows - rows.mean(0), (0, 3))  # A backbone may have fewer than three features.
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(rows.shape[1], 3, generator=generator, dtype=rows.dtype)
    for _ in range(_POWER_STEPS):  # A whole decomposition would take seconds.
        directions = torch.linalg.qr(rows.T @ (rows @ directions)).Q
    components = rows @ directions
    components /= components.square().mean(0).sqrt().clamp(min=1e-12)
    brightness = F.adaptive_avg_pool2d(torch.from_numpy(images).double().mean(3) / 255, side)
    across = torch.linspace(0, 1, side).expand(count, side, side)
    guides = torch.stack([across.mT, brightness, across], 3).flatten(0, 2)
    left, _, right = torch.linalg.svd(components.T @ guides)
    colours = (1.5 * components @ left @ right).sigmoid().view(count, side, side, 3)
    cells = F.interpolate(colours.movedim(3, 1), pictures.CELL, mode="nearest-exact").movedim(1, 3)
    return list((255 * cells).byte().numpy())


def legible_rows(rows: list[np.ndarray], pixels: PixelFormat) -> list[Any]:
    """Each `(N, S, S, bytes of a pixel)` to `(N, S, S, 3)`, both uint8."""
    scale = Normalise((0,), (1,), torch.device("cpu"), torch.float32, pixels).unit
    images = [scale(torch.from_numpy(row)).permute(0, 2, 3, 1) for row in rows]
    return list(pictures.legible(torch.stack(images).numpy(), pixels))


def open_gallery(store: Disk, dataset: Dataset, order: Order, extractor: Extractor) -> Gallery:
    """A collective. Only the first rank's holds images. One that is lost is sampled again."""
    world, spec = extractor.world, extractor.spec
    empty = Gallery([], spec)
    gallery = world.on_each(lambda: _read(store, spec) if world.is_first else empty)
    if world.vote(gallery is None)[0]:
        parts = world.gather(_collect(dataset, order, extractor))
        images = [image for turn in zip(*parts, strict=True) for part in turn for image in part]
        gallery = world.on_each(lambda: _keep(images, store, spec) if world.is_first else empty)
    assert gallery
    return gallery


def _collect(dataset: Dataset, order: Order, extractor: Extractor) -> list[list[bytes]]:
    """This rank's images of each of the first batches."""
    count = min(max(len(dataset) // _ONE_IN, _LEAST), _MOST)
    size, form = extractor.spec.size, extractor.spec.pixels
    if not form.photos:
        count = min(count, max(_LEAST_WHOLE, _MOST_WHOLE_BYTES // (size**2 * form.pixel_bytes)))
    steps = min(order.steps_per_epoch, max(1, count // order.batch_size))
    positions = extractor.world.share(order.batch_size)
    chosen = np.array(positions) % -(-order.batch_size // count) == 0
    skipped = np.array([shard.skipped for shard in dataset.shards])
    own = [order.indices(step, positions)[chosen] for step in range(steps)]
    own = [indices[~skipped[dataset.shard_numbers(indices)]] for indices in own]
    return [
        [
            pictures.to_jpeg(Image.fromarray(pixels), quality=95)
            if form.photos
            else pixels.tobytes()
            for pixels, meta in zip(batch.pixels[0], batch.metadata, strict=True)
            if meta.fault is None
        ]
        for batch in extractor.batches(dataset, own, "Sampling images", describe=False)
    ]


def _keep(images: list[bytes], store: Disk, spec: BackboneSpec) -> Gallery:
    file, content = io.BytesIO(), np.frombuffer(b"".join(images), np.uint8)
    version = 1 if spec.pixels.photos else 2
    np.savez(file, version=version, content=content, ends=np.cumsum([0, *map(len, images)]))
    with suppress(OSError):  # The next launch samples it again.
        store.put(GALLERY, file.getvalue())
    return Gallery(images, spec)


def _read(store: Disk, spec: BackboneSpec) -> Gallery | None:
    # Whatever is wrong with the file, it is only a copy.
    with suppress(Exception), np.load(io.BytesIO(store.get(GALLERY) or b"")) as arrays:
        content = arrays["content"]
        ends = pairwise(arrays["ends"])
        return Gallery([content[start:stop].tobytes() for start, stop in ends], spec)
    return None
