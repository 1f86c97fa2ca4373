"""Losses that tell a row's partner from other images, in memory linear in the batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.compiling import fused
from dist_ssl.distributed.collectives import Shares
from dist_ssl.losses.rows import (
    check_pairs,
    check_reduction,
    check_temperature,
    check_tensors,
    partners,
    reduce,
    unit_rows,
    weight_of,
)
from dist_ssl.losses.tiles import ClassSums, KeysLogSumExp, NegativesLogSumExp


def contrastive_loss(
    projs: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
    focal_gamma: float = 0.0,
) -> Tensor:
    """NT-Xent of `(2B, C)` projections: each row must pick its partner among the 2B - 1 others.

    With `gather`, the rows of all ranks are candidates, and ranks may hold different numbers.
    `none` (shape `(2B,)`) and `sum` then cover this rank's rows, and `mean` is scaled so that its
    average over ranks, and the gradient that DDP averages, are those of one process.
    In a method, pass `gather=clock.shares`, and the ranks need not be asked for their numbers.
    `focal_gamma` weighs each row by (1 - p)^gamma, p being the probability of its partner.
    """
    check_reduction(reduction)
    if not focal_gamma >= 0:
        raise ValueError(f"focal_gamma must be 0 or more, got {focal_gamma}")
    negatives, partner, shares = _log_sums(projs, temperature, gather)
    return _cross_entropy(negatives, partner, focal_gamma, weight_of(reduction, shares))


def decoupled_contrastive_loss(
    projs: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
) -> Tensor:
    """DCL: as `contrastive_loss`, with the partner left out of the denominator."""
    check_reduction(reduction)
    negatives, partner, shares = _log_sums(projs, temperature, gather)
    if shares.total < 4:
        raise ValueError("the decoupled loss needs at least two images")
    return _log_odds(negatives, partner, weight_of(reduction, shares))


def supervised_contrastive_loss(
    projs: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
) -> Tensor:
    """SupCon: as `contrastive_loss`, averaged over all other rows of a row's class as its partner.

    `labels` is `(B,)` whole numbers. An image with a negative one is a class of its own.
    """
    check_reduction(reduction)
    check_tensors(projs, labels)
    if labels.is_floating_point() or labels.shape != (len(projs) // 2,):
        raise ValueError(
            f"expected one whole number for each of {len(projs) // 2} images, got "
            f"{tuple(labels.shape)} of {labels.dtype}"
        )
    negatives, partner, shares = _log_sums(projs, temperature, gather)
    images = Shares.of(labels, gather=gather)
    labels = images.gather(labels.long())
    classes = labels.where(labels >= 0, -1 - torch.arange(len(labels), device=labels.device))
    unit = unit_rows(projs).unflatten(0, (2, len(partner)))
    # A last column of ones counts the rows.
    sums = ClassSums.apply(F.pad(unit, (0, 1), value=1).sum(0), classes, images)
    log_sums = torch.logaddexp(negatives.view(-1, 2).T, partner)
    return _less_the_positives(log_sums, unit, sums, temperature, weight_of(reduction, shares))


def query_key_loss(
    queries: Tensor,
    keys: Tensor,
    temperature: float = 1.0,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
) -> Tensor:
    """InfoNCE of `(2B, C)` queries: each must pick its image among the B keys of the other view.

    No gradient reaches `keys`. `gather` and `reduction` are as in `contrastive_loss`.
    """
    check_reduction(reduction)
    check_temperature(temperature)
    check_pairs(queries, keys)
    shares = Shares.of(queries, gather=gather)
    queries, keys, partner = _queries_and_keys(queries, keys.detach(), temperature)
    all_keys = shares.gather(keys)
    first, second = queries.tensor_split(2)
    log_sums = [
        KeysLogSumExp.apply(first, all_keys[1::2], temperature),
        KeysLogSumExp.apply(second, all_keys[0::2], temperature),
    ]
    return _less_the_partner(log_sums, partner, weight_of(reduction, shares))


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


def _log_sums(
    projs: Tensor, temperature: float, gather: bool | Shares
) -> tuple[Tensor, Tensor, Shares]:
    """`(2B,)` log-sum-exps over the negatives, partners adjacent, and `(B,)` partner logits."""
    check_temperature(temperature)
    check_pairs(projs)
    shares = Shares.of(projs, gather=gather)
    rows, partner = _rows_and_partner(projs, temperature)
    return NegativesLogSumExp.apply(rows, temperature, shares), partner, shares


@fused
def _rows_and_partner(projs: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    unit = unit_rows(projs)
    first, second = unit.tensor_split(2)
    return _partners_adjacent(unit), (first * second).sum(1) / temperature


@fused
def _log_odds(negatives: Tensor, partner: Tensor, weight: float | None) -> Tensor:
    return reduce((negatives.view(-1, 2).T - partner).flatten(), weight)


@fused
def _cross_entropy(
    negatives: Tensor, partner: Tensor, focal_gamma: float, weight: float | None
) -> Tensor:
    odds = _log_odds(negatives, partner, None)
    losses = -F.logsigmoid(-odds)
    if focal_gamma:
        losses = losses * (focal_gamma * F.logsigmoid(odds)).exp()
    return reduce(losses, weight)


@fused
def _less_the_positives(
    log_sums: Tensor, unit: Tensor, sums: Tensor, temperature: float, weight: float | None
) -> Tensor:
    """A row's mean cosine with its positives is its product with their mean."""
    means = (sums[:, :-1] - unit) / (sums[:, -1:] - 1)
    return reduce((log_sums - (unit * means).sum(2) / temperature).flatten(), weight)


@fused
def _queries_and_keys(
    queries: Tensor, keys: Tensor, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    queries = unit_rows(queries)
    keys = unit_rows(keys).to(queries.dtype)
    return queries, _partners_adjacent(keys), (queries * partners(keys)).sum(1) / temperature


@fused
def _less_the_partner(log_sums: list[Tensor], partner: Tensor, weight: float | None) -> Tensor:
    return reduce(torch.cat(log_sums) - partner, weight)
