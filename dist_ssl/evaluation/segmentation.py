"""Scores a head on patch features against masks: on whole images, at each mask's own size."""

import heapq
import statistics
from collections.abc import Callable, Collection, Generator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_ssl.data.views.masks import WholeWithMask
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.confusion import (
    confusion_table,
    iou_by_class,
    miou_error,
    overlaps,
    predicted_mask,
)
from dist_ssl.evaluation.features import Extractor, faults_to_vote, fingerprints_of, read_batches
from dist_ssl.evaluation.mask_survey import Masked
from dist_ssl.models.tokens import with_patches

# The error is over this many stretches of the data, since neighbouring frames or tiles are alike.
_GROUPS = 32
_WORST, _MOST_FEATURES = 8, 4096
# `(N, side, side, D)` patch features to `(N, K, h, w)` logits.
Head = Callable[[Tensor], Tensor]


class Image(NamedTuple):
    number: int  # its place in `Masked.indices`
    fingerprint: int
    mask: np.ndarray  # (H, W) uint8
    pooled: Tensor  # (D,) on the device
    output: Tensor  # the head's, on the device


class MaskScore(NamedTuple):
    # (K, K) counts of pixels, with a row for each true class.
    table: np.ndarray
    names: tuple[str, ...]
    error: float | None
    images: int
    # How many images were passed over, since the head was fitted on them.
    overlap: int
    # The samples with the lowest share of right pixels.
    worst: list[int]
    # (n, D): this rank's part of a sample of the images' pooled features.
    features: Tensor
    # Those of this rank's scored images.
    fingerprints: list[int]

    @property
    def iou_per_class(self) -> dict[str, float]:
        return {self.names[number]: iou for number, iou in iou_by_class(self.table).items()}

    @property
    def miou(self) -> float:
        return statistics.fmean(iou_by_class(self.table).values())

    @property
    def pixel_accuracy(self) -> float:
        return 100 * int(self.table.trace()) / int(self.table.sum())


def masked_images(extractor: Extractor, data: Masked, head: Head) -> Generator[Image, None, None]:
    """This rank's images, in order. Bad ones are named and left out. A collective."""
    world, spec, size = extractor.world, extractor.spec, extractor.config.eval.batch_size
    # The batches are the same on any number of ranks, and so is their rounding.
    firsts = [number * size for number in world.share(-(-len(data.indices) // size))]
    batches = read_batches(
        data.dataset,
        [data.indices[first : first + size] for first in firsts],
        WholeWithMask(spec.size, pixels=spec.pixels, classes=data.classes),
        extractor.config,
        world,
        f"Patch features of {data.name}",
        describe=False,
        wrap=extractor.hardware.host_pixels,
    )
    network = partial(_through, extractor.backbone, head, extractor.dtype)
    with closing(batches):
        for turn, batch in enumerate(batches):
            with faults_to_vote(world):
                pooled, outputs = extractor.run(network, extractor.usable_pixels(batch))
                fingerprints = fingerprints_of(batch.pixels[0].numpy()).tolist()
                for row, meta in enumerate(batch.metadata):
                    if meta.mask is not None:
                        parts = fingerprints[row], meta.mask, pooled[row], outputs[row]
                        yield Image(firsts[turn] + row, *parts)


def _through(
    backbone: torch.nn.Module, head: Head, dtype: torch.dtype, images: Tensor
) -> tuple[Tensor, Tensor]:
    pooled, patches = with_patches(backbone, images)
    with torch.autocast(images.device.type, enabled=False):
        return pooled.to(dtype), head(patches.to(dtype))


def score_masks(
    extractor: Extractor, data: Masked, head: Head, fitted_on: Collection[int] = ()
) -> MaskScore:
    """Images whose fingerprints are in `fitted_on` are passed over.

    All counts are whole numbers, so the ranks' shares play no part. May raise Unscorable. A
    collective.
    """
    world, classes, total = extractor.world, len(data.classes), len(data.indices)
    table, by_group = np.zeros((classes, classes), int), np.zeros((_GROUPS, 2, classes), int)
    # Taken at once: small tensors kept between the large ones of each image fragment the heap.
    features = torch.empty(min(total, _MOST_FEATURES), extractor.width, dtype=extractor.dtype)
    worst: list[tuple[float, int]] = []
    fingerprints, overlap, kept, stretches = [], 0, 0, data.stretches(_GROUPS)
    with closing(masked_images(extractor, data, head)) as images:
        for image in images:
            if image.fingerprint in fitted_on:
                overlap += 1
                continue
            mask = torch.from_numpy(image.mask).to(world.device)
            own = confusion_table(mask, predicted_mask(image.output, image.mask.shape), classes)
            table += own
            by_group[stretches[image.number]] += overlaps(own)
            fingerprints.append(image.fingerprint)
            if own.any():
                accuracy = own.trace() / own.sum()
                worst = heapq.nsmallest(_WORST, [*worst, (accuracy, image.number)])
            if image.number % -(-total // _MOST_FEATURES) == 0:
                features[kept] = image.pooled
                kept += 1
    table, by_group = np.sum(world.gather(table), 0), np.sum(world.gather(by_group), 0)
    scored, overlap = sum(world.gather(len(fingerprints))), sum(world.gather(overlap))
    if not table.any():
        cause = "only images that the head was fitted on" if overlap else "no labelled pixel"
        raise Unscorable(f"{data.name} has {cause}. Give other images with masks in eval.test.")
    worst = heapq.nsmallest(_WORST, [pair for part in world.gather(worst) for pair in part])
    samples = [int(data.indices[number]) for _, number in worst]
    error, pooled = miou_error(by_group), features[:kept].clone()
    return MaskScore(
        table, data.classes.names, error, scored, overlap, samples, pooled, fingerprints
    )
