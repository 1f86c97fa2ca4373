"""A test set taken from the labelled data, and how far a score on a test set can be trusted."""

import math

import numpy as np

from dist_ssl.randomness import permutation

_ONE_IN = 5


def held_out(labels: np.ndarray, fingerprints: np.ndarray) -> np.ndarray:
    """`(N,)` of a whole set, in its own order, to the `(N,)` mask of a fifth of each class.

    Copies count as one image, and go where the first of them goes. A class of two gives one
    image, and a class of one gives none. The choice is by place and not by pixels, so that models
    with other input sizes are scored on the same images.
    """
    _, firsts, image_of_row = np.unique(fingerprints, return_index=True, return_inverse=True)
    classes, lots = labels[firsts], permutation(len(labels))[firsts]
    sizes = np.bincount(classes)
    quotas = np.maximum(np.rint(sizes / _ONE_IN), sizes > 1)
    place_in_class = np.lexsort((lots, classes)).argsort() - (sizes.cumsum() - sizes)[classes]
    return (place_in_class < quotas[classes])[image_of_row]


def standard_error(accuracy: float, images: int) -> float:
    """In points, of an accuracy in percent."""
    return math.sqrt(accuracy * (100 - accuracy) / images)
