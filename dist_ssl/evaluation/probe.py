"""A linear classifier on frozen features, its learning rate chosen on held-out training rows."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from dist_ssl.console import progress
from dist_ssl.losses import focal_loss

LEARNING_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_BATCH = 512
_LEAST_STEPS = 1000
_HELD_OUT = 10  # one row in this many, of each class
_ROWS_AT_ONCE = 8192


class Probe:
    """`features` `(N, D)` and `labels` `(N,)` stay on the host."""

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        epochs: int,
        gamma: float,
        device: torch.device,
    ) -> None:
        self.features, self.labels = features, labels
        self.classes, self.epochs, self.gamma, self.device = classes, epochs, gamma, device
        # Float64 keeps the thread count out of the score, and costs a CPU little.
        self.dtype = torch.float64 if device.type == "cpu" else torch.float32
        std, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean, self.std = mean.to(device), std.masked_fill(std < 1e-6, 1).to(device)
        training, held_out = _split(labels)
        self.learning_rate = self._search(training, held_out if len(held_out) else training)
        self._weights = self._fit(torch.arange(len(labels)), [self.learning_rate])

    def predict(self, features: Tensor) -> Tensor:
        """`(M, D)` to `(M,)` classes."""
        parts = features.split(_ROWS_AT_ONCE)
        return torch.cat(
            [self._logits(part, self._weights)[..., 0].argmax(1).cpu() for part in parts]
        )

    def _search(self, training: Tensor, held_out: Tensor) -> float:
        weights = self._fit(training, LEARNING_RATES)
        correct, loss = torch.zeros(2, len(LEARNING_RATES), dtype=torch.float64)
        for rows in held_out.split(_ROWS_AT_ONCE):
            logits, targets = (
                self._logits(self.features[rows], weights),
                self._targets(rows, weights),
            )
            correct += (logits.argmax(1) == targets).sum(0).cpu()
            loss += F.cross_entropy(logits, targets, reduction="none").sum(0).cpu()
        ranking = zip(
            (-correct).tolist(), loss.nan_to_num(math.inf).tolist(), LEARNING_RATES, strict=True
        )
        return min(ranking)[2]

    def _fit(self, rows: Tensor, rates: Sequence[float]) -> Tensor:
        """`(D + 1, classes, len(rates))`: a classifier for each rate, by SGD with cosine decay."""
        shape = (self.features.shape[1] + 1, self.classes, len(rates))
        weights = torch.zeros(shape, dtype=self.dtype, device=self.device, requires_grad=True)
        velocity = torch.zeros_like(weights)
        peaks = torch.tensor(rates, dtype=self.dtype, device=self.device)
        per_epoch = math.ceil(len(rows) / _BATCH)
        epochs = max(self.epochs, math.ceil(_LEAST_STEPS / per_epoch))
        generator = torch.Generator().manual_seed(0)
        with progress("Linear probe", epochs) as advance:
            for epoch in range(epochs):
                shuffled = rows[torch.randperm(len(rows), generator=generator)]
                for number, batch in enumerate(shuffled.tensor_split(per_epoch)):
                    logits = self._logits(self.features[batch], weights)
                    loss = focal_loss(logits, self._targets(batch, weights), 1.0, self.gamma)
                    (gradient,) = torch.autograd.grad(loss * len(rates), weights)
                    decay = (1 + math.cos(math.pi * (epoch + number / per_epoch) / epochs)) / 2
                    weights.data.addcmul_(velocity.mul_(0.9).add_(gradient), peaks, value=-decay)
                advance()
        return weights.detach()

    def _logits(self, features: Tensor, weights: Tensor) -> Tensor:
        standard = (features.to(self.device, self.dtype) - self.mean) / self.std
        return torch.tensordot(F.pad(standard, (0, 1), value=1), weights, dims=1)

    def _targets(self, rows: Tensor, weights: Tensor) -> Tensor:
        return self.labels[rows].to(self.device)[:, None].expand(-1, weights.shape[2])


def _split(labels: Tensor) -> tuple[Tensor, Tensor]:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    held_out = torch.arange(len(labels)) % _HELD_OUT == _HELD_OUT - 1
    return by_class[~held_out], by_class[held_out]
