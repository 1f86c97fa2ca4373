"""MoCo v3 (Chen, Xie and He, 2021)."""

import math
from typing import Annotated, ClassVar

from pydantic import Field
from torch import Tensor

from dist_ssl.config.fields import Count, Positive
from dist_ssl.losses import query_key_loss
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.methods.byol import BYOL
from dist_ssl.models.heads import mlp, per_view


class MoCoV3(Method):
    contrastive = True

    class Settings(BYOL.Settings):
        views: ClassVar = {**BYOL.Settings.views, "min_scale": 0.2}

        temperature: Positive = 1.0
        projector_layers: Annotated[Count, Field(le=32)] = 2
        """The published ViT recipe has 3."""

    def __init__(self, feature_dim: int, settings: Settings) -> None:
        super().__init__(teacher_momentum=settings.teacher_momentum)
        hidden_dim, out_dim = settings.hidden_dim, settings.out_dim
        hidden = [hidden_dim] * (settings.projector_layers - 1)
        self.projector = mlp(feature_dim, *hidden, out_dim, output="fixed_norm")
        self.predictor = mlp(out_dim, hidden_dim, out_dim, output="plain")
        self.teacher_projector = self.follower_of(self.projector)
        self.temperature = settings.temperature
        # As published: each direction's mean counts 2 x temperature times, and the two are added.
        self.scale = 4 * settings.temperature

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views)
        queries = per_view(self.predictor, projections.chunk(2))
        keys = per_view(self.teacher_projector, teacher_views)
        loss = query_key_loss(queries, keys, self.temperature, gather=clock.shares)
        return Output(self.scale * loss, projections)

    def levels(self, batch_size: int) -> tuple[float, float]:
        best = math.log1p((batch_size - 1) * math.exp(-1 / self.temperature))
        return self.scale * best, self.scale * math.log(batch_size)
