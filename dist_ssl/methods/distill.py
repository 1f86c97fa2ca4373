"""Distillation: the student predicts a frozen teacher's centred features, by their cosine."""

import math
from contextlib import suppress
from typing import Annotated, ClassVar, Literal, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import AnyModel, Count, LocalPath, NotNegative, Width
from dist_ssl.config.methods import MethodSettings
from dist_ssl.errors import UserError
from dist_ssl.losses.rows import unit_rows
from dist_ssl.methods.base import Chunk, Clock, Encoded, Method, Networks
from dist_ssl.models.backbones import BackboneSpec, feature_width
from dist_ssl.models.tokens import token_reader


class Widths(NamedTuple):
    pooled: int
    # None where patches are not matched.
    tokens: int | None = None


def widths_of(backbone: nn.Module, spec: BackboneSpec, *, tokens: bool) -> Widths:
    """Of a backbone on the CPU, which is left as it was."""
    channels, was_training = spec.pixels.channels, backbone.training
    pooled = feature_width(backbone, spec.name, [spec.size], channels)
    if not tokens:
        return Widths(pooled)
    found = None
    with torch.no_grad(), suppress(UserError):
        read = token_reader(backbone.eval(), hides_patches=False)
        found = read(backbone, torch.zeros(2, channels, spec.size, spec.size), None, None).tokens
    backbone.train(was_training)
    if found is None or math.isqrt(found.shape[1]) ** 2 != found.shape[1]:
        raise UserError(
            f"{spec.name} gives no square grid of patch features, as timm's models do. Set "
            "method.patch_weight=0, or method.teacher_pass=once."
        )
    return Widths(pooled, found.shape[2])


def cosine_distances(predictions: Tensor, targets: Tensor) -> Tensor:
    """`(..., D)` to `(...)`: 1 minus the cosine."""
    ours, theirs = (unit_rows(it.flatten(0, -2)) for it in (predictions, targets))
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

    class Settings(MethodSettings):
        views: ClassVar = {
            "main_crops": 1,
            "min_scale": 0.5,
            "jitter": (0.0, 0.0, 0.0, 0.0),
            "grey": 0.0,
            "blur": (0.0, 0.0),
        }

        hidden_dim: Width | None = None  # type: ignore[assignment]
        out_dim: Width | None = None  # type: ignore[assignment]
        teacher: AnyModel = "timm/vit_small_patch14_dinov2.lvd142m"
        """A pretrained model's name, a run folder, a checkpoint or an export."""
        teacher_size: Annotated[Count, Field(le=4096)] | None = None
        """The side of the teacher's input; null is its usual one, at most 224 if pretrained."""
        teacher_pass: Literal["once", "each_view"] = "once"
        """`once` keeps each image's pooled feature on disk. `each_view` matches patches too."""
        teacher_cache: LocalPath | None = None
        """A folder in which runs share the features of `once`. They are known by their pixels."""
        patch_weight: NotNegative = 1.0

        @property
        def matches_patches(self) -> bool:
            return self.teacher_pass == "each_view" and self.patch_weight > 0

    def __init__(self, feature_dim: int, settings: Settings) -> None:
        super().__init__()
        self.settings = settings

    def make_heads(self, student: Widths, teacher: Widths) -> None:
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
