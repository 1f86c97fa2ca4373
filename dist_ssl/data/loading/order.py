"""Which sample stands where: a pure function of seed, shard counts, batch size, lanes and step.

Each epoch shuffles the shards, and the samples within each, into one sequence. The batch's
positions are split into lanes. With T steps an epoch, the lane of positions [a, b) reads the
items [aT, bT) of the sequence, b - a at each step.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise

import numpy as np

from dist_ssl.errors import UserError
from dist_ssl.randomness import Purpose, mix, permutation

_STAND_INS_PER_SHARD = 4


class Order:
    """Steps count from 0. `positions` are places in the global batch."""

    def __init__(self, counts: np.ndarray, seed: int, batch_size: int, lanes: int) -> None:
        self.counts, self.seed, self.batch_size = counts, seed, batch_size
        self.starts = counts.cumsum() - counts
        self.steps_per_epoch = int(counts.sum()) // batch_size
        if not self.steps_per_epoch:
            raise UserError(
                f"data.train holds {counts.sum():,} samples, fewer than one batch of "
                f"{batch_size:,}. Lower train.batch_size. Large images give a sample for each of "
                "their tiles with data.tile."
            )
        lanes = min(lanes, batch_size)
        self.lane_edges = np.arange(lanes + 1) * batch_size // lanes
        self._sequence = lru_cache(3)(self._shuffle_shards)
        self._rows = lru_cache(2 * lanes + 2)(self._shuffle_rows)

    def epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def lanes_of(self, positions: range) -> np.ndarray:
        return np.searchsorted(self.lane_edges, np.array(positions), side="right") - 1

    def indices(self, step: int, positions: range) -> np.ndarray:
        """`(len(positions),)` sample indices."""
        epoch = self.epoch(step)
        shards, ends = self._sequence(epoch)
        items = self._items(step, positions)
        places = np.searchsorted(ends, items, side="right")
        indices = np.empty(len(items), np.int64)
        # Items rise with positions, so each shard's are adjacent.
        edges = [0, *(np.flatnonzero(np.diff(places)) + 1).tolist(), len(items)]
        for first, last in pairwise(edges):
            shard = int(shards[places[first]])
            offsets = items[first:last] - (ends[places[first]] - self.counts[shard])
            indices[first:last] = self.starts[shard] + self._rows(epoch, shard)[offsets]
        return indices

    def view_seeds(self, step: int, indices: np.ndarray, views: int) -> np.ndarray:
        """`(N, views)` seeds, from which all of a view's random numbers come."""
        return mix(self.seed, Purpose.VIEW, self.epoch(step), indices[:, None], np.arange(views))

    def stand_ins(self, step: int, index: int, usable: np.ndarray) -> Iterator[int]:
        """Samples to try in place of `index`: of its own shard first, which is at hand, then of
        those that its lane reads next. `usable` marks the shards that may be read; one must be.
        """
        epoch = self.epoch(step)
        shards, _ = self._sequence(epoch)
        own = np.searchsorted(self.starts, index, side="right") - 1
        place = int((shards == own).argmax())
        attempt = 0
        while True:
            shard = shards[place % len(shards)]
            place += 1
            for _ in range(_STAND_INS_PER_SHARD * bool(usable[shard])):
                draw = int(mix(self.seed, Purpose.STAND_IN, epoch, index, attempt)[0])
                yield int(self.starts[shard]) + draw % int(self.counts[shard])
                attempt += 1

    def shards_ahead(self, step: int, positions: range, last_step: int) -> list[int]:
        """For each lane of these positions, the shard that it reads now; then, each one's next."""
        shards, ends = self._sequence(self.epoch(step))
        lanes = np.unique(self.lanes_of(positions))
        first, width = self.lane_edges[lanes], np.diff(self.lane_edges)[lanes]
        epoch_start = step - step % self.steps_per_epoch
        lane_starts = first * self.steps_per_epoch
        places = np.searchsorted(ends, lane_starts + (step - epoch_start) * width, side="right")
        steps = min(self.steps_per_epoch, last_step - epoch_start)
        goes_on = ends[places] < lane_starts + steps * width
        ahead = [*shards[places], *shards[places[goes_on] + 1]]
        if last_step > epoch_start + self.steps_per_epoch:
            shards, ends = self._sequence(self.epoch(step) + 1)
            ahead += [*shards[np.searchsorted(ends, lane_starts[~goes_on], side="right")]]
        return list(dict.fromkeys(map(int, ahead)))

    def _items(self, step: int, positions: range) -> np.ndarray:
        lanes = self.lanes_of(positions)
        first, width = self.lane_edges[lanes], np.diff(self.lane_edges)[lanes]
        done = step % self.steps_per_epoch * width
        return first * self.steps_per_epoch + done + np.array(positions) - first

    def _shuffle_shards(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's order of the shards that hold samples, and where each one's items end."""
        filled = np.flatnonzero(self.counts)
        shards = filled[permutation(len(filled), self.seed, Purpose.SHARD_ORDER, epoch)]
        return shards, self.counts[shards].cumsum()

    def _shuffle_rows(self, epoch: int, shard: int) -> np.ndarray:
        start, count = int(self.starts[shard]), int(self.counts[shard])
        return permutation(count, self.seed, Purpose.SAMPLE_ORDER, epoch, start)
