"""Scoring labelled data against itself, and how far a score can be trusted."""

import math
from collections.abc import Sequence

import numpy as np

from dist_ssl.data.loading.reading import Metadata
from dist_ssl.randomness import permutation

FOLDS = 5
# Up to this many images, a fifth is too few to score, and five probes cost little.
MOST_FOR_CROSS_VALIDATION = 2000
# Over fresh draws of a few classes, such scores spread up to 1.3 times as far as independent ones.
_WIDER = 1.25


def units_of(metadata: Sequence[Metadata], fingerprints: np.ndarray) -> np.ndarray:
    """`(N,)` int64. A unit stays on one side: an image's copies, or all of a scene or a series."""
    pairs = zip(metadata, fingerprints.tolist(), strict=True)
    return np.array([meta.place.group if meta.place else own for meta, own in pairs], np.int64)


def held_out(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """`(N,)` of a whole set, in its own order, to the `(N,)` mask of a fifth of each class.

    A class of two units gives one, and a class of one gives none.
    """
    places, _, sizes = _places(labels, units)
    return places < np.where(sizes > 1, np.maximum(np.rint(sizes / FOLDS), 1), 0)


def folds_of(labels: np.ndarray, units: np.ndarray) -> np.ndarray:
    """As `held_out`, to the `(N,)` fold in which each image is scored: -1 in a class of one."""
    places, classes, sizes = _places(labels, units)
    # Each class begins in another fold, so that small classes fill them evenly.
    return np.where(sizes > 1, (places + classes) % FOLDS, -1)


def _places(labels: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's place in a fixed shuffle of its class, that class, and its size.

    A unit counts as one image, and goes where its first row goes. The shuffle is by place and not
    by pixels, so that models with other input sizes are scored on the same images.
    """
    _, firsts, image_of_row = np.unique(units, return_index=True, return_inverse=True)
    classes, lots = labels[firsts], permutation(len(labels))[firsts]
    sizes = np.bincount(classes)
    places = np.lexsort((lots, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    return places[image_of_row], classes[image_of_row], sizes[classes][image_of_row]


def standard_error(accuracy: float, images: int) -> float:
    """In points, of an accuracy in percent."""
    return math.sqrt(accuracy * (100 - accuracy) / images)


def cross_validated_error(accuracy: float, images: int) -> float:
    """Each image helps to score the others, so their results are not independent."""
    return _WIDER * standard_error(accuracy, images)
