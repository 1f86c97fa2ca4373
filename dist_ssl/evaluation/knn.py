"""Weighted k-nearest-neighbour votes by cosine, in tiles. The bank stays split over the ranks."""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.losses.rows import unit_rows

TEMPERATURE = 0.1
_MOST_NEIGHBOURS = 200
_QUERIES_AT_ONCE = {"cpu": 1024, "cuda": 8192}
_BANK_ROWS_AT_ONCE = 8192
_MOST_CANDIDATES = 2**23


def neighbour_count(wanted: int | None, images: int, classes: int) -> int:
    """`eval.k` for a bank of this size. Far more voters than a class has images would drown it."""
    suited = min(_MOST_NEIGHBOURS, math.isqrt(images), images // classes)
    return max(1, min(wanted or suited, images))


def knn_accuracy(
    bank: Labelled, test: Labelled, classes: int, k: int | None, world: World
) -> float:
    """Top-1, in percent. A collective."""
    k = neighbour_count(k, bank.total, classes)
    at_once = min(_QUERIES_AT_ONCE[world.device.type], _MOST_CANDIDATES // max(k, classes))
    longest = max(world.gather(len(test.features)))
    size = max(1, min(longest, at_once // world.size))
    shares = Shares((size,) * world.size, world.rank)
    correct = 0
    for first in range(0, longest, size):
        world.vote()
        own = test.features[first : first + size]
        padded = torch.cat([own, own.new_zeros(size - len(own), own.shape[1])])
        similarities, labels = _nearest(shares.gather(unit_rows(padded.to(world.device))), bank, k)
        if world.size > 1:
            similarities, labels = _best(
                _to_owners(similarities, size), _to_owners(labels, size), k
            )
        weights = (similarities / TEMPERATURE).exp().double()
        votes = weights.new_zeros(size, classes).scatter_add_(1, labels, weights)
        predicted = votes.argmax(1)[: len(own)].cpu()
        correct += int((predicted == test.labels[first : first + size]).sum())
    return 100 * sum(world.gather(correct)) / test.total


def _nearest(queries: Tensor, bank: Labelled, k: int) -> tuple[Tensor, Tensor]:
    """Similarities and labels `(Q, k)` in this rank's part of the bank; -inf where it runs out."""
    best = queries.new_full((len(queries), k), -torch.inf)
    labels = torch.zeros_like(best, dtype=torch.int64)
    for first in range(0, len(bank.features), _BANK_ROWS_AT_ONCE):
        rows = slice(first, first + _BANK_ROWS_AT_ONCE)
        tile = queries @ unit_rows(bank.features[rows].to(queries.device)).T
        top, columns = tile.topk(min(k, tile.shape[1]), sorted=False)
        top_labels = bank.labels[rows].to(queries.device)[columns]
        best, labels = _best(torch.cat([best, top], 1), torch.cat([labels, top_labels], 1), k)
    return best, labels


def _best(similarities: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    top, columns = similarities.topk(k, sorted=False)
    return top, labels.gather(1, columns)


def _to_owners(candidates: Tensor, size: int) -> Tensor:
    """`(ranks * size, k)` for all queries to `(size, ranks * k)` for this rank's."""
    received = torch.empty_like(candidates)
    dist.all_to_all_single(received, candidates.contiguous())
    return torch.cat(received.split(size), dim=1)
