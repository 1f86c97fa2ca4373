"""Collectives on the host in log2(ranks) hops, each twice as far as the last.

gloo's own all-reduce and all-gather are rings, with a hop for every rank.
"""

import pickle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class GlooLink:
    """Calls on different channels may run at once."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(), dist.get_world_size()
        self._distances = [2**hop for hop in range((self.size - 1).bit_length())]

    def greatest(self, values: list[int], channel: int = 0) -> list[int]:
        tally = torch.tensor(values, dtype=torch.int64, device="cpu")
        for distance in self._distances:
            tally = torch.maximum(tally, self._pass_on(tally, len(tally), distance, channel))
        return tally.tolist()

    def gather(self, value: T) -> list[T]:
        """Bruck's: a rank holds the values of itself and of ever more of the ranks after it."""
        held = [pickle.dumps(value)]
        for distance in self._distances:
            content = bytearray(pickle.dumps(held[: self.size - distance]))
            length = self._pass_on(torch.tensor([len(content)], device="cpu"), 1, distance)
            heard = self._pass_on(
                torch.frombuffer(content, dtype=torch.uint8), int(length), distance
            )
            held += pickle.loads(heard.numpy().data)
        return [pickle.loads(held[rank - self.rank]) for rank in range(self.size)]

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def _pass_on(self, told: Tensor, length: int, distance: int, channel: int = 0) -> Tensor:
        """Tell the rank `distance` before this one, and hear from the one as far after it."""
        heard = told.new_empty(length)
        for transfer in (
            self.group.recv([heard], (self.rank + distance) % self.size, channel),
            self.group.send([told], (self.rank - distance) % self.size, channel),
        ):
            transfer.wait()
        return heard
