"""Stochastic depth that follows the sample, by draws that come with the pass."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from dist_ssl.distributed.batch_norm import PassContext


class SampleDropPath(nn.Module):
    """Its numbers are tensors, so that blocks which differ only in them share compiled code."""

    column: Tensor
    rate: Tensor
    scale: Tensor

    def __init__(self, current: PassContext, column: int, rate: float, rescale: bool) -> None:
        super().__init__()
        self.current = current
        self.register_buffer("column", torch.tensor([column]), persistent=False)
        scale = 1 / (1 - rate) if rescale and rate < 1 else 1.0
        for name, value in (("rate", rate), ("scale", scale)):
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64), persistent=False)

    def forward(self, branch: Tensor) -> Tensor:
        draws = self.current.depth_draws
        if not self.training or draws is None:
            return branch
        kept = ((draws.index_select(1, self.column) >= self.rate) * self.scale).to(branch.dtype)
        # Some models put several windows of an image into the batch.
        kept = kept.expand(-1, len(branch) // len(kept))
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


def draw_depth_per_sample(
    backbone: nn.Module, blocks: list[nn.Module], current: PassContext
) -> int:
    """Replace those layers. Return how many draws a sample needs."""
    layers = list(depth_layers(backbone))
    for column, (parent, name, rate, rescale) in enumerate(layers):
        layer = SampleDropPath(current, column, rate, rescale)
        setattr(parent, name, layer.train(parent.training))
    # timm's first block has no such layers, and would be compiled apart. Give it idle ones.
    for block, following in pairwise(blocks[:2]):
        for name, child in following.named_children():
            if isinstance(child, SampleDropPath) and type(getattr(block, name, 0)) is nn.Identity:
                setattr(block, name, SampleDropPath(current, 0, 0.0, False).train(block.training))
    return len(layers)
