"""Tiles and slices: samples whose place is a file and a window of it."""

import math
from enum import StrEnum
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue.file_samples import FileSample
from dist_ssl.data.decoding.images import Box
from dist_ssl.errors import UserError

# Of one folder or table. Each takes some bytes in every rank.
MOST_PIECES = 500_000_000


class Tiling(NamedTuple):
    """The settings that cut a scene. With no `side`, an image or a slice stays whole."""

    side: int | None = None
    stride: int | None = None
    level: int = 0
    keeps_blank: bool = False
    no_data: tuple[float, ...] = ()

    @classmethod
    def of(cls, settings: Data) -> Self:
        if not (side := settings.tile):
            for name in ("tile_stride", "tile_level", "keep_blank"):
                if getattr(settings, name):
                    raise UserError(
                        f"data.{name} would have no effect: data.tile is null. Set that to the "
                        f"side of a tile, or data.{name} to its default."
                    )
            return cls()
        no_data = tuple(settings.no_data or ())
        stride = settings.tile_stride or side
        return cls(side, stride, settings.tile_level, settings.keep_blank, no_data)

    def tiles_along(self, length: int) -> int:
        if not (self.side and self.stride):
            return 1
        return 1 + math.ceil(max(0, length - self.side) / self.stride)

    def span(self, number: int, length: int) -> tuple[int, int]:
        """Where that tile starts and ends. The last one is moved back, to end at the edge."""
        side = min(self.side or length, length)
        start = min(number * (self.stride or side), length - side)
        return start, start + side

    def number_at(self, start: int) -> int:
        """Of the tile that starts there."""
        return -(-start // (self.stride or 1))

    def spans(self, length: int) -> np.ndarray:
        """`(2, tiles)`: the starts and the ends."""
        return np.array([self.span(number, length) for number in range(self.tiles_along(length))]).T


class Kind(StrEnum):
    # One picture, which is decoded whole.
    IMAGE = "image"
    # A TIFF file, which is read by windows.
    SCENE = "scene"
    # NIfTI or DICOM frames, which are unpacked into the cache.
    VOLUME = "volume"
    # DICOM files of one slice each.
    SERIES = "series"


class Raster(NamedTuple):
    """A scene, a volume or a series, as its headers describe it when upright."""

    kind: Kind
    size: tuple[int, int]
    # Equal for all that must stay on one side of a held-out set.
    group: int
    # 0 for a flat image. Slices are neighbours within each run of `depth`.
    slices: int = 0
    depth: int = 1
    # A matrix, row by row: for a scene that of `MapPlace`, and else that of `anatomy`.
    affine: tuple[float, ...] | None = None
    # For a series, as in `Stack`.
    orientation: int = 1
    steps: tuple[float, ...] | None = None

    def grid(self, tiling: Tiling) -> tuple[int, int, int]:
        """How many slices, rows of tiles and columns of tiles it has."""
        columns, rows = map(tiling.tiles_along, self.size)
        return max(1, self.slices), rows, columns

    @classmethod
    def from_json(cls, saved: list) -> Self:
        kind, *others = (tuple(value) if isinstance(value, list) else value for value in saved)
        return cls._make([Kind(str(kind)), *others])


class File(NamedTuple):
    """On a disk or a server. `modified` changes when the file does."""

    location: str
    size: int
    modified: int

    @classmethod
    def of(cls, sample: FileSample, query: str) -> Self:
        return cls(sample.full_path + query, sample.size, sample.modified)


class Place(NamedTuple):
    """Where a sample lies in its scene or volume. All but `group` are columns of `embed`."""

    x: int | None
    y: int | None
    map_x: float | None
    map_y: float | None
    slice: int | None
    group: int

    @property
    def suffix(self) -> str:
        """Tells it from the others of its file."""
        return "".join(f"_{name}{value}" for name, value in self._within_file())

    @property
    def in_words(self) -> str:
        """To follow its file's name."""
        words = ", ".join(f"{name} {value}" for name, value in self._within_file())
        return words and f" ({words})"

    def _within_file(self) -> list[tuple[str, int]]:
        parts = {"slice": self.slice, "x": self.x, "y": self.y}
        return [(name, value) for name, value in parts.items() if value is not None]


class Piece(NamedTuple):
    file: FileSample
    raster: Raster
    tiling: Tiling
    slice: int
    box: Box
    # What follows the file's name in a URL.
    query: str = ""
    # Pickled: some pieces from all over the raster, whose values give its range. As bytes they are
    # quick to send to a worker, which seldom needs them.
    probes: bytes = b""

    @property
    def is_whole_file(self) -> bool:
        raster = self.raster
        is_one_image = raster.kind in (Kind.IMAGE, Kind.SERIES) and raster.orientation == 1
        return is_one_image and self.box == (0, 0, *raster.size)

    @property
    def place(self) -> Place:
        left, top, right, bottom = self.box
        raster, map_x, map_y = self.raster, None, None
        number = self.slice if raster.slices else None
        if raster.kind == Kind.SCENE and raster.affine:
            centre = ((left + right) / 2, (top + bottom) / 2, 1)
            map_x, map_y, _ = (np.reshape(raster.affine, (3, 3)) @ centre).tolist()
        x, y = (left, top) if self.tiling.side else (None, None)
        return Place(x, y, map_x, map_y, number, raster.group)

    @property
    def block(self) -> tuple | None:
        """Equal for two by two tiles, or else for two slices in a row. None for a whole image."""
        raster = self.raster
        volume = (
            raster.group,
            raster.affine,
            None if raster.kind == Kind.SERIES else self.file.path,
        )
        if self.box != (0, 0, *raster.size):
            column, row = map(self.tiling.number_at, self.box[:2])
            return *volume, self.slice, row // 2, column // 2
        time, number = divmod(self.slice, raster.depth)
        return (*volume, time, number // 2) if raster.slices else None

    def key(self, place: Place) -> str:
        if self.raster.kind == Kind.SERIES:  # Its file's name tells the slice.
            place = place._replace(slice=None)
        return self.file.key + place.suffix


class Neighbours(NamedTuple):
    """A sample under `data.pairs`: a piece, and those that touch it."""

    first: Piece
    others: list[Piece]

    def pick(self, draws: list[float]) -> list[Piece]:
        """The piece, and a partner if there is a second draw in [0, 1)."""
        if len(draws) < 2 or not self.others:
            return [self.first]
        return [self.first, self.others[int(draws[1] * len(self.others))]]
