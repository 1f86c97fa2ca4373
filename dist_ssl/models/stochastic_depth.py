"""Stochastic depth drawn for each sample, like an augmentation, and not from a rank's generator."""

from dataclasses import dataclass

from torch import Tensor, nn

from dist_ssl.distributed.batch_norm import Turn


@dataclass
class Pass(Turn):
    """What the layers of a backbone need to know of the pass under way."""

    # (N, layers), uniform in [0, 1). None turns stochastic depth off.
    depth_draws: Tensor | None = None


class SampleDropPath(nn.Module):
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


def draw_depth_per_sample(backbone: nn.Module, current: Pass) -> int:
    """Replace timm's and torchvision's layers. Return how many draws a sample needs."""
    count = 0
    for parent in list(backbone.modules()):
        for name, layer in parent.named_children():
            # By name, so that a backbone which uses neither library imports neither.
            match type(layer).__name__, vars(layer):
                case "DropPath", {"drop_prob": rate, "scale_by_keep": rescale} if rate:
                    pass
                case "StochasticDepth", {"p": rate, "mode": "row"} if rate:
                    rescale = True
                case _:
                    continue
            setattr(parent, name, SampleDropPath(current, count, rate, rescale))
            count += 1
    return count
