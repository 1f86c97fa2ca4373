from torch import Tensor

from dist_ssl.compiling import fused
from dist_ssl.distributed.collectives import Shares
from dist_ssl.losses.rows import (
    check_pairs,
    check_reduction,
    partners,
    reduce,
    unit_rows,
    weight_of,
)


def cosine_sim_loss(
    feats: Tensor, projs: Tensor, reduction: str = "mean", *, gather: bool | Shares = False
) -> Tensor:
    """Minus the cosine between each row of `projs` and its partner's row of `feats`.

    Both are `(2B, C)`. No gradient reaches `feats`. With `gather`, `mean` is scaled so that its
    average over ranks is the mean of all ranks' rows.
    """
    check_reduction(reduction)
    check_pairs(feats, projs)
    shares = Shares.of(projs, gather=reduction == "mean" and gather)
    return _negative_cosines(feats.detach(), projs, weight_of(reduction, shares))


@fused
def _negative_cosines(feats: Tensor, projs: Tensor, weight: float | None) -> Tensor:
    return reduce(-(unit_rows(projs) * partners(unit_rows(feats))).sum(1), weight)
