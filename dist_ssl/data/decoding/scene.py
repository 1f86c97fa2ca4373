"""A TIFF file of any size, as windows of its slices at one level of its pyramid."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dist_ssl.data.decoding import tiff
from dist_ssl.data.decoding.geotiff import MapPlace
from dist_ssl.data.decoding.limits import (
    MOST_BYTES,
    MOST_PIXELS,
    BadImage,
    OtherFormat,
    check_values,
    faults_as_bad_image,
    without_log,
)
from dist_ssl.data.decoding.pictures import Box
from dist_ssl.data.decoding.stored import UPRIGHT, Decoded, of_numbers, upright, upright_size
from dist_ssl.data.decoding.tiff_pages import (
    find_levels,
    find_mask,
    find_series,
    is_one_page,
    open_tiff,
    slice_axes,
)
from dist_ssl.data.decoding.tiff_values import YCBCR, ValueMap
from dist_ssl.data.decoding.tiff_windows import Windows
from dist_ssl.storage.memory_cache import LruCache
from dist_ssl.storage.ranges import Ranges

# A scene's memory. Each segment's offset and length are in our arrays and in tifffile's lists.
_BYTES_OF_A_SEGMENT, _BYTES_OF_A_HEADER = 96, 2**16


class NoWindows(BadImage):
    """Its pages are not laid out as slices and channels. It may still be readable as a whole."""


@contextmanager
def opened_tiff(file: Ranges) -> Iterator[Any]:
    with (
        without_log("tifffile"),
        faults_as_bad_image("its TIFF header is damaged"),
        file.open() as stream,
    ):
        yield open_tiff(stream, name="scene", size=file.size)


def is_one_small_page(file: Ranges) -> bool:
    """A quick test for the usual TIFF file, which is neither a scene nor a stack."""
    with opened_tiff(file) as opened:
        page = opened.pages.first
        # tifffile stores three or four slices as the colours of one page.
        if not is_one_page(opened) or (page.shaped[0] > 1 and '"axes"' in page.description):
            return False
        is_small = page.size <= MOST_PIXELS and max(page.nbytes, file.size) <= MOST_BYTES
        return is_small and not page.is_svs


class Scene:
    """Raises OtherFormat if the file has no such `level`. Level 0 is the full size."""

    def __init__(self, file: Ranges, level: int, decoded: LruCache[np.ndarray]) -> None:
        with opened_tiff(file) as opened:
            parts, axes, shape = find_series(opened)
            first = parts[0].keyframe
            levels = find_levels(opened, parts[0]) if len(parts) == 1 else parts[:1]
            self.orientation = first.tags.valueof(tiff.ORIENTATION, 1)
            sizes = [(series.keyframe.imagewidth, series.keyframe.imagelength) for series in levels]
            # The upright width and height of each level.
            self.sizes = [upright_size(size, self.orientation) for size in sizes]
            if level < len(levels):
                self.size, page = self.sizes[level], levels[level].keyframe
                planes, self.depth = _arranged_planes(axes, shape, first)
                own = parts if len(parts) > 1 else [levels[level]]
                offsets, lengths = _segments_of(own, planes.size)
                self.windows = Windows(file, page, offsets[planes], lengths[planes], decoded)
                self.mask = _windows_of_mask(file, find_mask(opened, page), decoded)
                self._read_tags(first)
        if level >= len(levels):
            raise OtherFormat(
                f"has no level {level} (data.tile_level). Its levels, from 0, are "
                f"{', '.join(f'{width:,} x {height:,}' for width, height in self.sizes)} px."
            )

    @property
    def slices(self) -> int:
        return len(self.windows.offsets)

    @property
    def bytes_held(self) -> int:
        return _BYTES_OF_A_HEADER + _BYTES_OF_A_SEGMENT * self.windows.offsets.size

    def read(self, number: int, box: Box) -> Decoded:
        """A box of that slice, upright."""
        return self.as_image(self.numbers(number, box), box)

    def as_image(self, numbers: np.ndarray, box: Box) -> Decoded:
        """Turn the `numbers` of a box into values. They may be overwritten."""
        stored, mask = self.stored, None
        if self.mask and self._value_map.uses_mask:
            mask = self.numbers(0, box, self.mask)[..., 0]
        values = self._value_map.values(numbers, mask)
        if self._value_map.has_palette:
            return Decoded((values >> 8).astype(np.uint8), of_numbers(3, np.dtype(np.uint8)))
        return Decoded(values, stored, self._profile if stored.is_photo else None)

    def numbers(self, number: int, box: Box, windows: Windows | None = None) -> np.ndarray:
        """`(H, W, C)` upright, and otherwise as the file holds them."""
        check_values((box[2] - box[0], box[3] - box[1]), self.stored.channels, self.stored.dtype)
        with faults_as_bad_image(), tiff.naming_the_extra():
            values = (windows or self.windows).read(number, self._as_stored(box))
        return upright(values, self.orientation)

    def _as_stored(self, box: Box) -> Box:
        if self.orientation not in UPRIGHT:
            return box
        (left, top, right, bottom), (width, height) = box, self.size
        _, is_swapped, down, across = UPRIGHT[self.orientation]
        if across < 0:
            left, right = width - right, width - left
        if down < 0:
            top, bottom = height - bottom, height - top
        return (top, left, bottom, right) if is_swapped else (left, top, right, bottom)

    def _read_tags(self, first: Any) -> None:
        """The tags of the full-size page hold for every level."""
        channels = self.windows.channels
        check_values((1, 1), channels, first.dtype)
        self._value_map = ValueMap(first, channels, is_first=True, has_mask=self.mask is not None)
        is_decoded_to_rgb = first.photometric == YCBCR and first.compression != 1
        if not (self._value_map.holds_levels or is_decoded_to_rgb):
            raise NoWindows("its colours are not grey, RGB or a palette")
        self.stored, self.is_slide = self._value_map.stored, first.is_svs
        # Slide viewers and the models of that field leave a scanner's profile out.
        self._profile = None if self.is_slide else first.tags.valueof(tiff.PROFILE)
        self.map_place = None
        if (place := MapPlace.of(first)) and self.orientation not in UPRIGHT:
            (width, height), (full_width, full_height) = self.size, self.sizes[0]
            self.map_place = place.resampled((full_width / width, full_height / height))


def _windows_of_mask(file: Ranges, page: Any, decoded: LruCache[np.ndarray]) -> Windows | None:
    if page is None:
        return None
    offsets, lengths = _segments_of([page], 1)
    return Windows(file, page, offsets[None], lengths[None], decoded)


def _arranged_planes(axes: str, shape: tuple[int, ...], page: Any) -> tuple[np.ndarray, int]:
    """The planes' numbers as `(slices, planes of a slice)`, and the depth of one stack."""
    of_a_plane = page.shape[page.axes.index("Y") :]
    stacked = slice_axes(axes, shape)
    places = [place for place, axis in enumerate(axes) if shape[place] > 1 or axis in "YX"]
    outer, inner = places[: -len(of_a_plane)], places[-len(of_a_plane) :]
    fits = tuple(shape[place] for place in inner) == of_a_plane and page.imagedepth == 1
    if not fits or set(inner) & set(stacked) or any(axes[place] in "YX" for place in outer):
        raise NoWindows(f"its pages are not the planes of its shape, {shape} with the axes {axes}")
    sides = [shape[place] for place in outer]
    # Depth runs fastest, so that slices which follow each other are neighbours.
    stacked.sort(key=lambda place: axes[place] == "Z")
    numbers = np.arange(math.prod(sides)).reshape(sides)
    numbers = np.moveaxis(numbers, list(map(outer.index, stacked)), range(len(stacked)))
    slices = math.prod(shape[place] for place in stacked)
    return numbers.reshape(slices, -1), shape[stacked[-1]] if stacked else 1


def _segments_of(parts: list[Any], planes: int) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and the lengths in those series, `(planes, segments)` each."""
    page = parts[0].keyframe
    count = planes // page.shaped[0]
    # Then the pages may have no headers, as in ImageJ's files over 4 GB.
    if len(parts) == 1 and count > 1 and parts[0].dataoffset is not None:
        offsets = np.array(page.dataoffsets) + page.nbytes * np.arange(count)[:, None]
        lengths = np.broadcast_to(page.databytecounts, offsets.shape)
    else:
        pages = [plane for part in parts for plane in getattr(part, "pages", None) or [part]]
        offsets = np.array([plane.dataoffsets for plane in pages], np.int64)
        lengths = np.array([plane.databytecounts for plane in pages], np.int64)
    return offsets.reshape(planes, -1), lengths.reshape(planes, -1)
