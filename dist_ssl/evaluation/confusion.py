"""Counts of true against predicted classes, and the scores that follow from them."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.config.mask_classes import UNLABELLED

_LOGITS_AT_ONCE = 2**24


class Accuracy(NamedTuple):
    """In percent: of all images, the mean over the classes, and of each class that has images."""

    top1: float
    balanced: float
    per_class: dict[str, float]


def accuracy_of(classes: Sequence[str], hits: list[int], totals: list[int]) -> Accuracy:
    by_class = zip(classes, hits, totals, strict=True)
    per_class = {name: 100 * right / total for name, right, total in by_class if total}
    return Accuracy(100 * sum(hits) / sum(totals), statistics.fmean(per_class.values()), per_class)


def predicted_mask(logits: Tensor, shape: tuple[int, int]) -> Tensor:
    """`(K, h, w)` to `(H, W)` uint8: the class whose bilinearly resized logit is the greatest."""
    step = max(1, _LOGITS_AT_ONCE // math.prod(shape))
    best, classes = _greatest(logits[:step], shape)
    for first in range(step, len(logits), step):
        top, places = _greatest(logits[first : first + step], shape)
        classes = torch.where(top > best, places + first, classes)
        best = torch.maximum(best, top)
    return classes.to(torch.uint8)


def _greatest(logits: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    # With the classes last, both steps are several times quicker on a CPU.
    maps = logits[None].contiguous(memory_format=torch.channels_last)
    best, places = F.interpolate(maps, shape, mode="bilinear")[0].movedim(0, 2).max(2)
    return best, places


def confusion_table(mask: Tensor, predicted: Tensor, classes: int) -> np.ndarray:
    """Two `(H, W)` uint8 masks to `(K, K)` counts of pixels, with a row for each true class."""
    cells = mask.flatten().int() * classes + predicted.flatten()
    counts = cells.bincount(minlength=(UNLABELLED + 1) * classes)
    return counts.view(-1, classes)[:classes].cpu().numpy()


def overlaps(table: np.ndarray) -> np.ndarray:
    """`(K, K)` to `(2, K)`: each class's intersection and union."""
    return np.stack([table.diagonal(), table.sum(0) + table.sum(1) - table.diagonal()])


def iou_by_class(table: np.ndarray) -> dict[int, float]:
    """In percent. As in scikit-learn, a class that is neither present nor predicted has none."""
    both, either = overlaps(table).tolist()
    return {number: 100 * both[number] / union for number, union in enumerate(either) if union}


def miou_error(by_group: np.ndarray) -> float | None:
    """The jackknife's standard error in points, from `(groups, 2, K)` `overlaps`.

    None if only one group has pixels.
    """
    groups = by_group[by_group[:, 1].any(1)][..., by_group[:, 1].any(0)]
    if len(groups) < 2:
        return None
    whole = groups.sum(0)
    both, either = np.moveaxis(whole - groups, 1, 0)
    # A class that only one group holds keeps its score when that group is left out.
    ious = np.where(either > 0, both / np.maximum(either, 1), whole[0] / whole[1])
    return 100 * math.sqrt((len(groups) - 1) * ious.mean(1).var())
