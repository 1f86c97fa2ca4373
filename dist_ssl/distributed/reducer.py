"""DDP over a step of several backward passes, of which only the last reduces."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_ssl.distributed.groups import Groups

T = TypeVar("T")


class _Runner(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class _Reaching(torch.autograd.Function):
    """Makes a backward pass visit every weight, and gives none a gradient. So DDP need not search
    for the weights that a pass leaves out, which reads from the device.
    """

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        ctx.count = len(weights)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.count


class Reducer:
    """Owns the weights' `.grad`. All ranks must hold the same weights already.

    With `ranks_use_the_same`, no rank ever leaves out a weight that another one uses.
    """

    def __init__(self, network: nn.Module, groups: Groups, *, ranks_use_the_same: bool) -> None:
        self._network, self._groups, self._ranks_use_the_same = network, groups, ranks_use_the_same
        self.weights: list[Tensor] = [
            weight for weight in network.parameters() if weight.requires_grad
        ]
        self.ddp: DistributedDataParallel | None = None
        self._bucket_views: list[Tensor | None] = []
        self._used: set[int] = set()
        for weight in self.weights:
            weight.register_hook(self._noting(weight))

    def clear(self, *, in_place: bool) -> None:
        """Begin a step. `in_place` keeps each gradient where it is in memory. A collective."""
        if self._groups.device is not None:
            if self.ddp is None:
                self._start_ddp()
            # Always, since DDP rounds a gradient that lies elsewhere in another way.
            for weight, view in zip(self.weights, self._bucket_views, strict=True):
                weight.grad = view
        elif not in_place:
            for weight in self.weights:
                weight.grad = None
        if gradients := [weight.grad for weight in self.weights if weight.grad is not None]:
            torch._foreach_zero_(gradients)
        self._used.clear()

    def backward(self, work: Callable[[], tuple[Tensor, T]], *, is_last: bool) -> T:
        """`work` gives a loss, whose gradient is added to `.grad`, and what this returns."""
        with self.ddp.no_sync() if self.ddp and not is_last else nullcontext():
            loss, result = self.ddp(work) if self.ddp else work()
            if self.ddp and is_last:
                loss = _Reaching.apply(loss, *self.weights)
            loss.backward()
        return result

    def finish(self) -> None:
        """Reduce, where it turns out that the last pass has been."""
        if self.ddp:
            self.backward(lambda: (self.weights[0].new_zeros(()), None), is_last=True)

    def drop_unused(self) -> None:
        """An optimizer must not move a weight that no rank has used. A collective."""
        unused = [weight for weight in self.weights if id(weight) not in self._used]
        if self.ddp and not self._ranks_use_the_same:
            unused = self._unused_by_all(unused)
        for weight in unused:
            weight.grad = None

    def restart(self) -> None:
        """After a pass that was broken off in the middle of its reduction."""
        if self.ddp:
            self.ddp._remove_autograd_hooks()
        self.ddp = None

    def _noting(self, weight: Tensor) -> Callable[[Tensor | None], None]:
        # Not `self`: a cycle through a hook would keep DDP and its process group alive.
        used, key = self._used, id(weight)
        return lambda gradient: None if gradient is None else used.add(key)

    def _unused_by_all(self, unused: list[Tensor]) -> list[Tensor]:
        """Reads from the device only if this rank has left some out."""
        users = torch.ones(len(self.weights), dtype=torch.int32, device=self.weights[0].device)
        if unused:
            users.copy_(torch.tensor([id(weight) in self._used for weight in self.weights]))
        dist.all_reduce(users, group=self._groups.device)
        if not unused:
            return []
        return [weight for weight, n in zip(self.weights, users.tolist(), strict=True) if not n]

    def _start_ddp(self) -> None:
        # The setting was renamed in torch 2.14.
        known = inspect.signature(DistributedDataParallel).parameters
        buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        options: dict[str, Any] = {buffers: False}
        for weight in self.weights:
            weight.grad = None
        self.ddp = DistributedDataParallel(
            _Runner(self._network),
            process_group=self._groups.device,
            init_sync=False,
            gradient_as_bucket_view=True,
            **options,
        )
        # Its timing of every hundredth step waits for the device.
        self.ddp._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        # DDP lays out its buckets once, in the order of its first backward pass. That order decides
        # how sums round, so it must not follow the step at which a launch begins.
        self.ddp(lambda: sum(weight.sum() for weight in self.weights)).backward()
        self.finish()
        self._bucket_views = [weight.grad for weight in self.weights]
