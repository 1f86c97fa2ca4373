"""Reads tiles and slices, and the same windows of their masks."""

import json
import pickle
import time
from collections.abc import Sequence
from functools import lru_cache, partial
from operator import attrgetter

import numpy as np

from dist_ssl.config.fields import is_url
from dist_ssl.console import counted
from dist_ssl.data.catalogue.file_samples import FileSample, size_and_date
from dist_ssl.data.catalogue.named_files import size_and_mark
from dist_ssl.data.catalogue.pieces import File, Kind, Piece
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.unpacked import Unpacked
from dist_ssl.data.decoding import nifti, tiff
from dist_ssl.data.decoding.anatomy import OF_A_STACK, directions_of, have_one_place
from dist_ssl.data.decoding.bands import is_transparency
from dist_ssl.data.decoding.images import BadImage, Box, OtherFormat, Photo, check_size
from dist_ssl.data.decoding.masks import Mask, mask_of, mask_of_page, read_mask
from dist_ssl.data.decoding.scene import Scene
from dist_ssl.data.decoding.stored import Decoded, Levels, upright
from dist_ssl.data.decoding.tiff_windows import segment_cache
from dist_ssl.data.views import levels
from dist_ssl.data.views.pixels import as_floats
from dist_ssl.storage import user_cache
from dist_ssl.storage.memory_cache import LruCache
from dist_ssl.storage.ranges import Ranges

_BYTES_OF_HEADERS, _BYTES_OF_IMAGES, _MOST_FILES = 2**28, 2**27, 2**14
_SECONDS_BETWEEN_CHECKS = 60
# From these sizes on, a band of strips is worth a copy in the cache, and up to this it fits memory.
_TILES_TO_A_WIDE_STRIP, _BYTES_OF_A_BAND = 4, range(2**19, 2**29)


class PieceReader:
    """Each process has its own, which its threads may share. It raises as Photo does."""

    def __init__(self, store: ShardStore) -> None:
        self._storage, self._unpacked = store.storage, Unpacked(store)
        self._segments = segment_cache()
        self._scenes = LruCache[Scene](_BYTES_OF_HEADERS, attrgetter("bytes_held"))
        self._images = LruCache[Decoded](_BYTES_OF_IMAGES, lambda image: image.values().nbytes)
        self._masks = LruCache[Mask](_BYTES_OF_IMAGES, lambda mask: mask.codes.nbytes)
        self._on_server = lru_cache(_MOST_FILES)(lambda url, _: size_and_mark(url, store.storage))
        self._nifti_place = lru_cache(_MOST_FILES)(self._read_nifti_place)
        self._levels: dict[tuple, Levels] = {}

    def photo(self, piece: Piece, former: bool = False) -> Photo:
        file, raster = self._checked(piece.file, piece.query), piece.raster
        if raster.kind == Kind.SCENE:
            scene = self.scene(file, piece.tiling.level)
            numbers = self._numbers(file, scene, piece.slice, piece.box)
            photo = Photo(scene.as_image(numbers, piece.box))
            photo.format = "TIFF"
        elif raster.kind == Kind.VOLUME:
            photo = Photo(self._unpacked.slice_of(file, piece.slice).cropped(piece.box))
        elif piece.is_whole_file:
            photo = Photo(self._content(file), former)
        else:
            decode = partial(self._whole_image, file, raster.orientation, former)
            photo = Photo(self._images.get_or_make(file, decode).cropped(piece.box))
        photo.shared_levels = partial(self.levels, piece)
        return photo

    def levels(self, piece: Piece, no_data: Sequence[float]) -> Levels | None:
        """Of all its scene or volume. None if the piece is all of that."""
        if not piece.probes:
            return None
        key = (hash(piece.probes), *no_data)
        if key not in self._levels:
            probes = pickle.loads(piece.probes)
            places = [(File.of(file, ""), number, box) for file, number, box in probes]
            name = ("levels", places, piece.tiling.level, list(no_data))
            if not (known := user_cache.recall(*name)):
                known = json.dumps(self._find_levels(piece, probes, no_data)).encode()
                user_cache.remember(known, *name)
            self._levels[key] = Levels(*json.loads(known))
        return self._levels[key]

    def mask(self, piece: Piece) -> Mask | None:
        """At the piece's own size, unless the piece is all of its file."""
        if piece.file.mask is None:
            return None
        file, raster = self._checked(piece.file.mask, piece.query), piece.raster
        name = piece.file.mask.path.lower()
        if raster.kind == Kind.VOLUME and not name.endswith(nifti.ENDINGS):
            raise OtherFormat(
                "has a mask that does not say which way it lies in the patient. Save the mask as "
                "NIfTI, with its volume's affine."
            )
        try:
            if name.endswith(nifti.ENDINGS):
                return self._mask_in_volume(piece, file)
            if name.endswith(tiff.ENDINGS) and raster.kind == Kind.SCENE:
                return self._mask_in_scene(piece, file)
        except BadImage as reason:
            raise BadImage(f"its mask cannot be read ({reason})") from None
        if piece.is_whole_file:
            return read_mask(self._content(file))
        mask = self._masks.get_or_make(file, lambda: read_mask(self._content(file)))
        codes = upright(mask.codes, raster.orientation if raster.kind == Kind.SERIES else 1)
        slices = raster.slices if raster.kind == Kind.SERIES else 1
        rows, columns = _under_piece(piece, (codes.shape[1], codes.shape[0]), slices)
        return mask._replace(codes=codes[np.ix_(rows, columns)])

    def scene(self, file: File, level: int) -> Scene:
        open_scene = partial(Scene, self.ranges(file), level, self._segments)
        return self._scenes.get_or_make((file, level), open_scene)

    def ranges(self, file: File) -> Ranges:
        return Ranges(file.location, file.size, self._storage)

    def content(self, piece: Piece) -> bytes:
        """All of its file."""
        return self._content(self._checked(piece.file, piece.query))

    def _content(self, file: File) -> bytes:
        check_size(file.size, is_own_file=True)
        return bytes(self.ranges(file).read_one(0, file.size))

    def _checked(self, sample: FileSample, query: str) -> File:
        file = File.of(sample, query)
        if is_url(file.location):
            now = self._on_server(file.location, time.monotonic() // _SECONDS_BETWEEN_CHECKS)
        else:
            now = size_and_date(file.location)
        if now != (file.size, file.modified):
            raise sample.changed()
        return file

    def _numbers(self, file: File, scene: Scene, number: int, box: Box) -> np.ndarray:
        """A strip is decoded across the scene, and on a server each of its rows takes a request."""
        windows, (left, top, right, bottom) = scene.windows, box
        is_costly = not windows.page.is_tiled and (is_url(file.location) or not windows.is_raw)
        band_bytes = scene.size[0] * (bottom - top) * windows.channels * windows.page.dtype.itemsize
        is_wide = scene.size[0] > _TILES_TO_A_WIDE_STRIP * (right - left)
        if is_costly and is_wide and band_bytes in _BYTES_OF_A_BAND:
            return self._unpacked.window_of(file, scene, number, box)
        return scene.numbers(number, box)

    def _whole_image(self, file: File, orientation: int, former: bool) -> Decoded:
        photo = Photo(self._content(file), former)
        # Pillow's formats give their values with the profile applied, unless they have alpha.
        is_applied = photo.format not in ("DCM", "JP2") and not photo.stored.maybe_alpha
        values = upright(photo.values(), orientation)
        return Decoded(values, photo.stored, None if is_applied else photo.profile)

    def _find_levels(self, piece: Piece, probes: list[tuple], no_data: Sequence[float]) -> Levels:
        parts = []
        for file, number, box in probes:
            probe = piece._replace(file=file, slice=number, box=box)
            try:
                photo = self.photo(probe)
                values = photo.values()
            except BadImage:
                continue
            floats = as_floats(levels.thinned(values, len(probes)), photo.stored.no_data)
            if photo.stored.maybe_alpha and is_transparency(values, photo.format):
                floats[floats[:, -1] == 0] = np.nan
            parts.append(levels.without(floats, no_data))
        if len({part.shape[1] for part in parts}) != 1:
            raise BadImage("the rest of its scene or volume is damaged, or has other channels")
        return levels.find_levels(np.concatenate(parts))

    def _mask_in_scene(self, piece: Piece, file: File) -> Mask:
        # A mask's own pyramid may hold means of class numbers.
        masks = self.scene(file, 0)
        rows, columns = _under_piece(piece, masks.size, masks.slices)
        own = masks.map_place and masks.map_place.transform()
        if piece.raster.kind == Kind.SCENE and piece.raster.affine and own is not None:
            theirs = np.reshape(piece.raster.affine, (3, 3))
            if not have_one_place(theirs, piece.raster.size, own, masks.size):
                raise OtherFormat(
                    "and its mask lie at different places on the map. Warp the mask onto the "
                    "scene's grid, by its nearest pixels."
                )
        box: Box = (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1)
        values = self._numbers(file, masks, piece.slice, box)
        if values.shape[:2] != (len(rows), len(columns)):
            values = values[np.ix_(rows - rows[0], columns - columns[0])]
        return mask_of_page(values, masks.windows.page)

    def _mask_in_volume(self, piece: Piece, file: File) -> Mask:
        raster = piece.raster
        is_scan = raster.kind in (Kind.VOLUME, Kind.SERIES) and raster.affine
        theirs = np.reshape(raster.affine or (), (4, 4)) if is_scan else OF_A_STACK
        direction = directions_of(theirs)[0]
        size, slices, affine = self._nifti_place(file, direction)
        # One mask may serve all the times of a volume.
        is_static = slices == raster.depth
        rows, columns = _under_piece(piece, size, raster.slices if is_static else slices)
        shapes = (raster.depth, *raster.size[::-1]), (raster.depth, *size[::-1])
        if not have_one_place(theirs, shapes[0], affine, shapes[1], from_centres=True):
            raise OtherFormat(
                "and its mask lie at different places in the patient, by their headers. Save the "
                "mask with its volume's affine."
            )
        values = self._unpacked.slice_of(file, piece.slice % slices, direction).values()
        return mask_of(values[np.ix_(rows, columns)])

    def _read_nifti_place(
        self, file: File, direction: int
    ) -> tuple[tuple[int, int], int, np.ndarray]:
        with self.ranges(file).open() as stream:
            volume = nifti.Nifti(stream, direction)
        return volume.size, volume.slices, volume.affine


def _under_piece(piece: Piece, size: tuple[int, int], slices: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns, of a mask of that size, under the centres of the piece's pixels."""
    (width, height), (across, down) = size, piece.raster.size
    wanted = max(1, piece.raster.slices)
    # Each level of a pyramid rounds both sides.
    if slices != wanted or abs(width * down - height * across) > max(width + height, across + down):
        raise OtherFormat(
            f"has {counted(wanted, 'slice')} of {across} x {down} px and its mask {slices} of "
            f"{width} x {height}, so it is unclear which pixels belong together. Give the mask its "
            "shape."
        )
    left, top, right, bottom = piece.box
    rows = (2 * np.arange(top, bottom) + 1) * height // (2 * down)
    return rows, (2 * np.arange(left, right) + 1) * width // (2 * across)
