"""MoCo v3 (Chen, Xie and He, 2021)."""

import math

from torch import Tensor

from dist_ssl.losses import query_key_loss
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.models.heads import mlp, per_view


class MoCoV3(Method):
    contrastive = True

    def __init__(
        self,
        feature_dim: int,
        hidden_dim: int,
        out_dim: int,
        temperature: float,
        teacher_momentum: float,
        projector_layers: int,
    ) -> None:
        super().__init__(teacher_momentum=teacher_momentum)
        hidden = [hidden_dim] * (projector_layers - 1)
        self.projector = mlp(feature_dim, *hidden, out_dim, output="fixed_norm")
        self.predictor = mlp(out_dim, hidden_dim, out_dim, output="plain")
        self.teacher_projector = self.follower_of(self.projector)
        self.temperature = temperature
        # As published: each direction's mean counts 2 x temperature times, and the two are added.
        self.scale = 4 * temperature

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views)
        queries = per_view(self.predictor, projections.chunk(2))
        keys = per_view(self.teacher_projector, teacher_views)
        loss = query_key_loss(queries, keys, self.temperature, gather=True)
        return Output(self.scale * loss, projections)

    def levels(self, batch_size: int) -> tuple[float, float]:
        best = math.log1p((batch_size - 1) * math.exp(-1 / self.temperature))
        return self.scale * best, self.scale * math.log(batch_size)
