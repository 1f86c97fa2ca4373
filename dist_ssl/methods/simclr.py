"""SimCLR (Chen et al., 2020)."""

import math
from functools import partial
from typing import Any

from torch import Tensor, nn

from dist_ssl.config.fields import NotNegative, Positive
from dist_ssl.config.methods import MethodSettings
from dist_ssl.losses import contrastive_loss, contrastive_loss_best_worst
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.methods.small_crops import main_rows, mean_over_pairs
from dist_ssl.models.heads import mlp, per_view


class SimCLR(Method):
    contrastive = True
    takes_small_crops = True

    class Settings(MethodSettings):
        temperature: Positive = 0.1
        """Cosine similarities are divided by this."""
        focal_gamma: NotNegative = 0.0
        """Weighs each loss by (1 - p)^gamma, p being the probability of the partner or class."""

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__()
        self.settings = self.Settings(**settings)
        self.projector = self.head(feature_dim, self.settings)

    @staticmethod
    def head(feature_dim: int, settings: Settings) -> nn.Sequential:
        return mlp(feature_dim, settings.hidden_dim, settings.out_dim, output="norm")

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections, count = per_view(self.projector, views), len(views)
        loss = partial(
            contrastive_loss,
            temperature=self.settings.temperature,
            gather=clock.shares,
            focal_gamma=self.settings.focal_gamma,
        )
        return Output(mean_over_pairs(loss, projections, count), main_rows(projections, count))

    def levels(self, batch_size: int) -> tuple[float, float]:
        best, worst = (
            level * (-math.expm1(-level)) ** self.settings.focal_gamma
            for level in contrastive_loss_best_worst(batch_size, self.settings.temperature)
        )
        return best, worst
