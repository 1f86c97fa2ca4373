"""A folder or table whose samples are the tiles and slices of its files."""

import hashlib
import pickle
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue.file_samples import FileGroup, FileSample
from dist_ssl.data.catalogue.folders import ImageFolder
from dist_ssl.data.catalogue.pieces import Kind, Neighbours, Piece, Raster, Tiling
from dist_ssl.files import digest_of

_PROBES, _PROBES_KEPT = 32, 2**14


class Cuts(NamedTuple):
    """Each raster is a grid of cells, `(slices, rows, columns)`, and all cells are numbered on.

    A file that is not cut stands among the rasters as None, and has one cell.
    """

    rasters: list[Raster | None]
    # The rows of the files, raster by raster, and `(rasters + 1,)` where each one's begin.
    file_rows: np.ndarray
    file_starts: np.ndarray
    # `(rasters + 1,)`: the number of each one's first cell.
    cell_starts: np.ndarray
    # `(samples,)`: the numbers of the cells that are not blank, ascending.
    cells: np.ndarray


@dataclass(frozen=True, kw_only=True)
class CutFolder(ImageFolder):
    """`files`, `paths` and `image` are still by file. `len` and `sample` count the pieces."""

    cuts: Cuts
    tiling: Tiling
    # What follows each file's name in a URL.
    query: str = ""
    # Each sample comes with its neighbours, as its partners under `data.pairs`.
    with_neighbours: bool = False
    _probes: dict[int, bytes] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.cuts.cells)

    @property
    def blank_tiles(self) -> int:
        return int(self.cuts.cell_starts[-1]) - len(self)

    @cached_property
    def is_cut(self) -> bool:
        """If not, its rasters only tell which images belong together."""
        rasters = filter(None, self.cuts.rasters)
        return bool(self.tiling.side) or any(raster.slices for raster in rasters)

    @property
    def has_pairs(self) -> bool:
        return len(self) > len(self.cuts.rasters)

    @property
    def has_classes_as_groups(self) -> bool:
        return False

    def in_groups(self) -> Self:
        return replace(self, with_neighbours=True)

    def sample(self, number: int) -> FileSample | FileGroup | Piece | Neighbours:  # type: ignore[override]
        cell = int(self.cuts.cells[number])
        owner = int(self.cuts.cell_starts.searchsorted(cell, side="right")) - 1
        if self.cuts.rasters[owner] is None:
            return self.image(int(self.cuts.file_rows[self.cuts.file_starts[owner]]))
        piece = self._piece(owner, cell)._replace(probes=self._probes_of(owner))
        if not self.with_neighbours:
            return piece
        others = (self._piece(owner, other) for other in self._neighbours(owner, cell))
        return Neighbours(piece, [other._replace(probes=piece.probes) for other in others])

    def samples_of(self, owner: int) -> range:
        return range(*self.cuts.cells.searchsorted(self.cuts.cell_starts[owner : owner + 2]))

    def files_of(self, owner: int) -> list[FileSample]:
        first, last = self.cuts.file_starts[owner : owner + 2]
        return list(map(self.image, self.cuts.file_rows[first:last].tolist()))

    def digests(self) -> tuple[str, str | None]:  # type: ignore[override]
        """The first is the same on a disk and on a server, where little of a file is read."""
        listed = hashlib.sha256(self.paths.text.tobytes())
        groups = [raster.group if raster else 0 for raster in self.cuts.rasters]
        for numbers in (self.files[:, 0], groups, *self.cuts[1:]):
            listed.update(np.asarray(numbers, "<i8").tobytes())
        digest = digest_of([listed.hexdigest(), self.tiling[:3], self.with_neighbours])
        return digest, None if is_url(self.root) else super().digests()[1]

    def _piece(self, owner: int, cell: int) -> Piece:
        cuts, tiling = self.cuts, self.tiling
        raster, (number, row, column) = self._locate(owner, cell)
        place = cuts.file_starts[owner] + (number if raster.kind == Kind.SERIES else 0)
        left, right = tiling.span(column, raster.size[0])
        top, bottom = tiling.span(row, raster.size[1])
        file = self.image(int(cuts.file_rows[place]))
        return Piece(file, raster, tiling, number, (left, top, right, bottom), self.query)

    def _locate(self, owner: int, cell: int) -> tuple[Raster, tuple[int, int, int]]:
        """The cell's raster, and its slice, row and column there."""
        raster = self.cuts.rasters[owner]
        assert raster is not None
        _, rows, columns = raster.grid(self.tiling)
        rest, column = divmod(cell - int(self.cuts.cell_starts[owner]), columns)
        return raster, (*divmod(rest, rows), column)

    def _neighbours(self, owner: int, cell: int) -> list[int]:
        """The cells that share an edge with it, or are the same tile of the next slice."""
        raster, (number, row, column) = self._locate(owner, cell)
        cells, (_, rows, columns) = self.cuts.cells, raster.grid(self.tiling)
        axes = [(number % raster.depth, raster.depth, rows * columns)]
        axes += [(row, rows, columns), (column, columns, 1)]
        touching = [
            cell + side * step
            for place, length, step in axes
            for side in (-1, 1)
            if 0 <= place + side < length
        ]
        found = cells.take(cells.searchsorted(touching), mode="clip").tolist()
        return [other for other, kept in zip(touching, found, strict=True) if other == kept]

    def _probes_of(self, owner: int) -> bytes:
        if (known := self._probes.get(owner)) is not None:
            return known
        numbers = self.samples_of(owner)
        if len(numbers) == 1:
            return b""
        chosen = np.unique(np.linspace(numbers[0], numbers[-1], _PROBES).round().astype(int))
        pieces = (self._piece(owner, cell) for cell in self.cuts.cells[chosen].tolist())
        probes = pickle.dumps([(piece.file, piece.slice, piece.box) for piece in pieces])
        if len(self._probes) < _PROBES_KEPT:
            self._probes[owner] = probes
        return probes
