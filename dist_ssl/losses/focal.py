import torch
from torch import Tensor

from dist_ssl.losses.rows import check_reduction, check_tensors, widen


def focal_loss(
    input: Tensor, target: Tensor, alpha: float, gamma: float = 2.0, reduction: str = "mean"
) -> Tensor:
    """`-alpha * (1 - p)^gamma * log(p)`, p being the softmax probability of the true class.

    `input` is `(N, C, *)` logits and `target` is `(N, *)` class numbers. `none` has the target's
    shape.
    """
    check_reduction(reduction)
    check_tensors(input, target)
    if input.dim() < 2 or target.shape != input.shape[:1] + input.shape[2:]:
        raise ValueError(
            f"expected (N, C, *) logits and (N, *) classes, "
            f"got {tuple(input.shape)} and {tuple(target.shape)}"
        )
    if target.is_floating_point():
        raise ValueError(f"target must hold whole class numbers, got {target.dtype}")
    if not gamma >= 0:
        raise ValueError(f"gamma must be 0 or more, got {gamma}")
    log_p = widen(input).log_softmax(1).gather(1, target.long().unsqueeze(1)).squeeze(1)
    # Below gamma = 1 the power has an infinite slope at 0.
    miss = (-log_p.expm1()).clamp(min=torch.finfo(log_p.dtype).tiny)
    losses = -alpha * miss**gamma * log_p
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.mean()
