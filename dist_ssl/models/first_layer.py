"""The convolution that meets the pixels, for images other than 8-bit RGB."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class _ExactConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        if not torch.is_autocast_enabled(device):
            return super().forward(input)
        with torch.autocast(device, enabled=False):
            output = super().forward(input.to(self.weight.dtype))
        return output.to(torch.get_autocast_dtype(device))


def keep_input_precision(backbone: nn.Module, channels: int) -> None:
    """bf16 has 8 bits. Rounding a filter's output to those loses less than rounding its input."""
    first = next((layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), None)
    if type(first) is nn.Conv2d and first.in_channels == channels:
        first.__class__ = _ExactConv2d


def first_filters(backbone: nn.Module) -> str:
    """Their name in the state dict. Empty if there is no convolution."""
    layers = (name for name, layer in backbone.named_modules() if isinstance(layer, nn.Conv2d))
    return next((f"{name}.weight".lstrip(".") for name in layers), "")


def of_channels(weight: Tensor, channels: Sequence[int | None]) -> Tensor:
    """`(O, C, K, K)` filters for the chosen channels. A new one, None, starts with no effect."""
    return torch.stack(
        [
            torch.zeros_like(weight[:, 0]) if own is None else weight[:, own] / channels.count(own)
            for own in channels
        ],
        dim=1,
    )


def with_channels(weight: Tensor, channels: int) -> Tensor:
    """`(O, C, K, K)` filters, repeated in turn over `channels`. They answer grey as before."""
    weight, before = weight.float(), weight.shape[1]
    repeated = weight[:, torch.arange(channels) % before] * (before / channels)
    return repeated + (weight.sum(1, keepdim=True) - repeated.sum(1, keepdim=True)) / channels
