"""What the losses share: checks, precision, normalisation and reduction."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from dist_ssl.distributed.collectives import Shares


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")


def check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be above 0 and finite, got {temperature}")


def check_tensors(*tensors: Tensor) -> None:
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"expected a tensor, got {type(tensor).__name__}")
        if tensor.device != tensors[0].device:
            raise ValueError(f"devices differ: {tensors[0].device} and {tensor.device}")


def check_pairs(*tensors: Tensor) -> None:
    check_tensors(*tensors)
    for tensor in tensors:
        if tensor.dim() != 2 or len(tensor) % 2:
            raise ValueError(f"expected (2B, C) with an even row count, got {tuple(tensor.shape)}")
        if tensor.shape != tensors[0].shape:
            raise ValueError(f"shapes differ: {tuple(tensors[0].shape)} and {tuple(tensor.shape)}")


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def unit_rows(rows: Tensor) -> Tensor:
    """`(N, C)` at length 1, in float32 or better. A zero row stays zero and gets no gradient."""
    rows = widen(rows)
    length = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    is_zero = length == 0
    return rows * (~is_zero / length.masked_fill(is_zero, 1))


def partners(rows: Tensor) -> Tensor:
    """`(2B, C)` with each row's partner in its place."""
    return rows.roll(len(rows) // 2, dims=0)


def weight_of(reduction: str, shares: Shares) -> float | None:
    """What each row's loss counts in the sum; None for no sum."""
    return None if reduction == "none" else 1.0 if reduction == "sum" else shares.weight


def reduce(losses: Tensor, weight: float | None) -> Tensor:
    return losses if weight is None else losses.sum() * weight
