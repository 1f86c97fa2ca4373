"""The images that `pack` is given, from a folder or a table, and the order that it gives them."""

import json
import os
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dist_ssl.config.schema import Data
from dist_ssl.console import say
from dist_ssl.data.catalogue import tars
from dist_ssl.data.catalogue.captions import Captions
from dist_ssl.data.catalogue.cut_folder import CutFolder
from dist_ssl.data.catalogue.cutting import cut
from dist_ssl.data.catalogue.file_samples import FileSample
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.labels import Label
from dist_ssl.data.catalogue.overview import of_pieces
from dist_ssl.data.catalogue.pieces import Piece, Tiling
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.shards import PARQUET, Shard, is_shard_name
from dist_ssl.data.catalogue.sources import folder_of_images
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.errors import UserError
from dist_ssl.randomness import Purpose, permutation
from dist_ssl.storage.remote import Storage

# Only so many Parquet files are mixed at a time, so that the cache need not hold them all.
_FILES_AT_ONCE = 16


class ParquetImage(NamedTuple):
    """An image inside a Parquet file."""

    shard: Shard
    row: int
    path: str
    size: int
    label: int | None
    class_name: str | None
    captions: Captions

    def read(self, store: ShardStore) -> bytes:
        with store.reading(self.shard) as (descriptor, index):
            return index.read_image(descriptor, self.row)

    def read_mask(self, store: ShardStore) -> bytes | None:
        with store.reading(self.shard) as (descriptor, index):
            return index.read_mask(descriptor, self.row)


class PieceImage(NamedTuple):
    """A tile or a slice."""

    piece: Piece
    path: str
    size: int
    label: int | None
    class_name: str | None
    captions: Captions

    @classmethod
    def of(cls, piece: Piece) -> Self:
        file, (left, top, right, bottom) = piece.file, piece.box
        size = (right - left) * (bottom - top)
        return cls(piece, file.path, size, file.label, file.class_name, file.captions)


InputImage = FileSample | ParquetImage | PieceImage


def list_images(
    source: Path | str, settings: Data, label_field: str | None
) -> tuple[list[InputImage], list[Label]]:
    """Also return the classes. Names that come with no number are numbered in sorted order."""
    unused = UserError(
        f"--label-field is {label_field}, and {source} has no labels in that column."
    )
    selection = Selection.of(settings, groups=False, captions=True)
    if os.path.isdir(source) and not any(
        is_shard_name(name, PARQUET) for name in os.listdir(source)
    ):
        folder = folder_of_images(os.path.abspath(source), selection, label_field, one_split=True)
        if label_field and not folder.label_column:
            raise unused
        folder = cut(folder, selection, Tiling.of(settings), Storage(settings))
        return _files(str(source), folder), folder.classes
    search = Search([str(source)], settings, label_field=label_field, captions=True, one_split=True)
    dataset = open_dataset(search, Ranks())
    images: list[InputImage] = []
    store = ShardStore(settings)
    for shard in dataset.shards:
        if shard.url in dataset.folders:
            named = _files(shard.location, dataset.folders[shard.url])
            images += [image._replace(label=None) if image.class_name else image for image in named]
        elif not shard.is_parquet:
            raise UserError(f"{shard.location} is a shard already. pack takes a folder or a table.")
        elif not shard.skipped:
            images += _rows(shard, store)
    names = sorted(
        {image.class_name for image in images if image.class_name and image.label is None}
    )
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(names)}
    images = [
        image._replace(label=numbers.get(image.class_name)) if image.label is None else image
        for image in images
    ]
    classes = {
        image.label: image.class_name or image.label for image in images if image.label is not None
    }
    if label_field and not classes:
        raise unused
    return images, [classes[number] for number in sorted(classes)]


def shuffled(images: list[InputImage], *, groups: bool) -> list[list[InputImage]]:
    """The images of each sample."""
    if groups:
        rows, starts = tars.grouped([group_of(image) or row for row, image in enumerate(images)])
        samples = [[images[row] for row in rows[a:b]] for a, b in pairwise(starts)]
    else:
        samples = [[image] for image in images]
    order = permutation(len(samples), Purpose.PACK)
    files = [image.shard.url if isinstance(image, ParquetImage) else "" for image, *_ in samples]
    distinct = list(dict.fromkeys(files))
    turns = dict(
        zip(distinct, permutation(len(distinct), Purpose.PACK) // _FILES_AT_ONCE, strict=True)
    )
    order = order[np.argsort([turns[files[number]] for number in order], kind="stable")]
    return [samples[number] for number in order]


def group_of(image: InputImage) -> tuple | None:
    """Equal for the images that `--groups` stores as one sample: neighbours, or else a class."""
    if isinstance(image, PieceImage) and (block := image.piece.block):
        return block
    return None if image.label is None else (image.label, image.class_name)


def _files(name: str, folder: ImageFolder) -> list[InputImage]:
    folder.check_masks()
    if not isinstance(folder, CutFolder):
        return list(map(folder.image, range(len(folder))))
    if folder.is_cut:
        say(f"Packing {'; '.join(of_pieces(name, folder))}.")
    samples: Iterator[Any] = map(folder.sample, range(len(folder)))
    return [PieceImage.of(sample) if isinstance(sample, Piece) else sample for sample in samples]


def _rows(shard: Shard, store: ShardStore) -> Iterator[ParquetImage]:
    with store.reading(shard) as (descriptor, index):
        for row in range(len(index)):
            fields = json.loads(index.read(descriptor, row, tars.JSON) or "")
            label = index.read(descriptor, row, tars.LABEL)
            yield ParquetImage(
                shard,
                row,
                fields["path"] or f"{shard.name}/{index.keys[row]}",
                int(index.spans[row, tars.IMAGE, 1]),
                int(label) if label else None,
                fields["class_name"],
                index.read_captions(descriptor, row, None),
            )
