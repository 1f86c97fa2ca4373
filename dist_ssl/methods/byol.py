"""BYOL (Grill et al., 2020)."""

from torch import Tensor

from dist_ssl.losses import cosine_sim_loss
from dist_ssl.methods.base import Clock, Method, Output
from dist_ssl.models.heads import mlp, per_view


class BYOL(Method):
    def __init__(
        self, feature_dim: int, hidden_dim: int, out_dim: int, teacher_momentum: float
    ) -> None:
        super().__init__(teacher_momentum=teacher_momentum)
        self.projector = mlp(feature_dim, hidden_dim, out_dim, output="bias")
        self.predictor = mlp(out_dim, hidden_dim, out_dim, output="bias")
        self.teacher_projector = self.follower_of(self.projector)

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        projections = per_view(self.projector, views)
        predictions = per_view(self.predictor, projections.chunk(2))
        targets = per_view(self.teacher_projector, teacher_views)
        return Output(cosine_sim_loss(targets, predictions, gather=True), projections)

    def levels(self, batch_size: int) -> tuple[float, float]:
        return -1.0, 1.0
