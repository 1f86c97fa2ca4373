"""Finds the rows of each scene and volume among those of `embed` or `predict`, and names it."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from dist_ssl.data.catalogue.cut_folder import CutFolder
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.piece_reader import PieceReader
from dist_ssl.data.catalogue.pieces import File, Kind, Raster, Tiling
from dist_ssl.data.decoding.geotiff import MapPlace
from dist_ssl.errors import UserError
from dist_ssl.evaluation.embedding_folder import EmbeddingFolder, as_utf8
from dist_ssl.storage.store import Store

Row = dict[str, Any]


class Mosaic(NamedTuple):
    """A scene, a volume or a series whose pieces are put together again."""

    # For a file in the output, without its ending.
    name: str
    raster: Raster
    tiling: Tiling
    # Its first.
    file: File

    def map_place(self, reader: PieceReader) -> MapPlace | None:
        is_scene = self.raster.kind == Kind.SCENE
        return reader.scene(self.file, self.tiling.level).map_place if is_scene else None


class Mosaics:
    """Those of a data set. Tiles in shards have none, since their scenes are not at hand."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Iterator[Mosaic]:
        return iter(self._by_file.values())

    def __bool__(self) -> bool:
        return bool(self._by_file)

    def of(self, shard_name: str | None, path: str | None) -> Mosaic | None:
        return self._by_file.get((as_utf8(shard_name), as_utf8(path)))

    def rows(self, folder: EmbeddingFolder, column: str) -> Iterator[tuple[Mosaic, Iterator[Row]]]:
        """Each with its rows, slice by slice and from the top down."""
        names = ["shard", "path", "x", "y", "slice", column]
        batches = (batch for table in folder.tables(names) for batch in table.to_batches(256))
        rows = (row for batch in batches for row in batch.to_pylist())
        for mosaic, own in groupby(rows, lambda row: self.of(row["shard"], row["path"])):
            if mosaic:
                yield mosaic, own

    @cached_property
    def _by_file(self) -> dict[tuple[str | None, str | None], Mosaic]:
        found: dict[tuple[str | None, str | None], Mosaic] = {}
        taken: Counter[str] = Counter()
        for shard in self._dataset.shards:
            folder = self._dataset.folders.get(shard.url)
            if not isinstance(folder, CutFolder):
                continue
            # Several sources each get a folder, unless one is itself a file.
            top = shard.name if len(self._dataset.shards) > 1 else ""
            top = os.path.dirname(top) if top.endswith(folder.paths[0]) else top
            for mosaic, paths in _of_folder(folder):
                name = os.path.join(top, mosaic.name.lstrip("/"))
                # As `a.tif` beside `A.svs`. Some disks take no notice of case.
                taken[name.casefold()] += 1
                name += f"~{count}" if (count := taken[name.casefold()]) > 1 else ""
                named = mosaic._replace(name=inside_folder(name))
                found |= {(as_utf8(shard.name), as_utf8(path)): named for path in paths}
        return found


def _of_folder(folder: CutFolder) -> Iterator[tuple[Mosaic, list[str]]]:
    """Each with the paths of its files. A series with a folder of its own takes that name."""
    in_folders = Counter(os.path.dirname(folder.paths[row]) for row in range(len(folder.files)))
    for owner, raster in enumerate(folder.cuts.rasters):
        if raster is None or (raster.kind, raster.grid(folder.tiling)) == (Kind.IMAGE, (1, 1, 1)):
            continue
        files = sorted(folder.files_of(owner))
        name, parent = files[0].key.removesuffix(".ome"), os.path.dirname(files[0].path)
        if raster.kind == Kind.SERIES and in_folders[parent] == len(files):
            name = parent or os.path.basename(folder.root)
        mosaic = Mosaic(name, raster, folder.tiling, File.of(files[0], folder.query))
        yield mosaic, [file.path for file in files]


def inside_folder(name: str) -> str:
    """A table or a tar may name a place outside the folder that is written to."""
    parts = ["__" if part == ".." else part for part in PurePosixPath(name.lstrip("/")).parts]
    return str(as_utf8("/".join(parts)))


def check_is_outside(store: Store, dataset: Dataset, contents: str) -> None:
    out = Path(os.path.realpath(store.place()))
    for shard in dataset.shards:
        source = os.path.realpath(shard.location)
        if os.path.isdir(source) and out.is_relative_to(source):
            raise UserError(
                f"{store} lies in {shard.location}, so its {contents} would become part of that "
                "data. Choose a folder outside it."
            )
