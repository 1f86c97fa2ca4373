"""Collectives over the rows of a batch. Without a process group, each is that of one rank."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class SideGroups:
    """Groups beside the default one. None, outside the trainer, stands for the default."""

    # gloo, for values that live on the host: exchanging them never waits for a GPU.
    host: Any = None
    # Batch norm's many small reductions must not queue behind DDP's large ones.
    batch_norm: Any = None


groups = SideGroups()


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@dataclass(frozen=True)
class Shares:
    """How many rows of a global tensor each rank holds."""

    counts: tuple[int, ...]
    rank: int

    @classmethod
    def of(cls, rows: Tensor, *, gather: bool = True) -> "Shares":
        """Ask the ranks how long their `rows` are. A collective, if `gather`."""
        if not gather or world_size() == 1:
            return cls((len(rows),), 0)
        device = rows.device if groups.host is None else "cpu"
        counts = [torch.empty(1, dtype=torch.int64, device=device) for _ in range(world_size())]
        dist.all_gather(counts, torch.tensor([len(rows)], device=device), group=groups.host)
        return cls(tuple(torch.cat(counts).tolist()), dist.get_rank())

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def own(self) -> slice:
        start = sum(self.counts[: self.rank])
        return slice(start, start + self.counts[self.rank])

    def gather(self, rows: Tensor) -> Tensor:
        """This rank's `(n, ...)` to all ranks' `(total, ...)`, with no gradient. A collective."""
        rows = rows.detach()
        if len(self.counts) == 1:
            return rows
        longest = max(self.counts)
        padded = torch.cat([rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])])
        gathered = rows.new_empty(len(self.counts) * longest, *rows.shape[1:])
        # The call was renamed in torch 2.14.
        (getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor)(gathered, padded)
        if min(self.counts) == longest:
            return gathered
        parts = gathered.split(longest)
        return torch.cat([part[:count] for part, count in zip(parts, self.counts, strict=True)])

    def mean(self, losses: Tensor) -> Tensor:
        """This rank's part of the mean of `(n,)` losses: its average over ranks is that mean."""
        return losses.sum() * (len(self.counts) / self.total)


def sum_over_ranks(values: Tensor) -> Tensor:
    """A collective with no gradient. `values` is left as it is."""
    total = values.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


def all_gather(rows: Tensor) -> Tensor:
    """Join every rank's `(n, ...)` rows in rank order; n may differ between ranks.

    A differentiable collective. If every rank computes the same loss from the result, the
    gradient that DDP averages is that of one process on the joined rows.
    """
    return rows if world_size() == 1 else _AllGather.apply(rows, Shares.of(rows))


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Shares) -> Tensor:
        ctx.own = shares.own
        return shares.gather(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_over_ranks(gradient.contiguous())[ctx.own], None
