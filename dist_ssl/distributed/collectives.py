"""Collectives over the rows of a batch, on torch's default process group.

Users call these with no job at hand. Without a process group, each is that of a single rank.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_is_alone = False


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() and not _is_alone else 1


@contextmanager
def as_if_alone() -> Iterator[None]:
    """Inside, this rank can try a method's code while the other ranks do something else."""
    global _is_alone
    _is_alone = True
    try:
        yield
    finally:
        _is_alone = False


@dataclass(frozen=True)
class Shares:
    """How many rows of a global tensor each rank holds."""

    counts: tuple[int, ...]
    rank: int
    # What takes time for each rank is worked out once, and not in every step.
    _known: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def of(cls, rows: Tensor, *, gather: "bool | Shares" = True) -> "Shares":
        """If `gather` is the shares of a batch, of which `rows` has a fixed number for each image,
        no rank is asked. If it is True, this is a collective that waits for the device.
        """
        if isinstance(gather, Shares):
            return gather._holding(len(rows))
        if not gather or world_size() == 1:
            return cls((len(rows),), 0)
        own = torch.tensor([len(rows)], device=rows.device)
        counts = [torch.empty_like(own) for _ in range(world_size())]
        dist.all_gather(counts, own)
        return cls(tuple(torch.cat(counts).tolist()), dist.get_rank())

    @cached_property
    def total(self) -> int:
        return sum(self.counts)

    @cached_property
    def own(self) -> slice:
        start = sum(self.counts[: self.rank])
        return slice(start, start + self.counts[self.rank])

    @property
    def weight(self) -> float:
        """What each of a rank's losses counts, so that the ranks' average is the mean of all."""
        return len(self.counts) / self.total

    def gather(self, rows: Tensor) -> Tensor:
        """This rank's `(n, ...)` to all ranks' `(total, ...)`, with no gradient. A collective."""
        rows = rows.detach()
        if len(self.counts) == 1:
            return rows
        if missing := self._longest - len(rows):
            rows = torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])])
        gathered = rows.new_empty(len(self.counts) * self._longest, *rows.shape[1:])
        # The call was renamed in torch 2.14.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(gathered, rows.contiguous())
        return gathered if len(gathered) == self.total else gathered[self._real_rows(rows.device)]

    @cached_property
    def _longest(self) -> int:
        return max(self.counts)

    def _real_rows(self, device: torch.device) -> Tensor:
        if device not in self._known:
            is_real = torch.arange(self._longest) < torch.tensor(self.counts)[:, None]
            self._known[device] = is_real.flatten().nonzero()[:, 0].to(device)
        return self._known[device]

    def _holding(self, rows: int) -> "Shares":
        if rows not in self._known:
            each, left_over = divmod(rows, self.counts[self.rank])
            if left_over:
                raise ValueError(
                    f"{rows} rows are not a whole number for each of {self.counts[self.rank]} "
                    "images. Pass True in place of the shares, to ask the ranks for their counts."
                )
            self._known[rows] = Shares(tuple(each * count for count in self.counts), self.rank)
        return self._known[rows]


def sum_over_ranks(values: Tensor) -> Tensor:
    """A collective with no gradient. `values` is left as it is."""
    total = values.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


def all_gather(rows: Tensor, shares: bool | Shares = True) -> Tensor:
    """Join every rank's `(n, ...)` rows in rank order; n may differ between ranks.

    A differentiable collective. If every rank computes the same loss from the result, the
    gradient that DDP averages is that of one process on the joined rows. With `clock.shares`,
    the ranks need not be asked for their n.
    """
    return rows if world_size() == 1 else _AllGather.apply(rows, Shares.of(rows, gather=shares))


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Shares) -> Tensor:
        ctx.own = shares.own
        return shares.gather(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient.contiguous())[ctx.own], None
