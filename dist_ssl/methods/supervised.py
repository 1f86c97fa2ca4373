"""What `classify` and `segment` share: a head that starts as a linear probe, and its loss."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor, nn

from dist_ssl.compiling import fused
from dist_ssl.config.fields import NotNegative, Positive, Share, Width
from dist_ssl.config.methods import ONE_PLAIN_VIEW, MethodSettings
from dist_ssl.losses import focal_loss
from dist_ssl.methods.base import Clock, Encoded, Method
from dist_ssl.models.task_heads import Head, HeadSpec


def _refuse_width(width: Any) -> None:
    if width is not None:
        raise ValueError("the head has one output for each class, so set it to null")


class Supervised(Method):
    """Every loss is that of a single image, so each chunk runs once."""

    takes_one_view = True
    takes_classes = True
    # AdamW's first steps move every weight by the whole rate, which would undo the probe.
    least_warmup_steps = 10
    head: Head
    class_weights: Tensor

    class Settings(MethodSettings):
        # A colour may be what tells two classes apart.
        views: ClassVar = ONE_PLAIN_VIEW | {"min_scale": 0.6}

        hidden_dim: Width | None = None  # type: ignore[assignment]
        out_dim: Annotated[None, BeforeValidator(_refuse_width)] = None  # type: ignore[assignment]
        focal_gamma: NotNegative = 0.0
        class_balance: Share = 0.0
        """Each class's weight is 1 / frequency, to this power. With 1, all classes count alike."""
        label_smoothing: Annotated[Share, Field(lt=1)] = 0.0
        """The share of each target that is spread evenly over all classes."""
        head_lr_scale: Positive = 0.1

    def __init__(self, feature_dim: int, **settings: Any) -> None:
        super().__init__()
        self.settings, self.feature_dim = self.Settings(**settings), feature_dim

    def add_head(self, spec: HeadSpec) -> None:
        self.head = spec.build()
        self.register_buffer("class_weights", torch.ones(len(spec.classes)))

    @torch.no_grad()
    def start_from(self, probe: nn.Linear, counts: Tensor) -> None:
        self.head.weight.copy_(probe.weight)
        self.head.bias.copy_(probe.bias)
        # A class that was not counted weighs as much as the rarest one that was.
        weights = (
            counts.double().clamp(min=counts[counts > 0].min()) ** -self.settings.class_balance
        )
        self.class_weights.copy_(weights * counts.sum() / (weights * counts).sum())

    def losses(self, logits: Tensor, classes: Tensor) -> Tensor:
        """`(N, K, *)` logits and `(N, *)` true classes to `(N, *)`."""
        losses = focal_loss(logits, classes, 1.0, self.settings.focal_gamma, "none")
        if smoothing := self.settings.label_smoothing:
            return losses.lerp(logits.logsumexp(1) - logits.mean(1), smoothing)
        return losses

    def scored(self, pooled: Tensor, logits: Tensor, targets: Tensor, labelled: Tensor) -> Encoded:
        """`(N, K, *)` logits and `(N, *)` classes, which are negative where there is no label."""
        losses, hits = self._sums(logits, targets)
        metrics = {"train_accuracy": 100 * hits / labelled}
        return Encoded([pooled], losses=[losses / labelled], metrics=metrics)

    @fused
    def _sums(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """`(N,)` each: an image's summed loss, and how many of its labels are predicted."""
        known = targets.clamp(min=0)
        losses = self.losses(logits, known) * self.class_weights[known]
        losses = torch.where(targets >= 0, losses, 0)
        hits = logits.max(1).indices == targets
        return losses.reshape(len(losses), -1).sum(1), hits.reshape(len(hits), -1).sum(1)

    def learning_rate(self, head: str, clock: Clock, scheduled: float, peak: float) -> float:
        return scheduled * self.settings.head_lr_scale
