"""Features of `eval.train` and `eval.test`, with classes numbered alike in both."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.indexing import Search, open_dataset
from dist_ssl.config.schema import Config, Eval
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.classes import Label, Labels, Unscorable, check_bank, match_classes
from dist_ssl.evaluation.features import Extractor, readable_blocks
from dist_ssl.evaluation.holdout import held_out

_SETS = ("train", "test")
_ROWS_AT_ONCE = 8192


@dataclass
class Labelled:
    """This rank's part. In rank order, the parts are the data set in its own order."""

    features: Tensor  # (n, D) on the host
    labels: Tensor  # (n,) int64
    total: int
    # (n,) int64, equal for images with equal pixels.
    fingerprints: Tensor | None = None
    # How many of the set's images, on all ranks, are in the other set too.
    overlap: int = 0


def check_has_bank(settings: Eval) -> None:
    if not settings.train:
        raise UserError(
            "Scoring needs labelled data in eval.train, of which a fifth is then held out, or in "
            "both eval.train and eval.test."
        ).on_all_ranks()


def open_labelled_sets(config: Config, world: World, *, as_released: bool = False) -> list[Dataset]:
    """`eval.train`, then `eval.test` if it is set. May raise Unscorable. A collective.

    Needs no model, so it can come before the slow work. `as_released` is as in `Search`.
    """
    check_has_bank(config.eval)
    search = partial(
        Search, whole_names=True, label_field=config.eval.label_field, as_released=as_released
    )
    sets = {
        name: open_dataset(search(sources, config.data), world)
        for name in _SETS
        if (sources := getattr(config.eval, name))
    }
    listed = [_listed(config, name, dataset) for name, dataset in sets.items()]
    if listed[0] and listed[-1]:
        match_classes(listed[0], listed[-1])
    elif listed[0]:
        check_bank(listed[0])
    return list(sets.values())


def extract_labelled(
    extractor: Extractor, sets: Sequence[Dataset]
) -> tuple[Labelled, Labelled, list[str]]:
    """Return the bank, the test set and the class names. May raise Unscorable. A collective."""
    world = extractor.world
    parts = [_extract(extractor, dataset, name) for dataset, name in zip(sets, _SETS, strict=False)]
    seen = [
        Labels(_origin(extractor.config, name), set().union(*world.gather(set(labels))))
        for name, (_, labels, _) in zip(_SETS, parts, strict=False)
    ]
    classes, places = match_classes(seen[0], seen[-1])
    bank, *given = (
        Labelled(
            features,
            torch.tensor([places[label] for label in labels], dtype=torch.int64),
            sum(world.gather(len(labels))),
            torch.from_numpy(fingerprints),
        )
        for features, labels, fingerprints in parts
    )
    if not given:
        return *_hold_out(bank, extractor), classes
    (test,) = given
    bank.overlap, test.overlap = _count_overlap(parts[0][2], parts[1][2], world)
    if test.overlap:
        extractor.say_once(
            f"{test.overlap:,} of the {test.total:,} images of eval.test are in eval.train too. "
            "No image takes part in its own score."
        )
    return bank, test, classes


def _hold_out(whole: Labelled, extractor: Extractor) -> tuple[Labelled, Labelled]:
    """The bank and the test set. The bank takes over the memory of `whole`. A collective."""
    assert whole.fingerprints is not None
    world, features = extractor.world, whole.features
    parts = world.gather(torch.stack([whole.labels, whole.fingerprints]).numpy())
    held = held_out(*np.hstack(parts))
    if not (count := int(held.sum())):
        raise Unscorable(
            f"{_origin(extractor.config, 'train')} has no class with two different images, so "
            "none can be held out to be scored. Label more images, or set eval.test."
        )
    extractor.say_once(
        f"With no eval.test, a fixed fifth of each class of eval.train is scored: {count:,} of "
        f"{whole.total:,} images."
    )
    first = sum(it.shape[1] for it in parts[: world.rank])
    own = torch.from_numpy(held[first : first + len(features)])
    test = Labelled(features[own], whole.labels[own], count, whole.fingerprints[own])
    (kept,) = torch.where(~own)
    bank = features[: len(kept)]
    for place, rows in zip(bank.split(_ROWS_AT_ONCE), kept.split(_ROWS_AT_ONCE), strict=True):
        place.copy_(features[rows])
    return Labelled(bank, whole.labels[kept], whole.total - count, whole.fingerprints[kept]), test


def _origin(config: Config, name: str) -> str:
    first, *others = getattr(config.eval, name)
    return f"eval.{name} ({first}{', ...' * bool(others)})"


def _listed(config: Config, name: str, dataset: Dataset) -> Labels | None:
    """None for a set with tar files, whose labels lie inside them."""
    folders = [dataset.folders.get(shard.url) for shard in dataset.shards if not shard.skipped]
    if any(folder is None for folder in folders):
        return None
    return Labels(_origin(config, name), {it for each in folders if each for it in each.classes})


def _extract(
    extractor: Extractor, dataset: Dataset, name: str
) -> tuple[Tensor, list[Label], np.ndarray]:
    """Features, labels and fingerprints of this rank's labelled images."""
    world = extractor.world
    runs = readable_blocks(dataset, extractor.config.eval.batch_size)
    own = [runs[number] for number in world.share(len(runs))]
    features = torch.empty(sum(map(len, own)), extractor.width, dtype=extractor.dtype)
    fingerprints = np.empty(len(features), np.int64)
    labels: list[Label] = []
    unlabelled = 0
    title = f"Features of eval.{name}"
    with closing(extractor.blocks(dataset, own, title, fingerprints=True)) as blocks:
        for block in blocks:
            found = [it.label if it.class_name is None else it.class_name for it in block.abouts]
            keep = [row for row, label in enumerate(found) if label is not None]
            rows = slice(len(labels), len(labels) + len(keep))
            features[rows], fingerprints[rows] = block.features[keep], block.fingerprints[keep]
            labels += [label for label in found if label is not None]
            unlabelled += len(found) - len(keep)
    if unlabelled := sum(world.gather(unlabelled)):
        extractor.say_once(f"Left out {unlabelled:,} images of eval.{name} that have no label.")
    return features[: len(labels)], labels, fingerprints[: len(labels)]


def _count_overlap(bank: np.ndarray, test: np.ndarray, world: World) -> tuple[int, int]:
    """From this rank's fingerprints. Of the bank, only those that both sets have are sent."""
    whole_test = np.concatenate(world.gather(test))
    in_both = np.concatenate(world.gather(bank[np.isin(bank, whole_test)]))
    return len(in_both), int(np.isin(whole_test, in_both).sum())
