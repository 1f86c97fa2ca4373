"""SimCLR (Chen et al., 2020)."""

import math

from torch import Tensor

from dist_ssl.losses import contrastive_loss, contrastive_loss_best_worst
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.models.heads import mlp, per_view


class SimCLR(Method):
    contrastive = True

    def __init__(
        self,
        feature_dim: int,
        hidden_dim: int,
        out_dim: int,
        temperature: float,
        focal_gamma: float,
    ) -> None:
        super().__init__()
        self.projector = mlp(feature_dim, hidden_dim, out_dim, output="norm")
        self.temperature, self.focal_gamma = temperature, focal_gamma

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views)
        loss = contrastive_loss(
            projections, self.temperature, gather=True, focal_gamma=self.focal_gamma
        )
        return Output(loss, projections)

    def levels(self, batch_size: int) -> tuple[float, float]:
        best, worst = (
            level * (-math.expm1(-level)) ** self.focal_gamma
            for level in contrastive_loss_best_worst(batch_size, self.temperature)
        )
        return best, worst
