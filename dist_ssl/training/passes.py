"""Calls a method for one batch, at the run's precision."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.methods.base import Chunk, Clock, Encoded, Method, Networks, Output
from dist_ssl.randomness import Purpose, mix
from dist_ssl.training.chunks import Chunks


@dataclass
class Passes:
    """`chunk` makes the chunk of a number."""

    method: Method
    networks: Networks
    chunks: Chunks
    chunk: Callable[[int], Chunk]
    clock: Clock
    hardware: Hardware

    @property
    def spans_chunks(self) -> bool:
        """Whether the method has a loss on the rows of the whole batch."""
        return type(self.method).forward is not Method.forward

    def encode(self, number: int, *, again: bool = False) -> Encoded:
        """A chunk's rows, without the padding."""
        needs_teacher = not (again and type(self.method).encode is Method.encode)
        networks = self.networks if needs_teacher else self.networks._replace(teacher=None)
        chunk, counts = self.chunk(number), self.chunks.counts[:, number].tolist()
        with self.hardware.autocast():
            encoded = self.method.encode(networks, chunk, self.clock)
        return Encoded(
            *([rows[: counts[view]] for view, rows in enumerate(it)] for it in Encoded(*encoded))
        )

    def loss(self, whole: Encoded) -> Output:
        """Of this rank's share of the batch, in its own order."""
        rank = self.chunks.shares.rank
        self.hardware.seed(int(mix(self.clock.seed, Purpose.PASS, self.clock.step, rank)[0]))
        with self.hardware.autocast():
            loss, projections = self.method(
                list(whole.views), list(whole.teacher_views), self.clock
            )
        return Output(loss + self.loss_of_images(whole) if whole.losses else loss, projections)

    def loss_of_images(self, encoded: Encoded) -> Tensor:
        return torch.cat(list(encoded.losses)).sum() * self.chunks.shares.weight
