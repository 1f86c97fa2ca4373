"""Distillation: the student predicts a frozen teacher's centred features, by their cosine."""

import math
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import NotNegative, Width
from dist_ssl.config.methods import ONE_PLAIN_VIEW, FrozenTeacherSettings
from dist_ssl.losses.rows import unit_rows
from dist_ssl.methods.base import Chunk, Clock, Encoded, Method, Networks
from dist_ssl.models.widths import Widths


def cosine_distances(predictions: Tensor, targets: Tensor) -> Tensor:
    """`(..., D)` to `(...)`: 1 minus the cosine."""
    ours, theirs = (unit_rows(rows.flatten(0, -2)) for rows in (predictions, targets))
    return (1 - (ours * theirs).sum(1)).view(targets.shape[:-1])


def on_grid(tokens: Tensor, places: int) -> Tensor:
    """`(N, P, D)` of one square grid to `(N, places, D)` of another."""
    if tokens.shape[1] == places:
        return tokens
    maps = tokens.mT.unflatten(2, (math.isqrt(tokens.shape[1]), -1))
    return F.interpolate(maps, math.isqrt(places), mode="bilinear", antialias=True).flatten(2).mT


class Distill(Method):
    """Every loss is that of a single image, so each chunk runs once.

    What all of a teacher's features share can be most of their length, and tells the student
    nothing. So their mean over a sample of the data, the centre, is taken off.
    """

    takes_one_view = True
    centre: Tensor
    patch_centre: Tensor

    class Settings(FrozenTeacherSettings):
        views: ClassVar = ONE_PLAIN_VIEW | {"min_scale": 0.5}

        hidden_dim: Width | None = None  # type: ignore[assignment]
        out_dim: Width | None = None  # type: ignore[assignment]
        patch_weight: NotNegative = 1.0

        @property
        def matches_patches(self) -> bool:
            return self.teacher_pass == "each_view" and self.patch_weight > 0

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__()
        self.settings = self.Settings(**settings)

    def suit_frozen_teacher(self, student: Widths, teacher: Widths) -> None:
        self.projector = self._head(student.pooled, teacher.pooled)
        self.register_buffer("centre", torch.zeros(teacher.pooled))
        if student.tokens and teacher.tokens:
            self.patch_projector = self._head(student.tokens, teacher.tokens)
            self.register_buffer("patch_centre", torch.zeros(teacher.tokens))

    def _head(self, width: int, teacher_width: int) -> nn.Module:
        if not (hidden := self.settings.hidden_dim):
            return nn.Linear(width, teacher_width)
        return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, teacher_width))

    def set_centres(self, pooled: Tensor, patches: Tensor | None = None) -> None:
        self.centre.copy_(pooled)
        if patches is not None:
            self.patch_centre.copy_(patches)

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        assert chunk.targets
        features = networks.student(chunk.main, tokens=self.settings.matches_patches)
        predictions, losses = self._losses(*features, *chunk.targets)
        return Encoded([predictions], losses=[losses])

    @fused
    def _losses(
        self, pooled: Tensor, tokens: Tensor | None, targets: Tensor, patch_targets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """`(N, C)` predictions and `(N,)` losses. A target of zeros stands for none."""
        predictions = self.projector(pooled)
        losses = cosine_distances(predictions, targets - self.centre) * (targets != 0).any(1)
        if tokens is not None and patch_targets is not None:
            wanted = on_grid(patch_targets - self.patch_centre, tokens.shape[1])
            distances = cosine_distances(self.patch_projector(tokens), wanted)
            losses = losses + self.settings.patch_weight * distances.mean(1)
        return predictions, losses

    def levels(self, batch_size: int) -> tuple[float, float]:
        return 0.0, 1 + self.settings.patch_weight * self.settings.matches_patches
