"""What the headers of some files say: which are scenes or volumes, and which tiles are blank."""

import hashlib
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.data.catalogue.pieces import MOST_PIECES, File, Kind, Raster, Tiling
from dist_ssl.data.decoding import dicom, dicom_series, nifti, tiff
from dist_ssl.data.decoding.blank import Tiles, blank_tiles
from dist_ssl.data.decoding.images import BadImage, OtherFormat, Photo, check_size
from dist_ssl.data.decoding.limits import check_values
from dist_ssl.data.decoding.scene import NoWindows, Scene, is_one_small_page
from dist_ssl.data.decoding.tiff_windows import segment_cache
from dist_ssl.distributed.processes.workers import Workers, usable_cores
from dist_ssl.errors import UserError
from dist_ssl.progress import progress
from dist_ssl.storage import user_cache
from dist_ssl.storage.ranges import Ranges
from dist_ssl.storage.remote import Storage
from dist_ssl.storage.store import at_once

_PROBES, _PROBE_BYTES = 8, 4096
_FILES_TO_A_TASK, _FILES_WORTH_A_WORKER, _BYTES_WORTH_A_WORKER = 64, 1000, 2**30


class FileSurvey(NamedTuple):
    """Of one file. One that is a single image and is not cut has no `raster`."""

    raster: Raster | None = None
    # (slices, rows, columns) bool, if blank tiles were looked for.
    blank: np.ndarray | None = None
    # Of a DICOM file with one frame, which may be a slice of a series.
    header: dicom_series.Header | None = None
    # Why it needs `data.tile`, if it does.
    too_large: str | None = None
    is_unreadable: bool = False


def survey(files: Sequence[File], tiling: Tiling, storage: Storage) -> Iterator[FileSurvey]:
    work = len(files) // _FILES_WORTH_A_WORKER
    if tiling.side:
        work += sum(file.size for file in files) // _BYTES_WORTH_A_WORKER
    count = min(usable_cores(), len(files), work)
    step = max(1, min(_FILES_TO_A_TASK, len(files) // (4 * usable_cores())))
    if files and is_url(files[0].location):
        count, step = 0, _FILES_TO_A_TASK
    tasks = [files[first : first + step] for first in range(0, len(files), step)]
    with (
        Workers(_Surveyor(tiling, storage), count if count > 1 else 0) as workers,
        progress("Reading headers", len(files)) as advance,
    ):
        for found in chain.from_iterable(workers.map(tasks)):
            advance()
            yield found


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little", signed=True)


def _as_row(matrix: np.ndarray | None) -> tuple[float, ...] | None:
    return None if matrix is None else tuple(matrix.ravel().tolist())


@dataclass
class _Surveyor:
    tiling: Tiling
    storage: Storage

    def __call__(self, files: Sequence[File]) -> list[FileSurvey]:
        if is_url(files[0].location):
            return at_once(self._survey, files)
        return list(map(self._survey, files))

    def _survey(self, file: File) -> FileSurvey:
        """A damaged file stays one sample, which says what is wrong with it when it is read."""
        ranges = Ranges(file.location, file.size, self.storage)
        if not ranges.is_readable():
            return FileSurvey(is_unreadable=True)
        start = bytes(ranges.read_one(0, dicom.START_BYTES))
        is_nifti = file.location.partition("?")[0].lower().endswith(nifti.ENDINGS)
        try:
            if is_nifti:
                return _of_nifti(ranges)
            if dicom.is_dicom(start):
                return self._of_dicom(ranges)
            with suppress(NoWindows):
                if start.startswith(tiff.STARTS):
                    return self._of_tiff(ranges, file)
            return self._of_image(ranges)
        except OtherFormat as error:
            raise UserError(f"{file.location} {error}") from None
        except BadImage:
            if is_nifti:
                return FileSurvey(Raster(Kind.VOLUME, (1, 1), _group(ranges), slices=1))
            is_scene = start.startswith(tiff.STARTS) and self.tiling.side
            return FileSurvey(Raster(Kind.SCENE, (1, 1), _group(ranges)) if is_scene else None)

    def _of_image(self, ranges: Ranges) -> FileSurvey:
        if not self.tiling.side:
            return FileSurvey()
        self._check_level()
        check_size(ranges.size)
        size = Photo(bytes(ranges.read_one(0, ranges.size))).size
        return FileSurvey(Raster(Kind.IMAGE, size, _group(ranges)))

    def _of_dicom(self, ranges: Ranges) -> FileSurvey:
        self._check_level()
        with ranges.open() as stream:
            header = dicom_series.read_header(stream, ranges.size)
        group = _digest(header.series.encode()) if header.series else _group(ranges)
        if len(header.positions) == 1:
            raster = Raster(Kind.IMAGE, header.size, group)
            return FileSurvey(raster if header.series or self.tiling.side else None, header=header)
        return FileSurvey(of_stack(Kind.VOLUME, dicom_series.arrange([header]), group))

    def _of_tiff(self, ranges: Ranges, file: File) -> FileSurvey:
        tiling = self.tiling
        if not tiling.side and is_one_small_page(ranges):
            return FileSurvey()
        open_level = partial(Scene, ranges, decoded=segment_cache())
        scene = open_level(tiling.level)
        if not tiling.side:
            if too_large := _why_too_large(scene, ranges.size):
                return FileSurvey(too_large=too_large)
            if scene.slices == 1:
                return FileSurvey()
        transform = _as_row(scene.map_place and scene.map_place.transform())
        slices = scene.slices if scene.slices > 1 else 0
        raster = Raster(Kind.SCENE, scene.size, _group(ranges), slices, scene.depth, transform)
        shape, key = raster.grid(tiling), ("blank", file, raster.group, tiling)
        if tiling.keeps_blank or shape[1:] == (1, 1) or math.prod(shape) > MOST_PIECES:
            return FileSurvey(raster)
        if known := user_cache.recall(*key):
            blank = np.frombuffer(zlib.decompress(known), bool).reshape(shape)
        else:
            (lefts, rights), (tops, bottoms) = map(tiling.spans, scene.size)
            tiles = Tiles(lefts, tops, rights, bottoms)
            blank = np.zeros(shape, bool)
            for number in range(scene.slices):
                blank[number] = blank_tiles(scene, number, tiles, tiling.no_data, open_level)
            user_cache.remember(zlib.compress(blank.tobytes()), *key)
        return FileSurvey(raster, blank)

    def _check_level(self) -> None:
        if self.tiling.level:
            raise OtherFormat("has no pyramid, and so no other level than 0 (data.tile_level).")


def of_stack(kind: Kind, stack: dicom_series.Stack, group: int) -> Raster:
    steps = None if stack.steps is None else tuple(stack.steps)
    affine, slices = _as_row(stack.affine), len(stack.order)
    return Raster(kind, stack.size, group, slices, stack.depth, affine, stack.orientation, steps)


def _of_nifti(ranges: Ranges) -> FileSurvey:
    with ranges.open() as stream:
        volume = nifti.Nifti(stream)
    group, affine = _group(ranges), _as_row(volume.affine)
    return FileSurvey(Raster(Kind.VOLUME, volume.size, group, volume.slices, volume.depth, affine))


def _why_too_large(scene: Scene, file_size: int) -> str | None:
    try:
        check_values(scene.size, scene.stored.channels, scene.stored.dtype)
        if scene.slices == 1:
            check_size(file_size)
    except BadImage:
        return "past the limit for one image"
    return "a slide, which would be shrunk to one small image" if scene.is_slide else None


def _group(ranges: Ranges) -> int:
    """By its content, so that a copy goes where the file does."""
    starts = np.linspace(0, max(0, ranges.size - _PROBE_BYTES), _PROBES).astype(np.int64)
    parts = ranges.read(starts, np.full(_PROBES, _PROBE_BYTES))
    return _digest(b"".join([str(ranges.size).encode(), *parts]))
