"""Which positions of the batch go through the backbone together."""

import numpy as np

from dist_ssl.distributed.collectives import Shares


def chunk_of(positions: np.ndarray, view: int, count: int) -> np.ndarray:
    """Each view is grouped differently: shared batch-norm statistics would give a pair away."""
    return (positions + view * (positions // count)) % count


class Chunks:
    """Every view of every chunk has `length` rows on every rank, some of them padding, so that all
    run one graph. Unless `apart`, the views of an image are in the same chunk.
    """

    def __init__(self, shares: Shares, count: int, views: int, *, apart: bool) -> None:
        self.shares, self.count = shares, count
        positions = np.arange(shares.total)
        groupings = range(views) if apart else [0] * views
        numbers = np.stack([chunk_of(positions, view, count) for view in groupings])
        first_cells = np.repeat(np.arange(len(shares.counts)) * count, shares.counts)
        cells = len(shares.counts) * count
        of_all = np.stack(
            [np.bincount(first_cells + of_view, minlength=cells) for of_view in numbers]
        )
        self.length = int(of_all.max())
        self.has_padding = bool(of_all.min() < self.length)
        # (views, chunks): how many images this rank has.
        self.counts = of_all.reshape(views, -1, count)[:, shares.rank]
        # (views, chunks, length): whether a row is an image, and its place in this rank's share.
        self.present = np.arange(self.length) < self.counts[..., None]
        self.places = np.zeros(self.present.shape, np.int64)
        by_chunk = numbers[:, shares.own].argsort(kind="stable")
        self.places[self.present] = by_chunk.ravel()
        # (views, share): where each place is, once the chunks' images are joined.
        self.rows = by_chunk.argsort()

    @property
    def size(self) -> int:
        """As `train.chunk_size` gives it."""
        return -(-self.shares.total // self.count)
