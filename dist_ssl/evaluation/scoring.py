"""`eval`: a model's scores by kNN and linear probes, and with a text tower by its texts too."""

import statistics
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dist_ssl.config.effects import refuse_unused
from dist_ssl.config.schema import Eval
from dist_ssl.config.trees import Overrides, dotted
from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import recorded_shards
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import leaks
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.confusion import accuracy_of
from dist_ssl.evaluation.data_check import check_reading
from dist_ssl.evaluation.features import Extractor, join_on_first
from dist_ssl.evaluation.head_scores import HeadScore
from dist_ssl.evaluation.holdout import FOLDS
from dist_ssl.evaluation.knn import KnnScore
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.evaluation.opening import find_model, open_extractor
from dist_ssl.evaluation.probe import Probe
from dist_ssl.evaluation.sets import (
    BANK,
    Sets,
    head_scorer,
    knn_of,
    masked_sets,
    open_sets,
    take_scores,
)
from dist_ssl.evaluation.trained.sources import Place
from dist_ssl.methods import is_supervised
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.runs.evaluations import save_scores

_WITHHELD = 5  # at most one image in this many, of each class


def score(
    model: Place, overrides: Overrides, world: World, backbone: nn.Module | None = None
) -> dict[str, Any]:
    """Accuracies are in percent. A collective."""
    source, config = find_model(model, overrides, world)
    refuse_unused(overrides, ["eval.patches", "eval.maps"])
    if not source.has_text:
        refuse_unused(overrides, ["data.text_field"])
    sets = open_sets(config, world, has_text=source.has_text, has_head=source.has_head)
    datasets, run = list(sets.values()), source.ours
    extractor, opened = open_extractor(source, config, datasets[0], world, backbone)
    if isinstance(run, Checkpoint) and is_supervised(config.method):
        leaks.check_shards(config, recorded_shards(run.data["shards"]), datasets[-1])
    with extractor.hardware.tuned():
        check_reading(extractor, sets, overrides)
        if not (masked := masked_sets(sets, config, world)):
            refuse_unused(overrides, ["data.mask_classes"])
        elif not masked.has_classes:
            refuse_unused(overrides, ["eval.k"])
        knn = knn_of(extractor, sets, masked)
        found = take_scores(extractor, sets, knn, masked, _of_the_head(extractor, sets))
        scores: dict[str, Any] = {"step": opened.weights.step, **found.row}
        scores |= _with_probe(knn, config.eval, world) if knn else {}
    if masked and found.masks:
        scores |= {"iou_per_class": found.masks.iou_per_class, "masks_scored": found.masks.images}
        scores.setdefault("train_samples", len(masked.train.indices))
    if found.head:
        scores["head_per_class"] = found.head.per_class
    scores.setdefault("test_samples", found.images)
    if found.retrieval:
        scores |= {"captioned_images": found.retrieval.images, "captions": found.retrieval.captions}
    if isinstance(run, Checkpoint):
        settings = dotted({"eval": config.saved()["eval"]})
        world.on_first(lambda: save_scores(run.path, settings, scores, config.data))
    return scores


def _of_the_head(extractor: Extractor, sets: Sets) -> HeadScore | None:
    """With a bank, the features may well be scored on other classes than the head's."""
    try:
        return head_scorer(sets)(extractor) if extractor.head else None
    except UserError as error:
        if BANK not in sets or not error.shared:
            raise
        say(f"The model's own head is not scored. {error}")
        return None


def _with_probe(knn: KnnScore, settings: Eval, world: World) -> dict[str, Any]:
    """One rank fits the probe on rows in the data's own order, so the rank count plays no part."""
    bank, test = (_whole_on_first(part, world) for part in (knn.bank, knn.test))
    return {
        "knn_k": knn.k,
        **world.on_first(lambda: _linear_scores(bank, test, knn.classes, settings, world.device)),
        "train_samples": bank.total,
        "test_samples": test.total,
        "overlap": test.overlap,
    }


def rows_apart(bank: Labelled, test: Labelled) -> tuple[Tensor, Tensor]:
    """Masks of the rows to train on and the rows to score, with no image in both.

    An image that both sets hold is withheld from training, until a fifth of its class is. Past
    that, it is trained on and not scored. Fingerprints give the order, which is as good as random.
    """
    in_both = torch.isin(bank.fingerprints, test.fingerprints)
    labels, fingerprints = bank.labels[in_both], bank.fingerprints[in_both]
    withheld = [
        fingerprints[labels == label].unique()[: -(-count // _WITHHELD)]
        for label, count in enumerate(bank.labels.bincount().tolist())
    ]
    trained = ~torch.isin(bank.fingerprints, torch.cat(withheld))
    return trained, ~torch.isin(test.fingerprints, bank.fingerprints[trained])


def _rounds(bank: Labelled, test: Labelled) -> list[tuple[Tensor | slice, Tensor | slice]]:
    """For each probe, the bank's rows that train it, and the test set's that score it."""
    if bank.folds is not None and test.folds is not None:
        folds = [fold for fold in range(FOLDS) if (test.folds == fold).any()]
        return [(bank.folds != fold, test.folds == fold) for fold in folds]
    # A slice copies nothing, and the bank can be most of the host's memory.
    return [rows_apart(bank, test) if test.overlap else (slice(None), slice(None))]


def _linear_scores(
    bank: Labelled, test: Labelled, classes: list[str], settings: Eval, device: torch.device
) -> dict[str, Any]:
    epochs, gamma = settings.probe_epochs, settings.focal_gamma
    predictions, truths, rates = [], [], []
    for trained, scored in _rounds(bank, test):
        if not len(labels := bank.labels[trained]):
            raise Unscorable(
                "eval.train has too few images that are not in eval.test to train a probe. Give it "
                "at least two different images of each class."
            )
        probe = Probe(bank.features[trained], labels, len(classes), epochs, gamma, device)
        predictions.append(probe.predict(test.features[scored]))
        truths.append(test.labels[scored])
        rates.append(probe.learning_rate)
    test_labels = torch.cat(truths)
    right = test_labels[torch.cat(predictions) == test_labels]
    hits, totals = (each.bincount(minlength=len(classes)).tolist() for each in (right, test_labels))
    accuracy = accuracy_of(classes, hits, totals)
    return {
        "linear_top1": accuracy.top1,
        "linear_error": test.error(accuracy.top1, len(test_labels)),
        "linear_balanced": accuracy.balanced,
        "linear_lr": statistics.median_low(rates),
        "linear_per_class": accuracy.per_class,
        "linear_test_samples": len(test_labels),
    }


def _whole_on_first(part: Labelled, world: World) -> Labelled:
    features, labels, fingerprints = (
        join_on_first(rows, world) for rows in (part.features, part.labels, part.fingerprints)
    )
    folds = None if part.folds is None else join_on_first(part.folds, world)
    return replace(part, features=features, labels=labels, fingerprints=fingerprints, folds=folds)
