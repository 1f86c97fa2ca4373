"""The labels of the training data, for a method that takes them."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from dist_ssl.catalogue.dataset import Dataset
from dist_ssl.catalogue.shard_store import ShardStore
from dist_ssl.config.schema import Data
from dist_ssl.console import progress
from dist_ssl.errors import UserError
from dist_ssl.loading.own_data import OwnData
from dist_ssl.loading.reading import About, Reader
from dist_ssl.loading.sampling import Looker
from dist_ssl.randomness import permutation

_SAMPLES_AT_ONCE = 32


def class_of(about: About) -> int:
    """A number that is the same for a class in all sources, or -1 if there is no label.

    A name counts before a number, since each folder or table numbers its own names from 0.
    """
    if about.class_name not in (None, ""):
        return _number_of(str(about.class_name))
    return -1 if about.label is None else about.label


@lru_cache(2**16)
def _number_of(name: str) -> int:
    if name.removeprefix("-").isdecimal() and len(name) < 19:
        return max(-1, int(name))
    digest = hashlib.sha256(name.encode(errors="surrogateescape")).digest()
    # Above every class number.
    return int.from_bytes(digest[:8]) >> 2 | 1 << 62


def check_has_labels(dataset: Dataset, settings: Data, method: str) -> None:
    """Reads on until two samples differ in their labels. With few labels that can take a while."""
    found: dict[int, About] = {}
    with progress("Looking for labels", len(dataset)) as advance:
        for abouts, count in _descriptions(dataset, settings):
            found |= {class_of(it): it for it in abouts if it.fault is None}
            if len(found) > 1:
                return
            advance(count)
    is_own = isinstance(dataset, OwnData)
    data = "dataset=" if is_own else "data.train"
    for number, about in found.items():
        if number >= 0:
            raise UserError(
                f"{method} needs labels, and all of {data} has the one class "
                f"{about.class_name or about.label}."
                + " If the class folders lie further down, give the folder that holds them."
                * (not is_own)
            )
    way_out = (
        "Give (image, label) pairs, with None for an image that has no label."
        if is_own
        else "They come from class sub-folders, from .cls members, from a table's label or class "
        "column, or from the column or JSON field that data.label_field names."
    )
    raise UserError(f"{method} needs labels, and {data} has none. {way_out}")


def _descriptions(dataset: Dataset, settings: Data) -> Iterator[tuple[list[About], int]]:
    """Of all the data, likely places first, each with how many samples it stands for."""
    for folder in dataset.folders.values():
        rows = np.unique(folder.files[:, 2], return_index=True)[1].tolist()
        images = map(folder.image, rows)
        yield [About(it.key, it.path, it.label, it.class_name) for it in images], len(folder)
    items = dataset.items if isinstance(dataset, OwnData) else None
    reader = Reader(
        ShardStore(settings), Looker(lambda *_: None), True, settings.label_field, items
    )
    # A labelled source beside an unlabelled one is listed first or last.
    last = len(dataset.shards) - 1
    for number in dict.fromkeys([0, last, *permutation(last + 1).tolist()]):
        shard = dataset.shards[number]
        if shard.skipped or not shard.count or shard.url in dataset.folders:
            continue
        indices = dataset.starts[number] + permutation(shard.count)
        for first in range(0, shard.count, _SAMPLES_AT_ONCE):
            part = indices[first : first + _SAMPLES_AT_ONCE]
            yield (
                reader.read(dataset.samples(part), np.zeros((len(part), 1), np.int64), []),
                len(part),
            )
