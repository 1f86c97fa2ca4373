"""A linear classifier on frozen features, its learning rate chosen on held-out training rows."""

import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dist_ssl.losses import focal_loss
from dist_ssl.progress import tracked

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
        parts = map(self._inputs, features.split(_ROWS_AT_ONCE))
        return torch.cat([_logits(part, self._weights)[0].argmax(0).cpu() for part in parts])

    def linear(self) -> nn.Linear:
        """The same classifier as one layer on the raw features, in float64 on the host."""
        weights, mean, std = (
            values.to("cpu", torch.float64) for values in (self._weights[0], self.mean, self.std)
        )
        layer = nn.utils.skip_init(nn.Linear, len(mean), self.classes, dtype=torch.float64)
        layer.weight.data = weights[:, :-1] / std
        layer.bias.data = weights[:, -1] - layer.weight.data @ mean
        return layer.requires_grad_(False)

    def _search(self, training: Tensor, held_out: Tensor) -> float:
        weights = self._fit(training, LEARNING_RATES)
        correct, loss = torch.zeros(2, len(LEARNING_RATES), dtype=torch.float64)
        for rows in held_out.split(_ROWS_AT_ONCE):
            logits = _logits(self._inputs(self.features[rows]), weights)
            targets = self._targets(rows, weights)
            correct += (logits.argmax(1) == targets).sum(1).cpu()
            loss += F.cross_entropy(logits, targets, reduction="none").sum(1).cpu()
        ranking = zip(
            (-correct).tolist(), loss.nan_to_num(math.inf).tolist(), LEARNING_RATES, strict=True
        )
        return min(ranking)[2]

    def _fit(self, rows: Tensor, rates: Sequence[float]) -> Tensor:
        """`(len(rates), classes, D + 1)`: a classifier for each rate, by SGD with cosine decay."""
        shape = (len(rates), self.classes, self.features.shape[1] + 1)
        weights = torch.zeros(shape, dtype=self.dtype, device=self.device)
        velocity = torch.zeros_like(weights)
        peaks = torch.tensor(rates, dtype=self.dtype, device=self.device)[:, None, None]
        per_epoch = math.ceil(len(rows) / _BATCH)
        epochs = max(self.epochs, math.ceil(_LEAST_STEPS / per_epoch))
        generator = torch.Generator().manual_seed(0)

        def batches() -> Iterator[tuple[Tensor, Tensor]]:
            shuffled = rows[torch.randperm(len(rows), generator=generator)]
            for batch in shuffled.tensor_split(per_epoch):
                inputs = self._inputs(self.features.index_select(0, batch))
                yield inputs, self._targets(batch, weights)

        # A single batch is the same in each of its thousand epochs.
        only = list(batches()) if per_epoch == 1 else None
        for epoch in tracked("Linear probe", range(epochs), unit="epochs"):
            for number, (inputs, targets) in enumerate(only or batches()):
                slopes = self._slopes(_logits(inputs, weights), targets)
                velocity.flatten(0, 1).addmm_(
                    slopes.flatten(0, 1), inputs, beta=0.9, alpha=1 / len(inputs)
                )
                decay = (1 + math.cos(math.pi * (epoch + number / per_epoch) / epochs)) / 2
                weights.addcmul_(velocity, peaks, value=-decay)
        return weights

    def _slopes(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Of the summed loss, by the `(rates, classes, N)` logits."""
        if not self.gamma:  # Autograd would take longer than the products.
            minus_one = logits.new_full((), -1).expand_as(targets[:, None])
            return logits.softmax(1).scatter_add_(1, targets[:, None], minus_one)
        loss = focal_loss(logits.requires_grad_(), targets, 1.0, self.gamma, "sum")
        return torch.autograd.grad(loss, logits)[0]

    def _inputs(self, features: Tensor) -> Tensor:
        """`(N, D)` to `(N, D + 1)`: standardised, and a 1 for the bias."""
        standard = (features.to(self.device, self.dtype) - self.mean).div_(self.std)
        return F.pad(standard, (0, 1), value=1)

    def _targets(self, rows: Tensor, weights: Tensor) -> Tensor:
        return self.labels[rows].to(self.device).expand(len(weights), -1)


def _logits(inputs: Tensor, weights: Tensor) -> Tensor:
    """`(rates, classes, N)`. With the rows last, a softmax over few classes is vectorised."""
    return (weights.flatten(0, 1) @ inputs.T).unflatten(0, weights.shape[:2])


def _split(labels: Tensor) -> tuple[Tensor, Tensor]:
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    held_out = torch.arange(len(labels)) % _HELD_OUT == _HELD_OUT - 1
    return by_class[~held_out], by_class[held_out]
