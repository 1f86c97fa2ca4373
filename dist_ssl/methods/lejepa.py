"""LeJEPA (Balestriero and LeCun, 2025): views agree, and projections look standard normal."""

from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_ssl.compiling import best_form, fused
from dist_ssl.config.fields import Share, Width
from dist_ssl.config.methods import MethodSettings
from dist_ssl.distributed.collectives import Shares, sum_over_ranks
from dist_ssl.losses.rows import no_autocast, unit_rows, widen
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.models.draws import keyed_uniform
from dist_ssl.models.heads import mlp, per_view

_LARGEST_SIZE_WITHOUT_SMALL_CROPS = 64
# Epps and Pulley's test, by the trapezoid rule from -3 to 3. Frequency 0 never has an error.
_SPACING, _KNOTS = 3 / 16, 16


def lejepa_loss(projections: Tensor, directions: Tensor, weight: float, shares: Shares) -> Tensor:
    """Of `(V, B, C)` projections, the two main views first, and `(M, C)` unit directions.

    Its average over ranks is the whole batch's. A collective, though its backward pass is not.
    """
    projections = widen(projections)
    invariance = (projections - projections[:2].mean(0)).square().mean((0, 2)).sum() * shares.weight
    with no_autocast(projections.device):
        own = _WaveSums.apply(projections @ directions.T)
    # Every rank has the whole statistic, and the ranks' gradients are then averaged.
    sums = sum_over_ranks(own) + len(shares.counts) * (own - own.detach())
    return weight * _statistic(sums, shares.total) + (1 - weight) * invariance


def random_directions(draw: Tensor, count: int, like: Tensor) -> Tensor:
    """`(count, C)` at length 1, made on the device from the 32 bits of `draw`."""
    keys = torch.arange(count, device=like.device)
    uniform = keyed_uniform(keys, draw.long(), like.shape[-1]).to(widen(like).dtype)
    return unit_rows(torch.special.ndtri(uniform))


class _WaveSums(torch.autograd.Function):
    """`(V, B, M)` values u to `(frequencies, 2, V, M)`: the sums over B of cos(tu) and sin(tu).

    Autograd would keep 16 tensors of the input's size. This keeps the input.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        ctx.add_slopes, plain = best_form(_add_slopes), values.detach()
        return torch.stack([_wave_sums(plain, frequency) for frequency in _frequencies(values)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        values = ctx.saved_tensors[0].detach()
        slopes = torch.zeros_like(values)
        for frequency, of_sums in zip(_frequencies(values), upstream, strict=True):
            ctx.add_slopes(slopes, values, frequency, of_sums)
        return slopes


def _frequencies(like: Tensor) -> Tensor:
    """As a tensor, so that one compiled function serves them all."""
    return _SPACING * torch.arange(1, _KNOTS + 1, dtype=like.dtype, device=like.device)


@fused
def _wave_sums(values: Tensor, frequency: Tensor) -> Tensor:
    angles = frequency * values
    return torch.stack([angles.cos().sum(1), angles.sin_().sum(1)])


def _add_slopes(slopes: Tensor, values: Tensor, frequency: Tensor, upstream: Tensor) -> None:
    angles, (of_cos, of_sin) = frequency * values, frequency * upstream[:, :, None]
    slopes.addcmul_(angles.cos(), of_sin).addcmul_(angles.sin_(), -of_cos)


@fused
def _statistic(sums: Tensor, images: int) -> Tensor:
    normal, weights = _normal_and_weights(sums)
    cos, sin = (sums / images).flatten(2).unbind(1)
    errors = ((cos - normal[:, None]).square() + sin.square()).mean(1)
    return images * (weights * errors).sum()


def _normal_and_weights(like: Tensor) -> tuple[Tensor, Tensor]:
    """At each frequency: the normal's characteristic function, and what an error there counts."""
    frequencies = _frequencies(like)
    normal = (-frequencies.square() / 2).exp()
    # The trapezoid rule over both signs, in which the last frequency counts half.
    return normal, normal * _SPACING * torch.where(frequencies < frequencies[-1], 2, 1)


class LeJEPA(Method):
    takes_small_crops = True

    class Settings(MethodSettings):
        out_dim: Width = 64
        sigreg_weight: Annotated[Share, Field(gt=0, lt=1)] = 0.05
        """λ: the share of the loss that keeps the projections normal. The rest joins the views."""
        directions: Width = 1024
        """Along how many random directions the projections are tested in each step."""

        @classmethod
        def view_defaults(cls, size: int) -> dict[str, Any]:
            return {
                "min_scale": 0.3,
                "jitter": (0.4, 0.4, 0.2, 0.1),
                "solarize": (0.2, 0.2),
                "small_crops": 6 if size > _LARGEST_SIZE_WITHOUT_SMALL_CROPS else 0,
            }

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__()
        self.settings = self.Settings(**settings)
        hidden_dim, out_dim = self.settings.hidden_dim, self.settings.out_dim
        self.projector = mlp(feature_dim, hidden_dim, hidden_dim, out_dim, output="bias")

    def step_values(self, clock: Clock) -> dict[str, int]:
        return {"draw": clock.generator().initial_seed() % 2**32}

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views).unflatten(0, (len(views), -1))
        directions = random_directions(clock.values["draw"], self.settings.directions, projections)
        shares = Shares.of(views[0], gather=clock.shares)
        loss = lejepa_loss(projections, directions, self.settings.sigreg_weight, shares)
        return Output(loss, projections[:2].flatten(0, 1))

    def levels(self, batch_size: int) -> tuple[float, float]:
        """With equal views: what a normal sample gives on average, and all projections at zero."""
        normal, weights = _normal_and_weights(torch.zeros(0, dtype=torch.float64))
        weights = self.settings.sigreg_weight * weights
        return float(weights @ (1 - normal**2)), batch_size * float(weights @ (1 - normal) ** 2)
