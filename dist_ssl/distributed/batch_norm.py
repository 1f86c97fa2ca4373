"""Batch norm whose statistics cover all ranks, on any device and with no read by the host."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dist_ssl.distributed.collectives import groups


@dataclass
class Turn:
    """Whether this rank has no image in the pass under way, and runs it on a placeholder."""

    idle: bool = False

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class GlobalBatchNorm(_BatchNorm):
    """Takes over a stock layer's parameters and buffers, under the same names."""

    def __init__(self, stock: _BatchNorm, turn: Turn) -> None:
        super().__init__(
            stock.num_features, stock.eps, stock.momentum, stock.affine, stock.track_running_stats
        )
        self.weight, self.bias = stock.weight, stock.bias
        self.running_mean, self.running_var = stock.running_mean, stock.running_var
        self.num_batches_tracked = stock.num_batches_tracked
        self.turn = turn
        # timm's BatchNormAct2d carries its activation inside the layer.
        self.drop = getattr(stock, "drop", None)
        self.act = getattr(stock, "act", None)
        self.train(stock.training)

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"batch norm needs (N, C, *) input, got {tuple(input.shape)}")

    def forward(self, input: Tensor) -> Tensor:
        """`(N, C, *)` to the same shape. A collective in training mode."""
        if not self.training and self.track_running_stats:
            output = super().forward(input)
        elif not self.training:
            output = F.batch_norm(input, None, None, self.weight, self.bias, True, eps=self.eps)
        elif self.turn.idle:
            # The sum is zero. It keeps the collectives of the backward pass in the graph.
            output = input * 0 + self._normalise(input[:0]).sum().to(input.dtype)
        else:
            output = self._normalise(input)
        for after in (self.drop, self.act):
            output = output if after is None else after(output)
        return output

    def _normalise(self, input: Tensor) -> Tensor:
        with torch.no_grad():
            mean, variance, count = _global_moments(input.detach())
            self._track(mean, variance * count / (count - 1).clamp(min=1))
        dtype = torch.promote_types(input.dtype, torch.float32)
        mean, variance, count = mean.to(dtype), variance.to(dtype), count.to(dtype)
        weight = torch.ones_like(mean) if self.weight is None else self.weight
        bias = torch.zeros_like(mean) if self.bias is None else self.bias
        return _Normalise.apply(input, weight, bias, mean, variance, count, self.eps)

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        if self.running_mean is None or self.running_var is None:
            return
        assert self.num_batches_tracked is not None
        self.num_batches_tracked += 1
        dtype = self.running_mean.dtype
        rate: Any = (
            1 / self.num_batches_tracked.to(dtype) if self.momentum is None else self.momentum
        )
        self.running_mean.lerp_(mean.to(dtype), rate)
        self.running_var.lerp_(variance.to(dtype), rate)


def spread_batch_norm(module: nn.Module, turn: Turn) -> None:
    """Replace every batch norm layer inside `module`."""
    for name, child in module.named_children():
        if isinstance(child, _BatchNorm):
            setattr(module, name, GlobalBatchNorm(child, turn))
        else:
            spread_batch_norm(child, turn)


def _all_but_channels(input: Tensor) -> list[int]:
    return [0, *range(2, input.dim())]


def _global_moments(input: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Float64 mean `(C,)`, biased variance `(C,)` and count `(1,)` over all ranks."""
    channels = input.shape[1]
    count = input.numel() // channels
    wide = torch.promote_types(input.dtype, torch.float32)
    if count == 0:
        mean = variance = input.new_zeros(channels)
    elif torch.compiler.is_compiling() or input.is_meta:
        variance, mean = torch.var_mean(input.to(wide), _all_but_channels(input), correction=0)
    else:
        # The stock layer's one-pass kernel. The scratch buffers make it answer in full precision.
        scratch = input.new_zeros(2, channels, dtype=wide)
        mean, variance = torch.batch_norm_update_stats(input, scratch[0], scratch[1], 0.0)
    mean = mean.double()
    sums = torch.cat([mean, variance + mean * mean, mean.new_ones(1)]) * count
    dist.all_reduce(sums, group=groups.batch_norm)
    total = sums[-1:]
    mean, square = (sums[:-1] / total).view(2, channels).unbind()
    return mean, (square - mean * mean).clamp(min=0), total


class _Normalise(torch.autograd.Function):
    """Built from the stock layer's inference kernels. Like that layer, it saves only its input."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        variance: Tensor,
        count: Tensor,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(input, weight, mean, variance, count)
        ctx.eps = eps
        if input.numel() == 0:
            return torch.empty_like(input)
        return torch.native_batch_norm(input, weight, bias, mean, variance, False, 0.0, eps)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, variance, count = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        if input.numel() == 0:
            of_weight, of_bias = torch.zeros_like(mean), torch.zeros_like(mean)
        else:
            _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                gradient, input, weight, None, None, mean, inverse_std, True, ctx.eps,
                [False, True, True],
            )  # fmt: skip
        sums = torch.stack([of_weight, of_bias])
        dist.all_reduce(sums, group=groups.batch_norm)
        of_input = torch.empty_like(input)
        if input.numel():
            # weight / std * (gradient - mean(gradient) - normalised * mean(gradient * normalised))
            slope, shift = (sums / count).unbind()
            fitted = torch.native_batch_norm(
                input, -slope, -shift, mean, variance, False, 0.0, ctx.eps
            )[0]
            zero = torch.zeros_like(mean)
            of_input = torch.native_batch_norm(
                fitted.add_(gradient), weight, zero, zero, variance, False, 0.0, ctx.eps
            )[0]
        return of_input, of_weight, of_bias, None, None, None, None
