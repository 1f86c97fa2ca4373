"""A convolution on a map smaller than its kernel, as one matrix product.

A ResNet's last stages get such maps from small views. There most taps meet only padding, and the
CPU's kernel for the weight's gradient takes ten times as long as the product does.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LARGEST_SIDE = 2


def shorten_tiny_convolutions(module: nn.Module) -> None:
    """The layers keep their weights, and give the same results but for rounding."""
    for layer in module.modules():
        if type(layer) is nn.Conv2d:
            form = (
                layer.kernel_size,
                layer.padding,
                layer.padding_mode,
                layer.dilation,
                layer.groups,
            )
            if form == ((3, 3), (1, 1), "zeros", (1, 1), 1):
                layer.__class__ = Conv2d


class Conv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        if not input.is_cpu or input.dim() != 4 or max(input.shape[2:]) > _LARGEST_SIDE:
            return super().forward(input)
        height, width = input.shape[2:]
        # Each place of the output sees the whole input, through its own window of the kernel.
        rows, columns = range(0, height, self.stride[0]), range(0, width, self.stride[1])
        taps = self.weight.permute(0, 2, 3, 1)
        windows = [
            taps[:, 1 - row : 1 - row + height, 1 - column : 1 - column + width]
            for row in rows
            for column in columns
        ]
        bias = None if self.bias is None else self.bias.repeat(len(windows))
        output = F.linear(input.permute(0, 2, 3, 1).flatten(1), torch.cat(windows).flatten(1), bias)
        return output.view(len(input), len(rows), len(columns), -1).permute(0, 3, 1, 2)
