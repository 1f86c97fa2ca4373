from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn


def mlp(*widths: int, output: Literal["bias", "plain", "norm", "fixed_norm"]) -> nn.Sequential:
    """Linear layers with batch norm and ReLU between them.

    The last has a bias, nothing, batch norm, or batch norm with no gain and shift of its own.
    """
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths[:-1]):
        layers += [nn.Linear(inputs, outputs, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]
    layers.append(nn.Linear(widths[-2], widths[-1], bias=output == "bias"))
    if output in ("norm", "fixed_norm"):
        layers.append(nn.BatchNorm1d(widths[-1], affine=output == "norm"))
    return nn.Sequential(*layers)


def per_view(head: nn.Module, views: Sequence[Tensor]) -> Tensor:
    """V tensors `(B, D)` to `(V * B, C)`. Batch norm sees one view at a time."""
    return torch.cat([head(view) for view in views])
