"""A backbone's random numbers, drawn for each sample like an augmentation's.

A rank's generator would tie dropout and stochastic depth to the layout, and to how the compiler
splits its graphs. Here a value is a hash of the view's key, the call and the element's place.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dist_ssl.distributed.batch_norm import Pass

_WORD = 2**32 - 1


def _scramble(words: Tensor) -> Tensor:
    """32-bit values held in int64, where no product overflows. Wellons's hash-prospector found
    the constants. Changing them changes every run with dropout.
    """
    words = (words ^ (words >> 16)) * 0x21F0AAAD & _WORD
    words = (words ^ (words >> 15)) * 0x735A2D97 & _WORD
    return words ^ (words >> 15)


def keyed_uniform(keys: Tensor, call: int, count: int) -> Tensor:
    """`(N,)` 32-bit keys to `(N, count)` float32 values between 0 and 1, and never at either."""
    rows = _scramble((_scramble(keys) + call) & _WORD)
    places = _scramble(torch.arange(count, device=keys.device) + 1)
    return ((_scramble(rows[:, None] ^ places) >> 9) + 0.5) * 2.0**-23


class KeyedDraws(TorchFunctionMode):
    """Inside, dropout and its kin draw by `(N,)` `keys`, for tensors whose rows are the images."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self.keys, self.calls = keys, 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        keyed = _KEYED.get(function)
        result = None if keyed is None else keyed(self, *args, **kwargs or {})
        return function(*args, **kwargs or {}) if result is None else result

    def uniform(self, shape: Sequence[int]) -> Tensor | None:
        """None if the rows are not the images, or windows of them."""
        if not shape or shape[0] % len(self.keys):
            return None
        self.calls += 1
        count = math.prod(shape) // len(self.keys)
        return keyed_uniform(self.keys, self.calls, count).view(shape)


def _dropout(
    draws: KeyedDraws,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    whole_channels: bool = False,
) -> Tensor | None:
    shape = (*input.shape[:2], *[1] * (input.dim() - 2)) if whole_channels else input.shape
    if not (training and 0 < p < 1) or (uniform := draws.uniform(shape)) is None:
        return None
    factor = (uniform >= p).to(torch.promote_types(input.dtype, torch.float32)) / (1 - p)
    return input.mul_(factor) if inplace else (input * factor).to(input.dtype)


def _attention(
    draws: KeyedDraws,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not dropout_p or is_causal or enable_gqa or len(query) % len(draws.keys):
        return None
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bias = attn_mask.is_floating_point()
        logits = logits + attn_mask if is_bias else logits.masked_fill(~attn_mask, -math.inf)
    weights = _dropout(draws, logits.softmax(-1), dropout_p)
    return None if weights is None else weights @ value


def _fill_bernoulli(draws: KeyedDraws, input: Tensor, p: Any = 0.5, **other: Any) -> Tensor | None:
    uniform = None if other else draws.uniform(input.shape)
    return None if uniform is None else input.copy_(uniform < p)


def _rand(draws: KeyedDraws, *shape: Any, dtype: Any = None, **other: Any) -> Tensor | None:
    if other.keys() != {"device"}:
        return None
    uniform = draws.uniform(shape[0] if shape and not isinstance(shape[0], int) else shape)
    return None if uniform is None else uniform.to(other["device"], dtype)


def _rand_like(draws: KeyedDraws, input: Tensor, **other: Any) -> Tensor | None:
    uniform = None if other else draws.uniform(input.shape)
    return None if uniform is None else uniform.to(input.dtype)


def _randn_like(draws: KeyedDraws, input: Tensor, **other: Any) -> Tensor | None:
    uniform = None if other else draws.uniform(input.shape)
    return None if uniform is None else torch.special.ndtri(uniform).to(input.dtype)


# Each returns None where the stock function must do.
_KEYED: dict[Any, Callable[..., Tensor | None]] = {
    F.dropout: _dropout,
    **dict.fromkeys(
        (F.dropout1d, F.dropout2d, F.dropout3d), partial(_dropout, whole_channels=True)
    ),
    F.scaled_dot_product_attention: _attention,
    Tensor.bernoulli_: _fill_bernoulli,
    torch.rand: _rand,
    torch.rand_like: _rand_like,
    torch.randn_like: _randn_like,
}


class SampleDropPath(nn.Module):
    """Stochastic depth, by one column of the draws that come with the pass."""

    def __init__(self, current: Pass, column: int, rate: float, rescale: bool) -> None:
        super().__init__()
        self.current, self.column, self.rate = current, column, rate
        self.scale = 1 / (1 - rate) if rescale and rate < 1 else 1.0

    def forward(self, branch: Tensor) -> Tensor:
        draws = self.current.depth_draws
        if not self.training or draws is None:
            return branch
        kept = (draws[:, self.column] >= self.rate).to(branch.dtype) * self.scale
        # Some models put several windows of an image into the batch.
        kept = kept[:, None].expand(-1, len(branch) // len(kept))
        return branch * kept.reshape(-1, *[1] * (branch.dim() - 1))


def depth_layers(backbone: nn.Module) -> Iterator[tuple[nn.Module, str, float, bool]]:
    """timm's and torchvision's stochastic depth: parent, name, rate, and whether it rescales."""
    for parent in list(backbone.modules()):
        for name, layer in parent.named_children():
            # By name, so that a backbone which uses neither library imports neither.
            match type(layer).__name__, vars(layer):
                case "DropPath", {"drop_prob": rate, "scale_by_keep": rescale} if rate:
                    yield parent, name, rate, rescale
                case "StochasticDepth", {"p": rate, "mode": "row"} if rate:
                    yield parent, name, rate, True


def draw_depth_per_sample(backbone: nn.Module, current: Pass) -> int:
    """Replace those layers. Return how many draws a sample needs."""
    layers = list(depth_layers(backbone))
    for column, (parent, name, rate, rescale) in enumerate(layers):
        setattr(parent, name, SampleDropPath(current, column, rate, rescale).train(parent.training))
    return len(layers)
