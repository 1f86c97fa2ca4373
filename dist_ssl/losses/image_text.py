"""The losses of CLIP and SigLIP, in memory linear in the batch.

A rank walks the tiles of one block of the logits: its own images against all texts. That block
serves both directions. Scale and bias stay on the device, so a step can be replayed with new ones.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from dist_ssl.compiling import best_form, fused
from dist_ssl.distributed.collectives import Shares, sum_over_ranks
from dist_ssl.losses.rows import (
    check_reduction,
    check_tensors,
    no_autocast,
    reduce,
    weight_of,
    widen,
)
from dist_ssl.losses.tiles import own_first, tiles

# A block up to this size is kept for the backward pass, which saves one matrix product of four.
MOST_KEPT_LOGITS = 2**26


def clip_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor | float,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
) -> Tensor:
    """For `(B, C)` pairs, the mean of both directions' cross-entropy on `scale` times the cosines.

    `scale` may be a tensor that learns. `gather` and `reduction` are as in `contrastive_loss`, and
    `none` gives `(B,)`. With `gather`, each rank gets a part of the scale's gradient, for DDP.
    """
    images, texts = _checked(images, texts, reduction)
    shares = Shares.of(images, gather=gather)
    losses = _Softmax.apply(images, texts, _scalar("scale", scale, images), shares)
    return reduce(losses, weight_of(reduction, shares))


def sigmoid_loss(
    images: Tensor,
    texts: Tensor,
    scale: Tensor | float,
    bias: Tensor | float,
    reduction: str = "mean",
    *,
    gather: bool | Shares = False,
) -> Tensor:
    """For each of `(B, C)` images, the sum over all texts of the binary cross-entropy of "this is
    its caption", on `scale` times the cosine plus `bias`. The rest is as in `clip_loss`.
    """
    images, texts = _checked(images, texts, reduction)
    shares = Shares.of(images, gather=gather)
    scale, bias = _scalar("scale", scale, images), _scalar("bias", bias, images)
    return reduce(_Sigmoid.apply(images, texts, scale, bias, shares), weight_of(reduction, shares))


def _checked(images: Tensor, texts: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    check_reduction(reduction)
    check_tensors(images, texts)
    if images.dim() != 2 or images.shape != texts.shape:
        raise ValueError(
            f"expected images and texts of one shape (B, C), got {tuple(images.shape)} and "
            f"{tuple(texts.shape)}"
        )
    dtype = torch.promote_types(images.dtype, texts.dtype)
    return widen(images.to(dtype)), widen(texts.to(dtype))


def _scalar(name: str, value: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        if not math.isfinite(value):
            raise ValueError(f"{name} must be finite, got {value}")
        return like.new_full((), value)
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, got the shape {tuple(value.shape)}")
    return value.reshape(()).to(like)


class _Block(NamedTuple):
    """Rows are normalised here and not by autograd, whose temporaries would double the memory."""

    images: Tensor  # (n, C) at length 1: this rank's
    texts: Tensor  # (total, C) at length 1: this rank's first, so partners are on the diagonal
    image_factors: Tensor  # (n, 1): one over each row's length, or 0 for a row of zeros
    text_factors: Tensor
    scale: Tensor

    @classmethod
    def of(cls, images: Tensor, texts: Tensor, scale: Tensor, shares: Shares) -> "_Block":
        """A collective."""
        lengths = (torch.linalg.vector_norm(rows, dim=1, keepdim=True) for rows in (images, texts))
        of_images, of_texts = (length.reciprocal().where(length != 0, 0) for length in lengths)
        all_texts = own_first(texts * of_texts, shares)
        return cls(images * of_images, all_texts, of_images, of_texts, scale)

    def logits(self, kept: list[Tensor]) -> Iterator[tuple[slice, slice, Tensor]]:
        """Each tile, without a bias. `kept` is filled by a first walk, if at all, for a second."""
        own, total, device = len(self.images), len(self.texts), self.images.device
        earlier, keeps = iter(kept[:]), own * total <= MOST_KEPT_LOGITS
        for rows in tiles(0, own, device):
            scaled = self.images[rows] * self.scale
            for columns in tiles(0, own, device) + tiles(own, total, device, rows):
                if (logits := next(earlier, None)) is None:
                    logits = scaled @ self.texts[columns].T
                    if keeps:
                        kept.append(logits)
                yield rows, columns, logits

    def gradients(
        self,
        kept: list[Tensor],
        slopes_of: Callable[[slice, slice, Tensor], Tensor],
        shares: Shares,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of this rank's images and texts, and of the scale, from each logit's. A collective."""
        of_images, of_texts = torch.zeros_like(self.images), torch.zeros_like(self.texts)
        for rows, columns, logits in self.logits(kept):
            slopes = slopes_of(rows, columns, logits)
            of_images[rows].addmm_(slopes, self.texts[columns])
            of_texts[columns].addmm_(slopes.T, self.images[rows])
        if len(shares.counts) > 1:
            of_texts = sum_over_ranks(of_texts.roll(shares.own.start, 0))[shares.own]
        of_scale = _remove_radial(of_images, self.images).sum()
        _remove_radial(of_texts, self.texts[: len(of_texts)])
        of_images.mul_(self.image_factors * self.scale)
        return of_images, of_texts.mul_(self.text_factors * self.scale), of_scale


def _remove_radial(gradient: Tensor, unit: Tensor) -> Tensor:
    """In place: a row's length does not count. Return the `(n, 1)` parts along the rows."""
    radial = (gradient[:, None] @ unit[:, :, None])[:, 0]
    gradient.addcmul_(unit, radial, value=-1)
    return radial


def _least_exponent(like: Tensor) -> float:
    """Far below rounding. Smaller powers would be denormal, which slows a CPU many times."""
    return math.log(torch.finfo(like.dtype).tiny) / 2


def _exp_(exponents: Tensor) -> Tensor:
    return exponents.clamp_(min=_least_exponent(exponents)).exp_()


@fused
def _log_sums(logits: Tensor) -> list[Tensor]:
    """Along each row, and along each column."""
    tops = {dim: logits.amax(dim, keepdim=True) for dim in (1, 0)}
    return [_exp_(logits - top).sum(dim).log() + top.squeeze(dim) for dim, top in tops.items()]


def _log_sums_over_ranks(log_sums: Tensor, shares: Shares) -> Tensor:
    """`(total,)`, with this rank's first. A collective."""
    if len(shares.counts) == 1:
        return log_sums
    in_order = log_sums.roll(shares.own.start)
    top = in_order.clone()
    dist.all_reduce(top, dist.ReduceOp.MAX)
    return (sum_over_ranks((in_order - top).exp()).log() + top).roll(-shares.own.start)


def _softmax_slopes(
    logits: Tensor, row_terms: Tensor, column_terms: Tensor, on_diagonal: bool
) -> Tensor:
    """Terms are `(2, n)`: half the upstream gradient, and the log of the sum."""
    slopes = _exp_(logits - row_terms[1, :, None]).mul_(row_terms[0, :, None])
    slopes.addcmul_(_exp_(logits - column_terms[1]), column_terms[0])
    if on_diagonal:
        slopes.diagonal().sub_(2 * row_terms[0])
    return slopes


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, texts: Tensor, scale: Tensor, shares: Shares) -> Tensor:
        kept: list[Tensor] = []
        with no_autocast(images.device):
            block = _Block.of(images, texts, scale, shares)
            of_rows = images.new_full((len(images),), -math.inf)
            of_columns = images.new_full((shares.total,), -math.inf)
            partners = torch.empty_like(of_rows)
            for rows, columns, logits in block.logits(kept):
                along_rows, along_columns = _log_sums(logits)
                of_rows[rows] = torch.logaddexp(of_rows[rows], along_rows)
                of_columns[columns] = torch.logaddexp(of_columns[columns], along_columns)
                if rows == columns:
                    partners[rows] = logits.diagonal()
        of_columns = _log_sums_over_ranks(of_columns, shares)
        ctx.save_for_backward(*block, of_rows, of_columns, *kept)
        ctx.shares, ctx.slopes = shares, best_form(_softmax_slopes)
        return (of_rows + of_columns[: len(images)]) / 2 - partners

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        block, (of_rows, of_columns, *kept) = _saved(ctx)
        row_terms = torch.stack([upstream / 2, of_rows])
        column_terms = torch.stack([own_first(upstream / 2, ctx.shares), of_columns])

        def slopes_of(rows: slice, columns: slice, logits: Tensor) -> Tensor:
            terms = row_terms[:, rows].clone(), column_terms[:, columns].clone()
            return ctx.slopes(logits, *terms, rows == columns)

        with no_autocast(upstream.device):
            return *block.gradients(kept, slopes_of, ctx.shares), None


def _signed(logits: Tensor, bias: Tensor, on_diagonal: bool) -> Tensor:
    """The log-odds of the wrong answer."""
    odds = logits + bias
    if on_diagonal:
        odds.diagonal().neg_()
    return odds.clamp_(min=_least_exponent(odds))


@fused
def _sigmoid_sums(logits: Tensor, bias: Tensor, on_diagonal: bool) -> Tensor:
    """Of softplus. A CPU's log1p costs as much as the matrix product, so this takes the plain log,
    and adds what was lost in rounding 1 + small.
    """
    odds = _signed(logits, bias, on_diagonal)
    small = _exp_(odds.abs().neg_())
    rounded = 1 + small
    lost = small.sub_(rounded - 1)
    return rounded.log().addcdiv_(lost, rounded).add_(odds.relu_()).sum(1)


def _sigmoid_slopes(logits: Tensor, bias: Tensor, upstream: Tensor, on_diagonal: bool) -> Tensor:
    slopes = _signed(logits, bias, on_diagonal).sigmoid_().mul_(upstream[:, None])
    if on_diagonal:
        slopes.diagonal().neg_()
    return slopes


class _Sigmoid(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, shares: Shares
    ) -> Tensor:
        kept: list[Tensor] = []
        losses = images.new_zeros(len(images))
        with no_autocast(images.device):
            block = _Block.of(images, texts, scale, shares)
            for rows, columns, logits in block.logits(kept):
                losses[rows] += _sigmoid_sums(logits, bias, rows == columns)
        ctx.save_for_backward(*block, bias, *kept)
        ctx.shares, ctx.slopes = shares, best_form(_sigmoid_slopes)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        block, (bias, *kept) = _saved(ctx)
        of_bias = torch.zeros_like(bias)

        def slopes_of(rows: slice, columns: slice, logits: Tensor) -> Tensor:
            slopes = ctx.slopes(logits, bias, upstream[rows].contiguous(), rows == columns)
            of_bias.add_(slopes.sum())
            return slopes

        with no_autocast(upstream.device):
            return *block.gradients(kept, slopes_of, ctx.shares), of_bias, None


def _saved(ctx: Any) -> tuple[_Block, tuple[Tensor, ...]]:
    tensors, count = ctx.saved_tensors, len(_Block._fields)
    return _Block(*tensors[:count]), tensors[count:]
