"""Which positions of the batch go through the backbone together."""

from itertools import pairwise

import numpy as np

from dist_ssl.config.schema import Train


def chunk_of(positions: np.ndarray, view: int, count: int) -> np.ndarray:
    """Each view is grouped differently: shared batch-norm statistics would give a pair away."""
    return (positions + view * (positions // count)) % count


class Chunks:
    """A rank keeps each view's rows sorted by chunk, so that a chunk is one slice of memory."""

    def __init__(self, settings: Train, positions: range, views: int) -> None:
        self.count = -(-settings.batch_size // (settings.chunk_size or settings.batch_size))
        # For each view: the position (within the share) of each row, its inverse, and the slices.
        self.places: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []
        self.slices: list[list[slice]] = []
        for view in range(views):
            numbers = chunk_of(np.array(positions), view, self.count)
            self.places.append(numbers.argsort(kind="stable"))
            self.rows.append(self.places[-1].argsort())
            edges = [0, *np.bincount(numbers, minlength=self.count).cumsum().tolist()]
            self.slices.append([slice(*pair) for pair in pairwise(edges)])
