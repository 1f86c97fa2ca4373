"""SimCLR's loss at the width of the backbone's features, for a backbone that is already trained.

It needs no head: standardising removes what all images' features share, which would otherwise swamp
their cosines.
"""

from torch import nn

from dist_ssl.config.fields import Positive, Width
from dist_ssl.distributed.batch_norm import ViewNorm
from dist_ssl.methods.simclr import SimCLR
from dist_ssl.models.heads import mlp


class Refine(SimCLR):
    class Settings(SimCLR.Settings):
        hidden_dim: Width | None = None  # type: ignore[assignment]
        """null is no head. Either width adds SimCLR's, where a null one is that of the features."""
        out_dim: Width | None = None  # type: ignore[assignment]
        """As `hidden_dim`."""
        temperature: Positive = 0.2
        """Cosine similarities are divided by this."""

    @staticmethod
    def head(feature_dim: int, settings: SimCLR.Settings) -> nn.Sequential:
        widths = settings.hidden_dim, settings.out_dim
        if not any(widths):
            return nn.Sequential(ViewNorm(feature_dim, affine=False))
        return mlp(feature_dim, *(it or feature_dim for it in widths), output="norm")
