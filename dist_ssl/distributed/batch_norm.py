"""Batch norm layers that span all ranks, and keep the views of a pass apart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from dist_ssl.distributed.groups import Groups
from dist_ssl.distributed.normalising import Rows, normalise
from dist_ssl.errors import UserError

_STOCK_FORWARDS = (_BatchNorm.forward, nn.SyncBatchNorm.forward)


@dataclass
class PassContext:
    """What the layers of a network need to know of the pass under way."""

    rows: Rows = field(default_factory=Rows)
    # (views * N, layers), uniform in [0, 1). None turns stochastic depth off.
    depth_draws: Tensor | None = None


class ViewNorm(nn.BatchNorm1d):
    """For heads: `(views, B, C)` or `(B, C)` to the same. A collective in training mode."""

    process_groups = Groups()

    def forward(self, input: Tensor) -> Tensor:
        flat, rows = input.flatten(0, -2), Rows(input.shape[:-2].numel())
        output = _of_stock_layer(self, flat, rows) if self.training else super().forward(flat)
        return output.view(input.shape)


def spread_batch_norm(module: nn.Module, current: PassContext) -> None:
    """Make every batch norm layer in `module` keep the views of a pass apart. Each keeps its
    parameters, its buffers and, if it has one, its own `forward`.
    """
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and not isinstance(layer, ViewNorm):
            kind: Any = type(layer)
            layer.__class__ = _spanning(kind)
            layer.current_pass = current  # type: ignore[assignment]


def connect_batch_norm(network: nn.Module, groups: Groups) -> None:
    """From here on, those layers and each `ViewNorm` take their statistics over all ranks."""
    for layer in network.modules():
        if isinstance(layer, _BatchNorm):
            layer.process_groups = groups  # type: ignore[assignment]


@cache
def _spanning(kind: Any) -> type:
    is_stock = kind.forward in _STOCK_FORWARDS

    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.training:
            return kind.forward(self, input, *args, **kwargs)
        if is_stock:
            return _of_stock_layer(self, input, self.current_pass.rows)
        with _Redirect(self):
            return kind.forward(self, input, *args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "process_groups": Groups()})


def _of_stock_layer(layer: Any, input: Tensor, rows: Rows) -> Tensor:
    group = layer.process_groups.batch_norm
    is_alone = group is None and rows.present is None
    if is_alone and input.numel() == rows.views * input.shape[1]:
        raise UserError("Batch norm got a chunk of one image. Raise train.chunk_size.")
    running = layer.running_mean, layer.running_var
    if layer.track_running_stats:
        layer.num_batches_tracked.add_(rows.views)
    if is_alone and layer.momentum is not None and not torch.compiler.is_compiling():
        # With nothing to exchange or leave out, the stock kernel needs the fewest launches.
        settings = *running, layer.weight, layer.bias, True, layer.momentum, layer.eps
        return torch.cat([F.batch_norm(view, *settings) for view in input.chunk(rows.views)])
    output, *moments = normalise(input, layer.weight, layer.bias, layer.eps, rows, group)
    if layer.track_running_stats:
        _track(layer, running, moments)
    return output


def _track(layer: Any, running: tuple[Tensor, Tensor], moments: list[Tensor]) -> None:
    """Take in `(views, C)` means and variances, as a pass for each view in turn would."""
    for view, (mean, variance) in enumerate(zip(*moments, strict=True)):
        rate = layer.momentum
        if rate is None:
            passes = layer.num_batches_tracked - (len(moments[0]) - 1 - view)
            rate = 1 / passes.to(running[0].dtype)
        running[0].lerp_(mean, rate)
        running[1].lerp_(variance, rate)


class _Redirect(TorchFunctionMode):
    """Takes over `F.batch_norm` inside a layer's own `forward`, such as timm's BatchNormAct2d."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (self._batch_norm if function is F.batch_norm else function)(*args, **kwargs or {})

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
        rows, group = self.layer.current_pass.rows, self.layer.process_groups.batch_norm
        output, *moments = normalise(input, weight, bias, eps, rows, group)
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                self.layer.num_batches_tracked.add_(rows.views - 1)  # The layer has counted one.
                _track(self.layer, (running_mean, running_var), moments)
        return output
