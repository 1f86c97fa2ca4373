"""The `eval` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.distributed.collectives import groups
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import extract_labelled, open_labelled_sets
from dist_ssl.evaluation.of_run import open_extractor
from dist_ssl.evaluation.probe import Probe


def score(path: Path, overrides: Sequence[str], world: World) -> dict[str, Any]:
    """Accuracies are in percent. A collective."""
    extractor, checkpoint = open_extractor(path, overrides, world)
    settings = extractor.config.eval
    bank, test, classes = extract_labelled(extractor, open_labelled_sets(extractor.config, world))
    knn = knn_accuracy(bank, test, len(classes), settings.k, world)
    # One rank fits the probe on rows in the data's own order, so the rank count plays no part.
    features, labels, test_features, test_labels = (
        _join_on_first(rows, world)
        for rows in (bank.features, bank.labels, test.features, test.labels)
    )

    def run_probe() -> dict[str, Any]:
        probe = Probe(
            features,
            labels,
            len(classes),
            settings.probe_epochs,
            settings.focal_gamma,
            world.device,
        )
        right = (probe.predict(test_features) == test_labels).double()
        counts = test_labels.bincount(minlength=len(classes)).tolist()
        hits = test_labels.bincount(right, minlength=len(classes)).tolist()
        per_class = {
            name: 100 * hit / n for name, hit, n in zip(classes, hits, counts, strict=True) if n
        }
        return {
            "linear_top1": 100 * sum(hits) / sum(counts),
            "linear_balanced": sum(per_class.values()) / len(per_class),
            "linear_lr": probe.learning_rate,
            "linear_per_class": per_class,
        }

    sizes = {"train_samples": bank.total, "test_samples": test.total}
    return {"step": checkpoint.step, "knn_top1": knn, **world.on_first(run_probe), **sizes}


def _join_on_first(rows: Tensor, world: World) -> Tensor:
    counts = world.gather(len(rows))
    if world.size == 1:
        return rows
    if not world.is_first:
        if len(rows):
            dist.send(rows.contiguous(), 0, group=groups.host)
        return rows[:0]
    joined = torch.empty(sum(counts), *rows.shape[1:], dtype=rows.dtype)
    joined[: len(rows)] = rows
    for rank, part in enumerate(joined.split(counts)):
        if rank and len(part):
            dist.recv(part, rank, group=groups.host)
    return joined
