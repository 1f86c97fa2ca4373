"""DDP over a step of several backward passes, of which only the last reduces."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from dist_ssl.distributed.collectives import groups, world_size


class _Runner(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, work: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        loss, *others = work()
        return loss, *(it.detach() for it in others)


class Reducer:
    """All ranks must hold the same weights already."""

    def __init__(self, network: nn.Module) -> None:
        self.runner: Any = _Runner(network)
        if world_size() > 1:
            # The setting was renamed in torch 2.14.
            known = inspect.signature(DistributedDataParallel).parameters
            buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else None
            options: dict[str, Any] = {buffers or "broadcast_buffers": False}
            self.runner = DistributedDataParallel(
                self.runner,
                process_group=groups.device,
                init_sync=False,
                # A pass uses only some of the weights. This also stops DDP from rebuilding its
                # buckets, which would change the order of sums and break bit-for-bit resume.
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
                **options,
            )

    def backward(
        self, work: Callable[[], tuple[Tensor, ...]], *, is_last: bool
    ) -> tuple[Tensor, ...]:
        """Add the gradient of the first of `work`'s results to `.grad`. Return them detached."""
        holds_back = isinstance(self.runner, DistributedDataParallel) and not is_last
        with self.runner.no_sync() if holds_back else nullcontext():
            loss, *others = self.runner(work)
            loss.backward()
        return loss.detach(), *others

    def finish(self) -> None:
        """Reduce, where it turns out that the last pass has been."""
        if isinstance(self.runner, DistributedDataParallel):
            used = next(it for it in self.runner.parameters() if it.grad is not None)
            self.backward(lambda: (used.sum() * 0,), is_last=True)
