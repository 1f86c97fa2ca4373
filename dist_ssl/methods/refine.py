"""SimCLR's loss at the width of the backbone's features, for a backbone that is already trained.

It needs no head: standardising removes what all images' features share, which would otherwise swamp
their cosines. A loss on whole images wears patch features down, so those can be anchored to the
starting model's, as DINOv3 (Siméoni et al., 2025) anchors its Gram matrices.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import NotNegative, Positive, Width
from dist_ssl.console import say
from dist_ssl.distributed.batch_norm import ViewNorm
from dist_ssl.errors import UserError
from dist_ssl.losses.rows import unit_rows, widen
from dist_ssl.methods.base import Chunk, Clock, Encoded, Networks
from dist_ssl.methods.simclr import SimCLR
from dist_ssl.models.heads import mlp
from dist_ssl.models.modes import evaluating
from dist_ssl.models.tokens import as_grid, patch_grid

# The share of a target patch that is the mean of the 3 x 3 around it.
_SMOOTHING = 0.5
# With more patches than this, the anchor gets no stronger.
_FINE_GRID = 256


@fused
def anchor_losses(tokens: Tensor, of_mirrored: Tensor) -> Tensor:
    """Two `(N, P, D)` to `(N,)`: the distance between their matrices of patches' cosines.

    `of_mirrored` are the starting model's, of the mirrored images. They are mirrored back and
    smoothed, so that the target is free of the noise that follows a patch's place.
    """
    maps = widen(as_grid(of_mirrored)).movedim(3, 1).flip(3)
    around = F.avg_pool2d(F.pad(maps, (1, 1, 1, 1), mode="replicate"), 3, stride=1)
    targets = maps.lerp(around, _SMOOTHING).flatten(2).mT
    gaps = (_cosines(tokens) - _cosines(targets)).flatten(1)
    # Not squared, so that a large gap pulls no harder than a small one. The norm grows with the
    # grid: a few coarse patches are the image's own features, which must be free to change.
    return torch.linalg.vector_norm(gaps, dim=1) * min(1, _FINE_GRID / tokens.shape[1])


def _cosines(tokens: Tensor) -> Tensor:
    unit = unit_rows(tokens.flatten(0, 1)).unflatten(0, tokens.shape[:2])
    return widen(unit @ unit.mT)


class Refine(SimCLR):
    class Settings(SimCLR.Settings):
        hidden_dim: Width | None = None  # type: ignore[assignment]
        """null is no head. Either width adds SimCLR's, where a null one is that of the features."""
        out_dim: Width | None = None  # type: ignore[assignment]
        """As `hidden_dim`."""
        temperature: Positive = 0.2
        """Cosine similarities are divided by this."""
        anchor_weight: NotNegative = 0.0
        """Of the loss that keeps patch features as good as they start. Not with `token_drop`."""

    settings: Settings

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__(feature_dim, **settings)
        if self.settings.anchor_weight:
            self.teacher_momentum = 1.0  # So the teacher stays the starting model.

    @staticmethod
    def head(feature_dim: int, settings: SimCLR.Settings) -> nn.Sequential:
        widths = settings.hidden_dim, settings.out_dim
        if not any(widths):
            return nn.Sequential(ViewNorm(feature_dim, affine=False))
        return mlp(feature_dim, *(width or feature_dim for width in widths), output="norm")

    def suit(self, backbone: nn.Module, channels: int, sizes: list[int]) -> None:
        if not self.settings.anchor_weight:
            return
        try:
            with evaluating(backbone):
                patch_grid(backbone, torch.zeros(2, channels, sizes[-1], sizes[-1]))
        except UserError:
            say("The backbone gives no grid of patch features, so there are none to anchor.")
            self.teacher_momentum = None

    def levels(self, batch_size: int) -> tuple[float, float] | None:  # type: ignore[override]
        """The anchor's loss has no worst level that would tell anything."""
        return super().levels(batch_size) if self.teacher_momentum is None else None

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        """Only the first view is anchored, which halves the teacher's work."""
        student, teacher = networks
        if teacher is None or student.handling.token_drop:
            return super().encode(Networks(student, None), chunk, clock)
        (alike, *smaller), first = chunk.by_size, chunk.main.views(0, 1)
        pooled, tokens = student(alike, tokens=True)
        targets = teacher(replace(first, images=first.images.flip(3)), tokens=True).tokens
        assert tokens is not None and targets is not None
        losses = self.settings.anchor_weight * anchor_losses(alike.split(tokens)[0], targets)
        others = [rows for crops in smaller for rows in crops.split(student(crops).pooled)]
        return Encoded(
            [*alike.split(pooled), *others], losses=[losses], metrics={"anchor_loss": losses}
        )
