"""The labels of a data set as a whole, for work that depends on them."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue import labels
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Metadata, Reader
from dist_ssl.data.loading.sampling import Inspector
from dist_ssl.errors import UserError
from dist_ssl.progress import progress
from dist_ssl.randomness import permutation

_SAMPLES_AT_ONCE, _SOME_SAMPLES = 32, 512


def class_of(meta: Metadata) -> int:
    """A number that is the same for a class in all sources, or -1 if there is no label.

    A name counts before a number, since each folder or table numbers its own names from 0.
    """
    if meta.class_name not in (None, ""):
        return labels.class_number(str(meta.class_name), meta.is_former)
    return -1 if meta.label is None else meta.label


def check_has_labels(dataset: Dataset, settings: Data, method: str) -> None:
    """Reads on until two samples differ in their labels. With few labels that can take a while."""
    found = {class_of(meta): meta for meta in _listed(dataset)}
    with progress("Looking for labels", len(dataset)) as advance:
        for metadata in _in_shards(dataset, settings, settings.label_field):
            found |= {class_of(meta): meta for meta in metadata if meta.fault is None}
            if len(found) > 1:
                break
            advance(len(metadata))
    if len(found) > 1:
        _check_spellings([meta.meaning for meta in found.values()], method)
        return
    is_own = isinstance(dataset, OwnData)
    data = "dataset=" if is_own else "data.train"
    for number, meta in found.items():
        if number >= 0:
            hint = " If the class folders lie further down, give the folder that holds them."
            raise UserError(
                f"{method} needs labels, and all of {data} has the one class {meta.meaning}."
                f"{'' if is_own else hint}"
            )
    way_out = (
        "Give (image, label) pairs, with None for an image that has no label."
        if is_own
        else "They come from class sub-folders, from .cls members, from a table's label or class "
        "column, or from the column or JSON field that data.label_field names."
    )
    raise UserError(f"{method} needs labels, and {data} has none. {way_out}")


def has_field(dataset: Dataset, settings: Data, label_field: str) -> bool:
    """Whether any label comes from that column or JSON field. Reads on until one does."""
    if any(folder.label_column for folder in dataset.folders.values()):
        return True
    is_own = isinstance(dataset, OwnData)
    blocks = () if is_own else _in_shards(dataset, settings, label_field)
    return any(meta.meaning is not None for metadata in blocks for meta in metadata)


def has_classes(dataset: Dataset, settings: Data, label_field: str | None) -> bool:
    """Whether two are seen. Of its shards, only some samples are read."""
    seen = set()
    for meta in chain(_listed(dataset), some_in_shards(dataset, settings, label_field)):
        seen |= {class_of(meta)} - {-1}
        if len(seen) > 1:
            return True
    return False


def some_in_shards(dataset: Dataset, settings: Data, label_field: str | None) -> Iterator[Metadata]:
    """Some hundred samples, from many shards if there are many."""
    per_shard = max(_SAMPLES_AT_ONCE, _SOME_SAMPLES // len(dataset.shards))
    blocks = _in_shards(dataset, settings, label_field, per_shard)
    return islice(chain.from_iterable(blocks), _SOME_SAMPLES)


def _check_spellings(found: list[labels.Label | None], method: str) -> None:
    names = [label for label in found if isinstance(label, str) and label.isdecimal()]
    padded = [name for name in names if labels.plain_number(name) is None]
    if padded and any(isinstance(label, int) for label in found):
        raise UserError(
            f"{method} matches classes across sources, and it is unclear whether the name "
            f"{padded[0]} is the class number {int(padded[0])} of another. Name the classes by "
            "their numbers without leading zeros, or by words in all sources."
        )


def _listed(dataset: Dataset) -> Iterator[Metadata]:
    """An image of each class of each folder or table, and one with no label."""
    for folder in dataset.folders.values():
        for row in np.unique(folder.files[:, 2], return_index=True)[1].tolist():
            image = folder.image(row)
            yield Metadata(image.key, image.path, image.label, image.class_name)


def _in_shards(
    dataset: Dataset, settings: Data, label_field: str | None, most_of_each: int | None = None
) -> Iterator[list[Metadata]]:
    """The samples that lie in no folder or table of paths, likely places first."""
    items = dataset.items if isinstance(dataset, OwnData) else None
    reader = Reader(ShardStore(settings), Inspector(lambda *_: None), True, label_field, items)
    reader.captions = dataset.selection.captions
    # A labelled source beside an unlabelled one is listed first or last.
    last = len(dataset.shards) - 1
    for number in dict.fromkeys([0, last, *permutation(last + 1).tolist()]):
        shard = dataset.shards[number]
        if shard.skipped or not shard.count or shard.url in dataset.folders:
            continue
        indices = dataset.starts[number] + permutation(shard.count)[:most_of_each]
        for first in range(0, len(indices), _SAMPLES_AT_ONCE):
            part = indices[first : first + _SAMPLES_AT_ONCE]
            yield reader.read(dataset.samples(part), np.zeros((len(part), 1), np.int64), [])
