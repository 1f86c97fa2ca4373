"""Refuses a setting that names a part of the data, if the data has no use for it."""

from collections.abc import Iterator, Sequence

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.selection import ALL, Selection, some
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.tars import ShardIndex
from dist_ssl.data.loading.labels import has_field
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.sampling import first_shard, spread_shards
from dist_ssl.errors import UserError


def check_members(sets: Sequence[Dataset], settings: Data, origin: str) -> None:
    unused = set(Selection.of(settings, groups=False).members) - set(ALL)
    for dataset in sets:
        unused -= {name for folder in dataset.folders.values() for name in folder.members}
        indexes = some_indexes(dataset, settings)
        while unused and (index := next(indexes, None)) is not None:
            unused -= set(index.members)
    if unused:
        raise UserError(
            f"data.member names {some(sorted(unused))}, and {origin} has no such image: it would "
            "go unused. Name only the images of a tar's samples, or a table's columns of images."
        )


def check_groups(dataset: Dataset, settings: Data) -> None:
    if any(folder.has_pairs for folder in dataset.folders.values()):
        return
    if not any(len(index) < len(index.spans) for index in some_indexes(dataset, settings)):
        raise UserError(
            "data.pairs is true, and no sample has two images to pair. A group is a sub-folder, "
            "the rows of one label, or the images of one key in a tar. Tiles and slices pair with "
            "their neighbours. Give such data, or set "
            "data.pairs=false."
        )


def check_field(sets: Sequence[Dataset], settings: Data, label_field: str, setting: str) -> None:
    if not any(has_field(dataset, settings, label_field) for dataset in sets):
        raise UserError(
            f"{setting} is {label_field}, and no image has a label in such a column or JSON "
            "field. Mend the name, or set it to null."
        )


def some_indexes(dataset: Dataset, settings: Data) -> Iterator[ShardIndex]:
    """Of a few shards from all over the data. Each is fetched only when it is asked for."""
    if isinstance(dataset, OwnData) or not len(first := first_shard(dataset)):
        return
    store, last = ShardStore(settings), len(dataset.shards) - 1
    for number in dict.fromkeys([*first, last, *spread_shards(dataset, 0)]):
        shard = dataset.shards[number]
        if shard.count and not shard.skipped and shard.url not in dataset.folders:
            with store.reading(shard) as (_, index):
                yield index
