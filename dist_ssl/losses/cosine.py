from torch import Tensor

from dist_ssl.distributed.collectives import Shares
from dist_ssl.losses.rows import check_pairs, check_reduction, partners, reduce, unit_rows


def cosine_sim_loss(
    feats: Tensor, projs: Tensor, reduction: str = "mean", *, gather: bool = False
) -> Tensor:
    """Minus the cosine between each row of `projs` and its partner's row of `feats`.

    Both are `(2B, C)`. No gradient reaches `feats`. With `gather`, `mean` is scaled so that its
    average over ranks is the mean of all ranks' rows.
    """
    check_reduction(reduction)
    check_pairs(feats, projs)
    losses = -(unit_rows(projs) * partners(unit_rows(feats.detach()))).sum(1)
    return reduce(losses, reduction, Shares.of(losses, gather=gather and reduction == "mean"))
