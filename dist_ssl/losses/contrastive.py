"""Losses that tell a row's partner from other images, in memory linear in the batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.distributed.collectives import Shares
from dist_ssl.losses.rows import (
    check_pairs,
    check_reduction,
    check_temperature,
    partners,
    reduce,
    unit_rows,
)
from dist_ssl.losses.tiles import KeysLogSumExp, NegativesLogSumExp


def contrastive_loss(
    projs: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool = False,
    focal_gamma: float = 0.0,
) -> Tensor:
    """NT-Xent of `(2B, C)` projections: each row must pick its partner among the 2B - 1 others.

    With `gather`, the rows of all ranks are candidates, and ranks may hold different numbers.
    `none` (shape `(2B,)`) and `sum` then cover this rank's rows, and `mean` is scaled so that its
    average over ranks, and the gradient that DDP averages, are those of one process.
    `focal_gamma` weighs each row by (1 - p)^gamma, p being the probability of its partner.
    """
    check_reduction(reduction)
    if not focal_gamma >= 0:
        raise ValueError(f"focal_gamma must be 0 or more, got {focal_gamma}")
    odds, shares = _log_odds_against_partner(projs, temperature, gather)
    losses = -F.logsigmoid(-odds)
    if focal_gamma:
        losses = losses * (focal_gamma * F.logsigmoid(odds)).exp()
    return reduce(losses, reduction, shares)


def decoupled_contrastive_loss(
    projs: Tensor, temperature: float = 1.0, reduction: str = "mean", *, gather: bool = False
) -> Tensor:
    """DCL: as `contrastive_loss`, with the partner left out of the denominator."""
    check_reduction(reduction)
    odds, shares = _log_odds_against_partner(projs, temperature, gather)
    if shares.total < 4:
        raise ValueError("the decoupled loss needs at least two images")
    return reduce(odds, reduction, shares)


def query_key_loss(
    queries: Tensor,
    keys: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool = False,
) -> Tensor:
    """InfoNCE of `(2B, C)` queries: each must pick its image among the B keys of the other view.

    No gradient reaches `keys`. `gather` and `reduction` are as in `contrastive_loss`.
    """
    check_reduction(reduction)
    check_temperature(temperature)
    check_pairs(queries, keys)
    queries = unit_rows(queries)
    keys = unit_rows(keys.detach()).to(queries.dtype)
    shares = Shares.of(queries, gather=gather)
    all_keys = shares.gather(_partners_adjacent(keys))
    first, second = queries.tensor_split(2)
    log_sums = [
        KeysLogSumExp.apply(first, all_keys[1::2], temperature),
        KeysLogSumExp.apply(second, all_keys[0::2], temperature),
    ]
    losses = torch.cat(log_sums) - (queries * partners(keys)).sum(1) / temperature
    return reduce(losses, reduction, shares)


def contrastive_loss_best_worst(batch_size: int, temperature: float) -> tuple[float, float]:
    """Landmarks, not bounds, for the mean of `contrastive_loss` over `batch_size` images.

    Best: partners equal and all else orthogonal. Worst: every row the same.
    """
    check_temperature(temperature)
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    best = math.log1p((2 * batch_size - 2) * math.exp(-1 / temperature))
    return best, math.log(2 * batch_size - 1)


def _partners_adjacent(rows: Tensor) -> Tensor:
    return torch.stack(rows.tensor_split(2), dim=1).flatten(0, 1)


def _log_odds_against_partner(
    projs: Tensor, temperature: float, gather: bool
) -> tuple[Tensor, Shares]:
    """`(2B,)`: log of the negatives' summed exp(logit), less the partner's logit."""
    check_temperature(temperature)
    check_pairs(projs)
    unit = unit_rows(projs)
    shares = Shares.of(unit, gather=gather)
    negatives = NegativesLogSumExp.apply(_partners_adjacent(unit), temperature, shares)
    first, second = unit.tensor_split(2)
    partner = (first * second).sum(1) / temperature
    return (negatives.view(-1, 2).T - partner).flatten(), shares
