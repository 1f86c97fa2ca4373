"""Batch norm's mathematics for several views at once: one set of statistics for each view, over
all ranks, in one collective each way and with no read by the host.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import _functional_collectives

from dist_ssl.distributed.norm_kernels import Moments, kernels_for


@dataclass(frozen=True)
class Rows:
    """A pass has N rows for each view, one view after the other. The last of them may be padding.

    Compiled code reads only `present`, so every rank traces the same graph, even one with no image.
    """

    views: int = 1
    # (views, N): 1 for an image, 0 for padding. None if no rank has any padding in any chunk.
    present: Tensor | None = None
    # The sum of each row of `present`, for code that runs on the host.
    counts: tuple[int, ...] = ()

    def spans(self, length: int) -> list[tuple[slice, slice]]:
        """For each view, its images and its padding among `length` rows.

        Some models put several windows or tokens of an image into the batch.
        """
        each = length // self.views
        filled = [each] * self.views
        if self.present is not None:
            filled = [count * each // self.present.shape[1] for count in self.counts]
        return [
            (slice(view * each, view * each + n), slice(view * each + n, (view + 1) * each))
            for view, n in enumerate(filled)
        ]


def normalise(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, rows: Rows, group: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """`(views * N, C, *)` to the same, and each view's mean and unbiased variance, `(views, C)`.

    A collective of the process group `group`, unless that is None.
    """
    dtype = torch.promote_types(input.dtype, torch.float32)
    weight = input.new_ones(input.shape[1], dtype=dtype) if weight is None else weight
    bias = torch.zeros_like(weight) if bias is None else bias
    if torch.compiler.is_compiling() or input.is_meta:
        # Given the group itself, torch guards on a setting that a hit in its compile cache touches.
        name = None if group is None else group.group_name
        output, mean, variance = _Fusable.apply(
            input, weight, bias, eps, rows.views, rows.present, name
        )
        # Compiled by torch 2.11, they would tie the running statistics to this step's graph.
        return output, mean.detach(), variance.detach()
    return _Normalise.apply(input, weight, bias, eps, rows.spans(len(input)), group)


def _sums(mean: Tensor, variance: Tensor, count: Tensor) -> Tensor:
    """Moments `(..., C)` of `(..., 1)` values each to float64 `(..., 2C + 1)`, which add up."""
    mean = mean.double()
    return (
        torch.cat([mean, torch.addcmul(variance, mean, mean), torch.ones_like(count)], dim=-1)
        * count
    )


def _moments(sums: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse of `_sums`."""
    count = sums[:, -1:]
    mean, square = (sums[:, :-1] / count).chunk(2, dim=1)
    return mean.to(dtype), (square - mean * mean).clamp(min=0).to(dtype), count.to(dtype)


def _unbiased(variance: Tensor, count: Tensor) -> Tensor:
    return variance * (count / (count - 1).clamp(min=1))


def _over_ranks(sums: Tensor, group_name: Any) -> Tensor:
    """In the form that the compiler keeps in order among the other collectives."""
    if group_name is None:
        return sums
    return _functional_collectives.all_reduce(sums, "sum", group_name)


def _by_view(values: Tensor, views: int, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """`(views * N, C, *)` to `(views, N, C, *)`, and the numbers of the dimensions `*`."""
    # torch 2.11 cannot trace the method of this name under a function mode.
    return torch.unflatten(values.to(dtype), 0, (views, -1)), list(range(3, values.dim() + 1))


class _Fusable(torch.autograd.Function):
    """In plain operations, which the compiler fuses with their neighbours. A backward pass that it
    derived itself would keep a float32 copy of the input, and double the memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        views: int,
        present: Tensor | None,
        group_name: str | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        values, space = _by_view(input, views, weight.dtype)
        per_row = input[0, 0].numel()
        if present is None:
            variance, mean = torch.var_mean(values, [1, *space], correction=0)
            count = mean.new_full((views, 1), values.shape[1] * per_row, dtype=torch.float64)
            sums = _sums(mean, variance, count)
        else:
            variance, mean = torch.zeros_like(values), values
            if space:
                variance, mean = torch.var_mean(values, space, correction=0)
            present = present.repeat_interleave(values.shape[1] // present.shape[1], dim=1)
            sums = _sums(mean, variance, present[..., None].double() * per_row).sum(1)
        mean, variance, count = _moments(_over_ranks(sums, group_name), values.dtype)
        inverse_std, shape = (variance + eps).rsqrt(), (-1, 1, len(weight), *[1] * len(space))
        output = (values - mean.view(shape)) * (weight * inverse_std).view(shape) + bias.view(shape)
        ctx.save_for_backward(input, weight, mean, inverse_std, count, present)
        ctx.group_name = group_name
        unbiased = _unbiased(variance, count)
        ctx.mark_non_differentiable(mean, unbiased)
        return output.flatten(0, 1).to(input.dtype).clone(), mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_std, count, present = ctx.saved_tensors
        values, space = _by_view(input, len(mean), weight.dtype)
        upstream = _by_view(gradient, len(mean), weight.dtype)[0]
        shape, others = (-1, 1, len(weight), *[1] * len(space)), [1, *space]
        # Not `values - mean`, which the compiler would find in the forward pass, and keep.
        centred = values + -mean.view(shape)
        sums = torch.stack([(upstream * centred).sum(others) * inverse_std, upstream.sum(others)])
        slope, shift = (_over_ranks(sums, ctx.group_name) / count).unbind()
        unfitted = upstream - shift.view(shape) - centred * (slope * inverse_std).view(shape)
        of_input = unfitted * (weight * inverse_std).view(shape)
        if present is not None:
            of_input = of_input * present.view(*present.shape, *[1] * (1 + len(space)))
        of_weight, of_bias = sums.sum(1).unbind()
        return of_input.flatten(0, 1).to(input.dtype), of_weight, of_bias, None, None, None, None


@cache
def _counts(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """`(views, 1)` float64. Made once, so that a step uploads nothing."""
    return torch.tensor(counts, dtype=torch.float64)[:, None].to(device)


class _Normalise(torch.autograd.Function):
    """Built from torch's own kernels. Like the stock layer, it saves only its input."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        spans: list[tuple[slice, slice]],
        group: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        kernels = kernels_for(input)
        input = kernels.laid_out(input)
        parts = [input[real] for real, _ in spans]
        counts = _counts(tuple(part.numel() // len(weight) for part in parts), input.device)
        own_mean, own_variance = kernels.moments(parts, weight, eps)
        sums = _sums(own_mean, own_variance, counts)
        if group is not None:
            dist.all_reduce(sums, group=group)
        mean, variance, count = _moments(sums, weight.dtype)
        moments = Moments(mean, variance, (variance + eps).rsqrt_(), eps)
        output = torch.empty_like(input)
        for view, (real, padding) in enumerate(spans):
            if real.stop > real.start:
                kernels.normalise(parts[view], weight, bias, moments, view, out=output[real])
            if padding.stop > padding.start:
                output[padding].zero_()
        ctx.save_for_backward(input, weight, count, *moments[:3])
        ctx.eps, ctx.spans, ctx.group = eps, spans, group
        unbiased = _unbiased(variance, count)
        ctx.mark_non_differentiable(mean, unbiased)
        ctx.set_materialize_grads(False)
        return output, mean, unbiased

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        input, weight, count, mean, variance, inverse_std = ctx.saved_tensors
        kernels, moments = kernels_for(input), Moments(mean, variance, inverse_std, ctx.eps)
        gradient = torch.zeros_like(input) if gradient is None else kernels.laid_out(gradient)
        by_view = [
            kernels.gradient_sums(gradient[real], input[real], weight, moments, view)
            if real.stop > real.start
            else (torch.zeros_like(weight),) * 2
            for view, (real, _) in enumerate(ctx.spans)
        ]
        slopes, shifts = zip(*by_view, strict=True)
        sums = torch.stack([*slopes, *shifts]).view(2, *mean.shape)
        of_weight, of_bias = sums.sum(1)
        if ctx.group is not None:
            dist.all_reduce(sums, group=ctx.group)
        means = sums.div_(count)
        of_input = kernels.input_gradient(gradient, input, weight, moments, means, ctx.spans)
        return of_input, of_weight, of_bias, None, None, None
