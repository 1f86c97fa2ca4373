"""Calls a method for the staged batch, at the run's precision."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.errors import UserError
from dist_ssl.methods.base import Clock, Encoded, Method, Output
from dist_ssl.models.draws import KeyedDraws, Keys
from dist_ssl.training.inputs import Inputs
from dist_ssl.training.network import Network

_ENCODE_KEYS, _FORWARD_KEYS = 0x3C6EF372, 0x510E527F


@dataclass
class MethodRunner:
    """`seed` is for what `forward` draws from torch's generator."""

    network: Network
    inputs: Inputs
    clock: Clock
    seed: int
    hardware: Hardware

    @property
    def spans_chunks(self) -> bool:
        """Whether the method has a loss on the rows of the whole batch."""
        return type(self.network.method).forward is not Method.forward

    def encode(self, *, again: bool = False) -> Encoded:
        """The staged chunk's rows, without the padding. Its metrics are scalars that add up."""
        method, networks = self.network.method, self.network.adapted
        if again and type(method).encode is Method.encode:
            networks = networks._replace(teacher=None)
        chunk, counts = self.inputs.chunk(), self.inputs.counts
        keys = None
        if self.network.keys_heads_draws:
            rows = chunk.main.keys ^ _ENCODE_KEYS
            keys = Keys(rows, rows[: self.inputs.chunks.length])
        with self._running(keys):
            encoded = Encoded(*method.encode(networks, chunk, self.clock))
        views, teacher_views, losses = (
            [rows[: counts[view]] for view, rows in enumerate(by_view)] for by_view in encoded[:3]
        )
        metrics = {name: self._part_of_mean(name, rows) for name, rows in encoded.metrics.items()}
        return Encoded(views, teacher_views, losses, metrics)

    def loss(self, whole: Encoded) -> Output:
        """Of this rank's share of the batch, in its own order."""
        self.hardware.seed(self.seed)
        keys = None
        if self.network.keys_heads_draws:
            images = self.inputs.of_share()[3] ^ _FORWARD_KEYS
            keys = Keys(images=images, stacked_views=len(whole.views))
        with self._running(keys):
            views, teacher_views = list(whole.views), list(whole.teacher_views)
            loss, projections, metrics = Output(
                *self.network.method(views, teacher_views, self.clock)
            )
        loss = loss + self.loss_of_images(whole) if whole.losses else loss
        return Output(loss, projections, {**whole.metrics, **_scalars(metrics, loss)})

    def loss_of_images(self, encoded: Encoded) -> Tensor:
        return torch.cat(list(encoded.losses)).sum() * self.inputs.chunks.shares.weight

    @contextmanager
    def _running(self, keys: Keys | None) -> Iterator[None]:
        with self.hardware.autocast(), KeyedDraws(keys) if keys else nullcontext():
            yield

    def _part_of_mean(self, name: str, values: Tensor) -> Tensor:
        """This chunk's. Over all chunks and the ranks' average, they give the batch's mean."""
        chunks, counts = self.inputs.chunks, self.inputs.counts
        values = values.detach().to(self.hardware.dtype)
        values = values if values.dim() else values.expand(chunks.length)
        views, left_over = divmod(len(values), chunks.length)
        if values.dim() != 1 or left_over or views > len(counts):
            raise UserError(
                f"The metric {name} of encode has the shape {tuple(values.shape)}. Give one value "
                "for each row of the crops."
            )
        by_view = zip(values.chunk(views), counts, strict=False)
        total = torch.cat([rows[:count] for rows, count in by_view]).sum()
        return total * (chunks.shares.weight / views)


def _scalars(metrics: Mapping[str, Any], like: Tensor) -> dict[str, Tensor]:
    scalars = {}
    for name, value in metrics.items():
        if isinstance(value, Tensor) and value.numel() != 1:
            raise UserError(f"The metric {name} has the shape {tuple(value.shape)}. Give a scalar.")
        is_tensor = isinstance(value, Tensor)
        scalars[name] = value.reshape(()) if is_tensor else like.new_full((), value)
    return scalars
