"""Masks of rectangles over a grid of patches, made on the device in fixed shapes."""

import math

import torch
from torch import Tensor

from dist_ssl.compiling import fused
from dist_ssl.models.adapter import Crops

_LEAST_AREA = 4
_LEAST_ASPECT = 0.3
_FAILURES_IN_A_ROW = 10
# The host cannot ask whether all masks are done. Nearly all are by then.
_ATTEMPTS = 32


def block_masks(crops: Crops, side: int, probability: float, ratios: tuple[float, float]) -> Tensor:
    """`(V * N, side * side)` bool, by each crop's own draws. At most `ratios[1]` of it is set."""
    chance, place = crops.uniform(2).unbind(1)
    shares = ratios[0] + place * (ratios[1] - ratios[0])
    budgets = (shares * side**2).long().clamp(max=most_masked(side, ratios))
    budgets = budgets * (chance < probability)
    masks = torch.zeros(len(budgets), side, side, dtype=torch.bool, device=budgets.device)
    failures = torch.zeros_like(budgets)
    for draws in crops.uniform(4 * _ATTEMPTS, draw=1).unflatten(1, (-1, 4)).unbind(1):
        masks, budgets, failures = _add_a_block(masks, budgets, failures, draws)
    return masks.flatten(1)


def most_masked(side: int, ratios: tuple[float, float]) -> int:
    return int(ratios[1] * side**2)


@fused
def _add_a_block(
    masks: Tensor, budgets: Tensor, failures: Tensor, draws: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One attempt for each `(side, side)` mask, which has `budgets` patches left to hide."""
    # In float64, so that devices do not round a side differently.
    side, draws = masks.shape[1], draws.double()
    area = _LEAST_AREA + draws[:, 0] * (budgets - _LEAST_AREA)
    aspect = ((2 * draws[:, 1] - 1) * math.log(_LEAST_ASPECT)).exp()
    lengths = torch.stack([area * aspect, area / aspect], 1).sqrt().round()
    starts = (draws[:, 2:] * (side - lengths + 1)).floor()
    offsets = torch.arange(side, device=masks.device) - starts[..., None]
    rows, columns = ((offsets >= 0) & (offsets < lengths[..., None])).unbind(1)
    new = rows[:, :, None] & columns[:, None, :] & ~masks
    gain = new.sum((1, 2))
    fits = (lengths < side).all(1) & (gain > 0) & (gain <= budgets)
    taken = fits & (failures < _FAILURES_IN_A_ROW)
    return masks | (new & taken[:, None, None]), budgets - gain * taken, (failures + 1) * ~taken
