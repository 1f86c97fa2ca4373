"""Finds a scene's blank tiles: those with no data at all, and a slide's bare glass.

A tile counts as blank only if it was never written, or its pixels have been checked. In a large
scene, cheap signs tell which tiles are candidates for that check. A segment is a tile or a strip as
the TIFF file stores it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from dist_ssl.data.decoding.limits import BadImage
from dist_ssl.data.decoding.pictures import Box
from dist_ssl.data.decoding.scene import Scene
from dist_ssl.data.decoding.stored import UINT8, UPRIGHT
from dist_ssl.data.decoding.tiff_windows import Windows

# A scene up to this size is looked at tile by tile.
_PIXELS_SEEN_WHOLE = 2**24
_PIXELS_AT_ONCE = 2**20
# Glass is at least this bright in each colour, and its colours differ by no more than this.
_DARKEST_GLASS, _GREATEST_TINT = 200, 20
_LEAST_SHARE_OF_TISSUE = 0.01
# Glass is judged at the coarsest level where a tile still has this side.
_COARSEST_TILE = 8
# In tiles with this side or more, noise is first averaged out over squares of this side.
_NOISY_TILE, _AVERAGED = 32, 4
# Every compression shrinks a segment of one repeated value by at least this factor.
_LEAST_SHRINKING, _BYTES_OF_A_HEADER = 48, 64
_MOST_CONTENTS, _SEGMENTS_AT_ONCE = 256, 4096


class Tiles(NamedTuple):
    """The edges of a grid of tiles: `(columns,)` for left and right, and `(rows,)` for the rest."""

    lefts: np.ndarray
    tops: np.ndarray
    rights: np.ndarray
    bottoms: np.ndarray

    def scaled(self, across: float, down: float) -> Self:
        pairs = zip(self, (across, down, across, down), strict=True)
        return type(self)(*(np.rint(edges * scale).astype(np.int64) for edges, scale in pairs))

    def count_marked(
        self, marks: np.ndarray, segment: tuple[int, int], *, inside: bool
    ) -> np.ndarray:
        """`(rows, columns)`: how many marked segments each tile touches, or has wholly `inside`."""

        def reach(starts: np.ndarray, ends: np.ndarray, side: int) -> tuple[np.ndarray, np.ndarray]:
            if inside:
                first = (starts + side - 1) // side
                return first, np.maximum(ends // side, first)
            return starts // side, (ends + side - 1) // side

        # A summed-area table.
        sums = np.pad(marks, (1, 0)).cumsum(0, np.int32).cumsum(1, np.int32)
        first, last = reach(self.tops, self.bottoms, segment[1])
        sums = sums[last] - sums[first]
        first, last = reach(self.lefts, self.rights, segment[0])
        return sums[:, last] - sums[:, first]


@dataclass
class _Detector:
    """Finds the pixels that show something, in one slice of one level."""

    windows: Windows
    number: int
    # Takes a box, and gives the `(H, W)` mask of such pixels.
    find_content: Callable[[Box], np.ndarray]
    # A tile with no more than this share of them is blank.
    least_share: float = 0.0

    def content(self, box: Box) -> np.ndarray:
        """A damaged part is not blank, so its tiles are reported as bad when they are read."""
        try:
            return self.find_content(box)
        except BadImage:
            return _everywhere(box)


def blank_tiles(
    scene: Scene,
    number: int,
    tiles: Tiles,
    no_data: Sequence[float],
    open_level: Callable[[int], Scene],
) -> np.ndarray:
    """`(rows, columns)` bool, for that slice. `no_data` are the values that the user names."""
    windows, side = scene.windows, int(tiles.rights[0])
    if scene.orientation in UPRIGHT:
        return np.zeros((len(tiles.tops), len(tiles.lefts)), bool)
    is_written = windows.lengths[number].any(axis=0)
    unwritten = tiles.count_marked(is_written, windows.segment, inside=False) == 0
    if _may_be_a_slide(scene):
        width, height = scene.size
        fine = [size[0] * side >= _COARSEST_TILE * width for size in scene.sizes]
        level = sum(fine) - 1
        if fine[level] and scene.sizes[level][0] < width:
            coarse = open_level(level)
            tiles = tiles.scaled(coarse.size[0] / width, coarse.size[1] / height)
            detector = _tissue_detector(coarse, number, int(tiles.rights[0]), no_data)
            return unwritten | _check_pixels(detector, tiles, ~unwritten)
        detector = _tissue_detector(scene, number, side, no_data)
        return unwritten | _search(detector, tiles, ~unwritten)
    if data_detector := _data_detector(scene, number, no_data):
        return unwritten | _search(data_detector, tiles, ~unwritten)
    return unwritten


def pixels_with_data(scene: Scene, number: int, box: Box, no_data: Sequence[float]) -> np.ndarray:
    """`(H, W)` bool. Nothing is read if the file has no way to mark a gap."""
    detector = _data_detector(scene, number, no_data)
    return detector.content(box) if detector else _everywhere(box)


def _everywhere(box: Box) -> np.ndarray:
    return np.ones((box[3] - box[1], box[2] - box[0]), bool)


def _may_be_a_slide(scene: Scene) -> bool:
    stored = scene.stored
    is_rgb = stored.is_photo and stored.dtype == UINT8 and stored.channels >= 3
    return is_rgb and stored.no_data is None and not (scene.map_place or scene.mask)


def _data_detector(scene: Scene, number: int, no_data: Sequence[float]) -> _Detector | None:
    """None if the file has no way to mark missing data."""
    if mask := scene.mask:
        return _Detector(mask, 0, lambda box: scene.numbers(0, box, mask)[..., 0] != 0)
    stored = scene.stored
    has_marker = no_data or stored.no_data is not None
    if not (has_marker or stored.dtype.kind == "f" or stored.maybe_alpha):
        return None
    return _Detector(
        scene.windows,
        number,
        lambda box: _has_data(scene, scene.read(number, box).values(), no_data),
    )


def _has_data(scene: Scene, values: np.ndarray, no_data: Sequence[float]) -> np.ndarray:
    """`(H, W, C)` to the `(H, W)` mask of the pixels with data in any channel."""
    stored = scene.stored
    markers = [*no_data] if stored.no_data is None else [*no_data, stored.no_data]
    bands = list(np.moveaxis(values, 2, 0))
    alpha = bands.pop() if stored.maybe_alpha else None
    known = np.zeros(values.shape[:2], bool)
    for band in bands:
        known |= reduce(np.logical_and, (band != marker for marker in markers), np.isfinite(band))
    if alpha is not None:
        # The last band may be a measurement, so it hides only what is a plain grey or black too.
        fill = bands[0] if len(bands) > 1 else 0
        known &= reduce(np.logical_or, (band != fill for band in bands), alpha != 0)
    return known


def _tissue_detector(scene: Scene, number: int, side: int, no_data: Sequence[float]) -> _Detector:
    factor = _AVERAGED if side >= _NOISY_TILE else 1

    def content(box: Box) -> np.ndarray:
        values = scene.read(number, box).values()
        colours = np.asarray(Image.fromarray(values[..., :3]).reduce(factor)).transpose(2, 0, 1)
        darkest, brightest = np.minimum.reduce([*colours]), np.maximum.reduce([*colours])
        is_tissue = (darkest < _DARKEST_GLASS) | (brightest - darkest > _GREATEST_TINT)
        is_tissue = is_tissue.repeat(factor, 0).repeat(factor, 1)[: len(values), : values.shape[1]]
        if no_data or scene.stored.maybe_alpha:
            is_tissue &= _has_data(scene, values, no_data)
        return is_tissue

    return _Detector(scene.windows, number, content, _LEAST_SHARE_OF_TISSUE)


def _search(detector: _Detector, tiles: Tiles, candidates: np.ndarray) -> np.ndarray:
    """Which of the `(rows, columns)` candidates are blank, reading as little as possible."""
    windows = detector.windows
    if windows.size[0] * windows.size[1] <= _PIXELS_SEEN_WHOLE:
        return _check_pixels(detector, tiles, candidates)
    if windows.is_raw or not windows.page.is_tiled:
        # One row through each tile is cheap to read, and shows most of them to have content.
        middles = (tiles.tops + tiles.bottoms) // 2
        rows = tiles._replace(tops=middles, bottoms=middles + 1)
        return _check_pixels(detector, tiles, _check_pixels(detector, rows, candidates))
    is_small, is_empty = _small_and_empty_segments(detector)
    blank = tiles.count_marked(~is_empty, windows.segment, inside=False) == 0
    padded = np.pad(is_empty, 1)
    is_near = np.asarray(sliding_window_view(padded, (3, 3)).any(axis=(2, 3)))
    candidates = (
        candidates & ~blank & (tiles.count_marked(is_near, windows.segment, inside=False) > 0)
    )
    candidates &= tiles.count_marked(~is_small, windows.segment, inside=True) == 0
    return blank | _check_pixels(detector, tiles, candidates)


def _small_and_empty_segments(detector: _Detector) -> tuple[np.ndarray, np.ndarray]:
    """Empty segments shrink to a few equal bytes, so only one of each content is decoded."""
    windows = detector.windows
    (width, height), (across, down) = windows.size, windows.segment
    lengths = windows.lengths[detector.number].max(axis=0)
    is_small = lengths <= windows.segment_bytes // _LEAST_SHRINKING + _BYTES_OF_A_HEADER
    is_empty = lengths == 0
    rows, columns = np.nonzero(is_small & ~is_empty)
    order = lengths[rows, columns].argsort(kind="stable")
    verdicts: dict[tuple[bytes, int, int], bool] = {}
    for part in np.split(order, range(_SEGMENTS_AT_ONCE, len(order), _SEGMENTS_AT_ONCE)):
        contents = windows.contents(detector.number, rows[part], columns[part])
        places = zip(rows[part].tolist(), columns[part].tolist(), contents, strict=True)
        for row, column, content in places:
            left, top = column * across, row * down
            right, bottom = min(left + across, width), min(top + down, height)
            key = (content, right - left, bottom - top)
            if key not in verdicts:
                if len(verdicts) == _MOST_CONTENTS:
                    return is_small, is_empty
                verdicts[key] = not detector.content((left, top, right, bottom)).any()
            is_empty[row, column] = verdicts[key]
    return is_small, is_empty


def _check_pixels(detector: _Detector, tiles: Tiles, candidates: np.ndarray) -> np.ndarray:
    """Which of the candidates are blank. Neighbours in a row are read together."""
    blank = np.zeros_like(candidates)
    for row in np.flatnonzero(candidates.any(axis=1)).tolist():
        top, bottom = int(tiles.tops[row]), int(tiles.bottoms[row])
        columns = np.flatnonzero(candidates[row])
        batches = tiles.lefts[columns] * (bottom - top) // _PIXELS_AT_ONCE
        breaks = np.flatnonzero((np.diff(columns) > 1) | (np.diff(batches) > 0)) + 1
        for run in np.split(columns, breaks):
            lefts, rights = tiles.lefts[run], tiles.rights[run]
            content = detector.content((int(lefts[0]), top, int(rights[-1]), bottom))
            sums = np.append(0, np.count_nonzero(content, axis=0).cumsum())
            shown = sums[rights - lefts[0]] - sums[lefts - lefts[0]]
            blank[row, run] = shown <= detector.least_share * (rights - lefts) * (bottom - top)
    return blank
