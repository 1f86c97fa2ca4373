"""Features of `eval.train` and `eval.test`, with classes numbered alike in both."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dist_ssl.config.schema import Config, Eval
from dist_ssl.console import counted
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.splits import Mixed
from dist_ssl.data.loading.masks import has_masks
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import holdout, leaks
from dist_ssl.evaluation.classes import Labels, Unscorable, check_bank, match_classes
from dist_ssl.evaluation.features import Extractor, own_blocks

_SETS = ("train", "test")
_ROWS_AT_ONCE = 8192


@dataclass
class Labelled:
    """This rank's part. In rank order, the parts are the data set in its own order."""

    features: Tensor  # (n, D) on the host
    labels: Tensor  # (n,) int64
    total: int
    # (n,) int64, equal for images with equal pixels. Needed if the sets may share images.
    fingerprints: Tensor = field(default_factory=Tensor)
    # How many of the set's images, on all ranks, are in the other set too.
    overlap: int = 0
    # (n,) int64, if the set is scored against itself: each image's fold, or -1 if it is not scored.
    folds: Tensor | None = None
    # How many different images, scenes or series it has on all ranks, if that is known.
    distinct: int | None = None

    @property
    def is_in_bank(self) -> bool:
        """Whether some of a test set's images are in the bank too."""
        return bool(self.overlap) or self.folds is not None

    def error(self, accuracy: float, scored: int) -> float:
        """Of a score on so many of its images, in points."""
        if self.folds is None:
            return holdout.standard_error(accuracy, self.distinct or scored)
        return holdout.cross_validated_error(accuracy, self.distinct or scored)


def check_has_bank(settings: Eval) -> None:
    if not settings.train:
        raise UserError(
            "Scoring needs labelled data in eval.train, which is then scored against itself, or in "
            "both eval.train and eval.test. Masks are labels too. A model with a text tower needs "
            "only eval.test, with captions or class names."
        ).on_all_ranks()


def open_labelled_sets(
    config: Config, world: World, trained_on: Dataset | None = None
) -> list[Dataset]:
    """`eval.train`, then `eval.test` if it is set. May raise Unscorable. A collective.

    Needs no model, so it can come before the slow work. `trained_on` is for a run's own scores.
    """
    check_has_bank(config.eval)
    named = [name for name in _SETS if getattr(config.eval, name)]
    sets = {name: open_set(config, name, world, trained_on) for name in named}
    opened = list(sets.values())
    # Masks can be scored without labels.
    if not world.on_first(lambda: has_masks(opened[0], config.data)):
        listed = [_listed(config, name, dataset) for name, dataset in sets.items()]
        if listed[0] and listed[-1]:
            match_classes(listed[0], listed[-1])
        elif listed[0]:
            check_bank(listed[0])
    if trained_on and not trained_on.selection.is_former and leaks.uses_labels(config):
        world.on_first(partial(leaks.check_listings, config, trained_on, opened[-1]))
    return opened


def open_set(
    config: Config, name: str, world: World, trained_on: Dataset | None, *, captions: bool = False
) -> Dataset:
    """`name` is `train` or `test`. A collective."""
    # A run tells by their identity whether its scores can still be compared.
    identifies = trained_on is not None and not trained_on.selection.is_former
    search = Search(
        getattr(config.eval, name),
        config.data,
        whole_names=True,
        label_field=config.eval.label_field,
        digests_labels=identifies,
        digests_masks=identifies,
        captions=captions,
        identifies=identifies,
        one_split=True,
        like=trained_on,
    )
    try:
        return open_dataset(search, world)
    except Mixed as error:
        raise Unscorable(f"eval.{name}: {error}") from None


def extract_classes(
    extractor: Extractor, sets: dict[str, Dataset]
) -> tuple[list[Labelled], list[str]]:
    """Also return the class names. `sets` are by `train` and `test`. A collective."""
    world = extractor.world
    is_alone = list(sets) == ["train"]
    parts = [_extract(extractor, sets[name], name, by_units=is_alone) for name in sets]
    is_former = next(iter(sets.values())).selection.is_former
    seen = [
        Labels(_origin(extractor.config, name), set().union(*world.gather(set(labels))), is_former)
        for name, (_, labels, _) in zip(sets, parts, strict=True)
    ]
    classes, places = match_classes(seen[0], seen[-1])
    return [
        Labelled(
            features,
            torch.tensor([places[label] for label in labels], dtype=torch.int64),
            sum(world.gather(len(labels))),
            torch.from_numpy(fingerprints),
        )
        for features, labels, fingerprints in parts
    ], classes


def extract_labelled(
    extractor: Extractor, sets: Sequence[Dataset]
) -> tuple[Labelled, Labelled, list[str]]:
    """Return the bank, the test set and the class names. May raise Unscorable. A collective."""
    (bank, *given), classes = extract_classes(extractor, dict(zip(_SETS, sets, strict=False)))
    if not given:
        is_few = bank.total <= holdout.MOST_FOR_CROSS_VALIDATION and not sets[0].selection.is_former
        split = _cross_validate if is_few else _hold_out
        return *split(bank, extractor), classes
    (test,) = given
    bank.overlap, test.overlap = _count_overlap(
        bank.fingerprints.numpy(), test.fingerprints.numpy(), extractor.world
    )
    if test.overlap:
        extractor.say_once(
            f"{test.overlap:,} of the {test.total:,} images of eval.test are in eval.train too. "
            "No image takes part in its own score."
        )
    return bank, test, classes


def _of_all_ranks(whole: Labelled, world: World) -> tuple[np.ndarray, np.ndarray, slice]:
    """Labels and fingerprints, and which of them are this rank's. A collective."""
    parts = world.gather(torch.stack([whole.labels, whole.fingerprints]).numpy())
    first = sum(part.shape[1] for part in parts[: world.rank])
    labels, fingerprints = np.hstack(parts)
    return labels, fingerprints, slice(first, first + len(whole.labels))


def _count_scored(is_scored: np.ndarray, config: Config) -> int:
    if not is_scored.any():
        raise Unscorable(
            f"{_origin(config, 'train')} has no class with two different images, so none can be "
            "held out to be scored. A scene or a series counts as one. Label more images, or set "
            "eval.test."
        )
    return int(is_scored.sum())


def _cross_validate(whole: Labelled, extractor: Extractor) -> tuple[Labelled, Labelled]:
    """The bank and the test set: both are all images, but for classes of one. A collective."""
    labels, fingerprints, own = _of_all_ranks(whole, extractor.world)
    folds = holdout.folds_of(labels, fingerprints)
    count = _count_scored(folds >= 0, extractor.config)
    extractor.say_once(
        f"With no eval.test, {count:,} of the {whole.total:,} images of eval.train are scored by "
        "cross-validation."
    )
    whole.folds = torch.from_numpy(folds[own])
    rows, distinct = whole.folds >= 0, len(np.unique(fingerprints[folds >= 0]))
    parts = (whole.features[rows], whole.labels[rows], count, whole.fingerprints[rows])
    return whole, Labelled(*parts, folds=whole.folds[rows], distinct=distinct)


def _hold_out(whole: Labelled, extractor: Extractor) -> tuple[Labelled, Labelled]:
    """The bank and the test set. The bank takes over the memory of `whole`. A collective."""
    labels, fingerprints, rows_of_rank = _of_all_ranks(whole, extractor.world)
    held = holdout.held_out(labels, fingerprints)
    count = _count_scored(held, extractor.config)
    extractor.say_once(
        f"With no eval.test, a fixed fifth of each class of eval.train is scored: {count:,} of "
        f"{whole.total:,} images."
    )
    features, own = whole.features, torch.from_numpy(held[rows_of_rank])
    test = Labelled(features[own], whole.labels[own], count, whole.fingerprints[own])
    test.distinct = len(np.unique(fingerprints[held]))
    (kept,) = torch.where(~own)
    bank = features[: len(kept)]
    for place, rows in zip(bank.split(_ROWS_AT_ONCE), kept.split(_ROWS_AT_ONCE), strict=True):
        place.copy_(features[rows])
    return Labelled(bank, whole.labels[kept], whole.total - count, whole.fingerprints[kept]), test


def _origin(config: Config, name: str) -> str:
    first, *others = getattr(config.eval, name)
    return f"eval.{name} ({first}{', ...' if others else ''})"


def _listed(config: Config, name: str, dataset: Dataset) -> Labels | None:
    """None for a set with tar files, whose labels lie inside them."""
    folders = [dataset.folders.get(shard.url) for shard in dataset.shards if not shard.skipped]
    if any(folder is None for folder in folders):
        return None
    found = {label for folder in folders if folder for label in folder.classes}
    return Labels(_origin(config, name), found, dataset.selection.is_former)


def _extract(
    extractor: Extractor, dataset: Dataset, name: str, *, by_units: bool
) -> tuple[Tensor, list[Label], np.ndarray]:
    """Features, labels and fingerprints of this rank's labelled images.

    With `by_units`, all tiles of a scene and all slices of a series have one fingerprint.
    """
    world = extractor.world
    own = own_blocks(dataset, extractor.config.eval.batch_size, world)
    features = torch.empty(sum(map(len, own)), extractor.width, dtype=extractor.dtype)
    fingerprints = np.empty(len(features), np.int64)
    labels: list[Label] = []
    unlabelled = 0
    title = f"Features of eval.{name}"
    with closing(extractor.blocks(dataset, own, title, fingerprints=True)) as blocks:
        for block in blocks:
            found = [meta.meaning for meta in block.metadata]
            keep = [row for row, label in enumerate(found) if label is not None]
            rows = slice(len(labels), len(labels) + len(keep))
            of_block = block.fingerprints
            if by_units:
                of_block = holdout.units_of(block.metadata, of_block)
            features[rows], fingerprints[rows] = block.features[keep], of_block[keep]
            labels += [label for label in found if label is not None]
            unlabelled += len(found) - len(keep)
    if unlabelled := sum(world.gather(unlabelled)):
        extractor.say_once(f"Left out {counted(unlabelled, 'image')} of eval.{name} with no label.")
    return features[: len(labels)], labels, fingerprints[: len(labels)]


def _count_overlap(bank: np.ndarray, test: np.ndarray, world: World) -> tuple[int, int]:
    """From this rank's fingerprints. Of the bank, only those that both sets have are sent."""
    whole_test = np.concatenate(world.gather(test))
    in_both = np.concatenate(world.gather(bank[np.isin(bank, whole_test)]))
    return len(in_both), int(np.isin(whole_test, in_both).sum())
