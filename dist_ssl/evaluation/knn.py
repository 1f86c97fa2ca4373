"""Weighted k-nearest-neighbour votes by cosine, in tiles. The bank stays split over the ranks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.labelled import Labelled, extract_labelled
from dist_ssl.losses.rows import unit_rows
from dist_ssl.progress import tracked

TEMPERATURE = 0.1
_MOST_NEIGHBOURS = 200
_QUERIES_AT_ONCE = {"cpu": 1024, "cuda": 8192}
_BANK_ROWS_AT_ONCE = 8192
_MOST_CANDIDATES = 2**23


class KnnScore(NamedTuple):
    top1: float  # in percent
    error: float
    k: int
    bank: Labelled
    test: Labelled
    classes: list[str]


def knn_score(extractor: Extractor, sets: Sequence[Dataset]) -> KnnScore:
    """Of the sets that `open_labelled_sets` gave. May raise Unscorable. A collective."""
    bank, test, classes = extract_labelled(extractor, sets)
    wanted = extractor.config.eval.k
    k = neighbour_count(wanted, bank.total - 1 if test.is_in_bank else bank.total, len(classes))
    if k != wanted:
        extractor.say_once(f"kNN uses k = {k}, for a bank of {bank.total:,} images.")
    top1 = knn_accuracy(bank, test, len(classes), k, extractor.world)
    return KnnScore(top1, test.error(top1, test.total), k, bank, test, classes)


def neighbour_count(wanted: int | None, images: int, classes: int) -> int:
    """`eval.k` for a bank of this size. Far more voters than a class has images would drown it."""
    suited = min(_MOST_NEIGHBOURS, math.isqrt(images), images // classes)
    return max(1, min(wanted or suited, images))


def knn_accuracy(
    bank: Labelled, test: Labelled, classes: int, k: int | None, world: World
) -> float:
    """Top-1, in percent. No image votes for itself or for a copy. A collective."""
    k = neighbour_count(k, bank.total, classes)
    at_once = min(_QUERIES_AT_ONCE[world.device.type], _MOST_CANDIDATES // max(k, classes))
    longest = max(world.gather(len(test.features)))
    size = max(1, min(longest, at_once // world.size))
    shares = Shares((size,) * world.size, world.rank)
    correct = 0

    def of_all_ranks(own: Tensor) -> Tensor:
        padded = torch.cat([own, own.new_zeros(size - len(own), *own.shape[1:])])
        return shares.gather(padded.to(world.device))

    for first in tracked("kNN", range(0, longest, size), unit="batches"):
        world.vote()
        rows = slice(first, first + size)
        barred = of_all_ranks(test.fingerprints[rows]) if test.is_in_bank else None
        queries = unit_rows(of_all_ranks(test.features[rows]))
        similarities, labels = _nearest(queries, barred, bank, k)
        if world.size > 1:
            similarities, labels = _best(
                _to_owners(similarities, size), _to_owners(labels, size), k
            )
        weights = (similarities / TEMPERATURE).exp().double()
        votes = weights.new_zeros(size, classes).scatter_add_(1, labels, weights)
        # An image that nobody may vote on counts as wrong.
        predicted = votes.argmax(1).masked_fill(votes.sum(1) == 0, -1).cpu()
        correct += int((predicted[: len(test.labels[rows])] == test.labels[rows]).sum())
    return 100 * sum(world.gather(correct)) / test.total


def _nearest(
    queries: Tensor, barred: Tensor | None, bank: Labelled, k: int
) -> tuple[Tensor, Tensor]:
    """Similarities and labels `(Q, k)` in this rank's part of the bank; -inf where it runs out.

    `barred` is `(Q,)`: for each query, the fingerprint of the rows that it may not have.
    """
    best = queries.new_full((len(queries), k), -torch.inf)
    labels = torch.zeros_like(best, dtype=torch.int64)
    for first in range(0, len(bank.features), _BANK_ROWS_AT_ONCE):
        rows = slice(first, first + _BANK_ROWS_AT_ONCE)
        tile = queries @ unit_rows(bank.features[rows].to(queries.device)).T
        if barred is not None:
            same = barred[:, None] == bank.fingerprints[rows].to(queries.device)
            tile.masked_fill_(same, -torch.inf)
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
