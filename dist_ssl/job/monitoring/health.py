"""Measures of features that need no labels."""

import torch
from torch import Tensor

from dist_ssl.distributed.collectives import Shares, sum_over_ranks
from dist_ssl.losses.rows import unit_rows

_ANCHORS = 128


def gram_matrix(features: Tensor) -> Tensor:
    """`(N, D)` to `(D, D)` float64. Those of several parts add up."""
    gram = features.new_zeros(features.shape[1], features.shape[1], dtype=torch.float64)
    for part in features.split(4096):
        gram.addmm_(part.T.double(), part.double())
    return gram


def effective_rank(gram: Tensor) -> float:
    """RankMe (Garrido et al., 2023): exp of the entropy of the features' singular values."""
    if not gram.isfinite().all():
        return float("nan")
    singular = torch.linalg.eigvalsh(gram).clamp(min=0).sqrt()
    if not singular.any():
        return 0.0
    return float(torch.special.entr(singular / singular.sum()).sum().exp())


@torch.no_grad()
def projection_health(
    projections: Tensor, shares: Shares, *, contrastive: bool, views: int = 2
) -> dict[str, Tensor]:
    """Of all ranks' `(views * B, C)` projections; `shares` counts images. A single view has no
    partner. A collective; no host read.
    """
    unit, count = unit_rows(projections), views * shares.total
    by_view = unit.chunk(views)
    partners = (by_view[0] * by_view[-1]).sum()[None] * (views - 1)
    totals = sum_over_ranks(torch.cat([unit.sum(0), unit.square().sum(0), partners]).double())
    sums, squares = totals[:-1].chunk(2)
    deviation = (squares / count - (sums / count).square()).clamp(min=0).sqrt()
    others = sums.square().sum() - squares.sum() - 2 * totals[-1]
    health = {"spread": deviation.mean() * len(deviation) ** 0.5}
    if views == 2:
        health["partner_similarity"] = totals[-1] / shares.total
    health["other_similarity"] = others / (count * (count - views))
    if contrastive and views == 2:
        health["partner_top1"] = _partner_top1(*map(shares.gather, by_view))
    return health


def _partner_top1(first: Tensor, second: Tensor) -> Tensor:
    """For evenly spaced images, against all rows. A tie is a miss, so a collapse scores 0."""
    anchors = torch.arange(0, len(first), -(-len(first) // _ANCHORS), device=first.device)[:, None]
    queries = first[anchors[:, 0]]
    across = queries @ second.T
    rivals = torch.maximum(across, queries @ first.T).scatter_(1, anchors, -torch.inf)
    return 100 * (across.gather(1, anchors)[:, 0] > rivals.amax(1)).double().mean()
