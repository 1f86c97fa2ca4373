"""DINOv2 (Oquab et al., 2023): DINO, a loss on masked patches, and KoLeo."""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import AfterValidator
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import NotNegative, Positive, Share
from dist_ssl.distributed.collectives import Shares, all_gather, sum_over_ranks
from dist_ssl.losses.rows import unit_rows, widen
from dist_ssl.methods.base import Chunk, Clock, Encoded, Networks, Output
from dist_ssl.methods.dino import DINO, Prototypes
from dist_ssl.methods.masking import block_masks, most_masked
from dist_ssl.models.tokens import Mask

_LEAST_DISTANCE = 1e-8
_ROWS_AT_ONCE = 512


def patch_losses(student: Tensor, teacher: Tensor, is_masked: Tensor) -> Tensor:
    """Logits `(N, M, K)` and `(N, M)` to `(N,)`: mean cross-entropy where masked, else 0."""
    entropies = -(teacher.softmax(2) * student.log_softmax(2)).sum(2)
    return (entropies * is_masked).sum(1) / is_masked.sum(1).clamp(min=1)


def koleo_losses(features: Tensor, shares: Shares) -> Tensor:
    """`(B, D)` to `(B,)`: -log of the distance to the nearest other unit row of any rank.

    A collective, and so is its backward pass.
    """
    own = unit_rows(features)
    everyone, nearest = all_gather(own, shares), []
    with torch.no_grad():
        for first in range(0, len(own), _ROWS_AT_ONCE):
            # Unlike a product, cdist stays in float32 under autocast.
            distances = torch.cdist(own[first : first + _ROWS_AT_ONCE], everyone)
            distances.diagonal(shares.own.start + first).fill_(torch.inf)
            nearest.append(distances.argmin(1))
    # Unlike indexing, a look-up adds up its gradient in a fixed order.
    return _closeness(own, F.embedding(torch.cat(nearest), everyone))


@fused
def _closeness(rows: Tensor, neighbours: Tensor) -> Tensor:
    return -(torch.linalg.vector_norm(rows - neighbours, dim=1) + _LEAST_DISTANCE).log()


def _in_order(ratios: tuple[float, float]) -> tuple[float, float]:
    if ratios[0] > ratios[1]:
        raise ValueError("the least must come first")
    return ratios


def _no_batch_norm(is_wanted: bool) -> bool:
    if is_wanted:
        raise ValueError("the head runs on each chunk, so its statistics would follow the layout")
    return is_wanted


class ScaledPrototypes(Prototypes):
    """Each has a length that trains."""

    def __init__(self, width: int, count: int, *, bias: bool) -> None:
        super().__init__(width, count, bias=bias)
        self.gain = nn.Parameter(torch.ones(count))

    def vectors(self) -> Tensor:
        return super().vectors() * self.gain[:, None]


class DINOv2(DINO):
    """Class tokens and patches share the head, and each have a centre."""

    prototypes_class = ScaledPrototypes
    patch_centre: Tensor

    class Settings(DINO.Settings):
        head_batch_norm: Annotated[bool, AfterValidator(_no_batch_norm)] = False
        teacher_temperature: Positive = 0.07
        teacher_warmup_epochs: NotNegative = 60.0
        teacher_momentum: Share = 0.992
        freeze_prototypes_epochs: NotNegative = 2.0
        patch_weight: NotNegative = 1.0
        """Of the loss on masked patches."""
        koleo_weight: NotNegative = 0.1
        """Of each main view's KoLeo loss, which spreads the class tokens."""
        mask_probability: Share = 0.5
        """That a main view is masked."""
        mask_ratio: Annotated[tuple[Share, Share], AfterValidator(_in_order)] = (0.1, 0.5)
        """The least and the greatest share of a masked view's patches that is hidden."""

        @classmethod
        def view_defaults(cls, size: int) -> dict[str, Any]:
            return {**super().view_defaults(size), "min_scale": 0.32}

    settings: Settings

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__(feature_dim, **settings)
        self.mask_token = nn.Parameter(torch.zeros(feature_dim))
        self.register_buffer("patch_centre", torch.zeros(self.settings.out_dim))

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        """A teacher's row is its class token, then what the crop adds to the patch centre."""
        student, teacher = networks
        settings, main, (alike, *smaller) = self.settings, chunk.main, chunk.by_size
        assert teacher
        whole = teacher(main, tokens=True)
        assert whole.tokens is not None
        side = math.isqrt(whole.tokens.shape[1])
        masks = block_masks(main, side, settings.mask_probability, settings.mask_ratio)
        masked = student(main, mask=Mask(masks, self.mask_token))
        assert masked.tokens is not None
        # Masked places first, and as many places for each crop as any can have masked.
        places = masks.byte().argsort(dim=1, descending=True, stable=True)
        places = places[:, : max(1, most_masked(side, settings.mask_ratio))]
        losses, for_centre = self._of_patches(
            masked.tokens.take_along_dim(places[..., None], 1),
            whole.tokens.take_along_dim(places[..., None], 1),
            masks.gather(1, places),
            # A copy, since `forward` moves the centre before the last chunk's backward pass.
            self.patch_centre.clone(),
            clock.values["teacher_temperature"],
        )
        losses = losses * settings.patch_weight
        if alike.rows.views > 2:
            smaller.insert(0, alike.views(2, alike.rows.views))
        others = [rows for crops in smaller for rows in crops.split(student(crops).pooled)]
        return Encoded(
            [*main.split(masked.pooled), *others],
            main.split(torch.cat([widen(whole.pooled), for_centre], 1)),
            main.split(losses / 2),
            {"patch_loss": losses},
        )

    @fused
    def _of_patches(
        self,
        tokens: Tensor,
        teacher_tokens: Tensor,
        is_masked: Tensor,
        centre: Tensor,
        teacher_temperature: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """`(N, M, D)` to `(N,)` losses, and `(N, C + 1)`: the sum and the count of the teacher's
        unit projections where masked. Logits are linear in those, and far wider.
        """
        targets = self.teacher_projector(teacher_tokens.flatten(0, 1))
        student = self.prototypes(self.projector(tokens.flatten(0, 1))) / self.settings.temperature
        teacher = (self.teacher_prototypes(targets) - centre) / teacher_temperature
        counted = F.pad(unit_rows(targets), (0, 1), value=1)
        student, teacher, counted = (
            rows.unflatten(0, is_masked.shape) for rows in (student, teacher, counted)
        )
        return patch_losses(student, teacher, is_masked), (counted * is_masked[..., None]).sum(1)

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        width, shares = views[0].shape[1], Shares.of(views[0], gather=clock.shares)
        dino = super().forward(views, [rows[:, :width] for rows in teacher_views], clock)
        self._move_patch_centre(sum_over_ranks(torch.cat(teacher_views)[:, width:].sum(0)))
        koleo = torch.cat([koleo_losses(view, shares) for view in views[:2]]).sum()
        koleo = self.settings.koleo_weight * shares.weight * koleo
        metrics = {"dino_loss": dino.loss, "koleo_loss": koleo}
        return Output(dino.loss + koleo, dino.projections, metrics)

    def _move_patch_centre(self, totals: Tensor) -> None:
        """A batch with no masked patch leaves it where it is."""
        summed, count = totals[:-1], totals[-1]
        mean = (self.teacher_prototypes.vectors() * summed).sum(1) / count.clamp(min=1)
        self.patch_centre.lerp_(mean, count.clamp(max=1) * (1 - self.settings.centre_momentum))

    def levels(self, batch_size: int) -> tuple[float, float]:
        settings, uniform = self.settings, super().levels(batch_size)[1]
        entropies = uniform * (1 + settings.patch_weight * settings.mask_probability)
        koleo = -2 * settings.koleo_weight
        return koleo * math.log(2), entropies + koleo * math.log(_LEAST_DISTANCE)
