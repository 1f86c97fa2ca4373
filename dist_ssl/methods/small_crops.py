"""A loss of two views, extended to small crops. Its levels stay what they were.

`rows` is `(V * B, C)`, one view after the other, and `loss` takes `(2B, C)`. Each small crop adds
one term, which counts as much as that of the main views.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor], Tensor]


def mean_over_pairs(loss: Loss, rows: Tensor, views: int) -> Tensor:
    """For a loss between a pair's halves. The main views take turns as a small crop's partner."""
    each = rows.chunk(views)
    return _mean(loss, rows, [(each[1 - view % 2], each[view]) for view in range(2, views)])


def mean_over_queries(loss: Loss, rows: Tensor, views: int) -> Tensor:
    """For a loss that has targets for the main views. Each small crop must predict both."""
    return _mean(loss, rows, [(crop, crop) for crop in rows.chunk(views)[2:]])


def main_rows(rows: Tensor, views: int) -> Tensor:
    return rows[: 2 * len(rows) // views]


def _mean(loss: Loss, rows: Tensor, pairs: list[tuple[Tensor, Tensor]]) -> Tensor:
    if not pairs:
        return loss(rows)
    inputs = [main_rows(rows, 2 + len(pairs)), *map(torch.cat, pairs)]
    return torch.stack(list(map(loss, inputs))).mean()
