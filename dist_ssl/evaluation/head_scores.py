"""Scores a fine-tuned model by its own head, on images that it was not trained on."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.evaluation.classes import Labels, match_classes
from dist_ssl.evaluation.confusion import accuracy_of
from dist_ssl.evaluation.features import Block, Extractor, own_blocks
from dist_ssl.evaluation.holdout import standard_error, units_of
from dist_ssl.evaluation.mask_survey import Masked, find_masks
from dist_ssl.evaluation.segmentation import score_masks
from dist_ssl.models.task_heads import Classes, Head
from dist_ssl.runs.scores import HEAD_MIOU, HEAD_TOP1

_WORST, _MOST_CLASSES_IN_A_TABLE = 10, 20


class HeadScore(NamedTuple):
    row: dict[str, Any]
    # Each class's accuracy or, for masks, its intersection over union.
    per_class: dict[str, float]
    images: int
    # The samples that it is most wrong about.
    worst: list[int]
    # (n, D), of this rank's images or a sample of them.
    features: Tensor
    # Of this rank's scored images and their scenes, to look for in the training data.
    fingerprints: list[int]


class HeadScorer:
    """Scores one data set, and surveys its masks only once. `name` is for messages."""

    def __init__(self, name: str, dataset: Dataset) -> None:
        self.name, self.dataset = name, dataset
        self._masked: Masked | None = None

    def __call__(self, extractor: Extractor) -> HeadScore:
        """May raise Unscorable. A collective."""
        head, config, world = extractor.head, extractor.config, extractor.world
        assert head
        if not (masks := head.spec.classes.masks):
            return _score_classes(extractor, head, self.dataset, self.name)
        if not self._masked:
            (self._masked,) = find_masks({self.name: self.dataset}, config, world, masks)
        score = score_masks(extractor, self._masked, lambda patches: head(patches).softmax(1))
        row = {
            HEAD_MIOU.key: score.miou,
            HEAD_MIOU.error_key: score.error,
            "head_pixel_accuracy": score.pixel_accuracy,
            "confusion": _confusion(score.table, head.spec.classes),
        }
        seen = score.fingerprints + (self._masked.units.tolist() if world.is_first else [])
        return HeadScore(row, score.iou_per_class, score.images, score.worst, score.features, seen)


class _Answer(NamedTuple):
    sample: int
    label: Label
    predicted: int
    probability: float


def _places_among(classes: Classes, labels: Labels) -> dict[Label, int]:
    """Each label's place among the head's classes. Raises Unscorable if one has none."""
    _, matched = match_classes(Labels("the model's head", classes.names), labels)
    places = {matched[name]: place for place, name in enumerate(classes.names)}
    return {label: places[matched[label]] for label in labels.found}


def _answers(head: Head, block: Block) -> Iterator[_Answer]:
    """For the images that have a label."""
    with torch.no_grad():
        greatest, predicted = head(block.features.to(head.weight.device)).softmax(1).max(1)
    columns = block.indices.tolist(), block.metadata, predicted.tolist(), greatest.tolist()
    for sample, meta, number, probability in zip(*columns, strict=True):
        if meta.meaning is not None:
            yield _Answer(sample, meta.meaning, number, probability)


def _score_classes(extractor: Extractor, head: Head, dataset: Dataset, name: str) -> HeadScore:
    world, classes = extractor.world, head.spec.classes
    own = own_blocks(dataset, extractor.config.eval.batch_size, world)
    features = torch.empty(sum(map(len, own)), extractor.width, dtype=extractor.dtype)
    fingerprints: list[int] = []
    answers: list[_Answer] = []
    with closing(extractor.blocks(dataset, own, f"Scoring {name}", fingerprints=True)) as blocks:
        for block in blocks:
            answers += _answers(head, block)
            rows = slice(len(fingerprints), len(fingerprints) + len(block.features))
            features[rows] = block.features
            fingerprints += units_of(block.metadata, block.fingerprints).tolist()
    found = set().union(*world.gather({answer.label for answer in answers}))
    places = _places_among(classes, Labels(name, found))
    pairs = Counter((places[answer.label], answer.predicted) for answer in answers)
    table = np.zeros((len(classes), len(classes)), np.int64)
    for cell, count in sum(world.gather(pairs), Counter()).items():
        table[cell] = count
    wrong = (answer for answer in answers if places[answer.label] != answer.predicted)
    worst = _surest(answer for part in world.gather(_surest(wrong)) for answer in part)
    images = int(table.sum())
    accuracy = accuracy_of(classes.names, table.diagonal().tolist(), table.sum(1).tolist())
    row = {
        HEAD_TOP1.key: accuracy.top1,
        HEAD_TOP1.error_key: standard_error(accuracy.top1, images),
        "head_balanced": accuracy.balanced,
        "confusion": _confusion(table, classes),
    }
    samples = [answer.sample for answer in worst]
    features = features[: len(fingerprints)]
    return HeadScore(row, accuracy.per_class, images, samples, features, fingerprints)


def _surest(answers: Iterable[_Answer]) -> list[_Answer]:
    return heapq.nsmallest(_WORST, answers, lambda answer: (-answer.probability, answer.sample))


def _confusion(table: np.ndarray, classes: Classes) -> dict[str, Any]:
    """Of `(K, K)` counts with a row for each true class. Of many classes, the most confused."""
    mistakes = table.sum(0) + table.sum(1) - 2 * table.diagonal()
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES_IN_A_TABLE])
    return {
        "classes": [classes.names[number] for number in shown],
        "numbers": shown.tolist(),
        "counts": table[np.ix_(shown, shown)].tolist(),
        "totals": table[shown].sum(1).tolist(),
        "all_classes": len(classes),
    }
