"""Decoupled contrastive learning (Yeh et al., 2022)."""

import math

from torch import Tensor

from dist_ssl.losses import decoupled_contrastive_loss
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.models.heads import mlp, per_view


class DCL(Method):
    contrastive = True

    def __init__(self, feature_dim: int, hidden_dim: int, out_dim: int, temperature: float) -> None:
        super().__init__()
        self.projector = mlp(feature_dim, hidden_dim, out_dim, output="norm")
        self.temperature = temperature

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views)
        loss = decoupled_contrastive_loss(projections, self.temperature, gather=True)
        return Output(loss, projections)

    def levels(self, batch_size: int) -> tuple[float, float]:
        collapsed = math.log(2 * batch_size - 2)
        return collapsed - 1 / self.temperature, collapsed
