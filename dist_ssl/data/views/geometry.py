"""Crops, flips and turns of one image. Images and views are `(H, W, C)`, of the run's type."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image

from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import Box, Photo
from dist_ssl.data.views import resampling
from dist_ssl.data.views.pixels import conformed
from dist_ssl.data.views.user_code import Transform, apply_transform
from dist_ssl.randomness import Purpose, mix, uniforms

BILINEAR = Image.Resampling.BILINEAR
_TRIES = 10
_WIDEST = 4 / 3
_LARGEST_SIZE_WITHOUT_MARGIN = 64
_LARGEST_SIZE_FOR_PILLOW = 64
_LONGEST_STRIP = 32

# Box, size and whether it is mirrored. Plain tuples, since small images feel each microsecond.
_Crop = tuple[Box, int, bool]
# For one view: draws for its box, mirrored, upside down, quarter turns, and the transform's seed.
_Draws = tuple[list[float], bool, bool, int, int]


class Cutter(Protocol):
    """Cuts square views from an image. A loader has one, such as `RandomCrops` or `CentreCrop`."""

    @property
    def sizes(self) -> list[int]: ...

    @property
    def pixels(self) -> PixelFormat: ...

    @property
    def transform(self) -> Transform | None:
        """A user's code that `cut` runs, for which it seeds the process's random generators."""

    def draws(self, seeds: np.ndarray) -> list[Any]:
        """`(N, views)` seeds to the random numbers of each of N images."""

    def cut(self, source: Photo, draws: Any, only: Sequence[int] | None = None) -> list[np.ndarray]:
        """One array, which may be read-only, for each view or for those numbered in `only`."""


def crop_box(width: int, height: int, scale: tuple[float, float], draws: list[float]) -> Box:
    """A box with `scale` of the area and an aspect of 3/4 to 4/3, drawn as torchvision does."""
    for first in range(2, len(draws), 2):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * draws[first])
        aspect = _WIDEST ** (2 * draws[first + 1] - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
            break
    else:
        across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _resize(image: np.ndarray, crops: list[_Crop]) -> list[np.ndarray]:
    """With Pillow, whose filter also takes in the pixels just outside a box."""
    whole, views = Image.frombytes("RGB", image.shape[1::-1], np.ascontiguousarray(image).data), []
    for box, size, mirrored in crops:
        view = whole.resize((size, size), BILINEAR, box)
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else view
        views.append(np.ndarray((size, size, 3), np.uint8, view.tobytes()))
    return views


def _resize_with_torch(image: np.ndarray, crops: list[_Crop]) -> list[np.ndarray]:
    """The same filter in SIMD: worth torch's import in a worker only for large views."""
    import torch

    views = []
    for (left, top, right, bottom), size, mirrored in crops:
        # Only packed rows, channels last, take the quick path.
        crop = torch.from_numpy(image[None, top:bottom, left:right].copy().transpose(0, 3, 1, 2))
        view = torch.nn.functional.interpolate(crop, (size, size), mode="bilinear", antialias=True)
        views.append((view.flip(3) if mirrored else view).numpy()[0].transpose(1, 2, 0))
    return views


def _resize_deep(image: np.ndarray, crops: list[_Crop]) -> list[np.ndarray]:
    # Planar files come with their channels apart. Interleave them once, and not for each crop.
    image = np.ascontiguousarray(image)
    return [
        resampling.resize(image[top:bottom, left:right], size, size, mirrored=mirrored)
        for (left, top, right, bottom), size, mirrored in crops
    ]


def turned(view: np.ndarray, upside_down: bool, quarters: int) -> np.ndarray:
    view = view[::-1] if upside_down else view
    if not quarters:
        return view
    # numpy moves a pixel much faster as one item than as several.
    pixels = np.ascontiguousarray(view).view(f"V{view.shape[2] * view.itemsize}")
    return np.rot90(pixels, quarters).copy().view(view.dtype)


class RandomCrops:
    """The training views. `transform` is `views.transform`, resolved."""

    def __init__(
        self, views: Views, transform: Transform | None = None, pixels: PixelFormat = PHOTOS
    ) -> None:
        self.views, self.transform, self.pixels = views, transform, pixels
        self.sizes = views.sizes
        small = (views.small_min_scale, views.min_scale)
        self.scales = [(views.min_scale, 1.0)] * views.main_crops + [small] * views.small_crops
        for_photos = _resize_with_torch if views.size > _LARGEST_SIZE_FOR_PILLOW else _resize
        self._resize = for_photos if pixels.photos else _resize_deep

    def resized(self, sizes: list[int]) -> "RandomCrops":
        """The same boxes, cut to views of other sides."""
        other = copy.copy(self)
        other.sizes = sizes
        return other

    def draws(self, seeds: np.ndarray) -> list[Any]:
        draws = uniforms(seeds.ravel(), Purpose.CROP, 5 + 2 * _TRIES)
        mirrored = draws[:, 0] < self.views.flip
        upside_down = draws[:, 1] < self.views.vertical_flip
        quarters = (draws[:, 2] * (4 if self.views.quarter_turns else 0)).astype(int)
        columns = (draws[:, 3:], mirrored, upside_down, quarters, mix(seeds.ravel(), Purpose.CROP))
        views = list(zip(*(column.tolist() for column in columns), strict=True))
        count = len(self.sizes)
        return [views[first : first + count] for first in range(0, len(views), count)]

    def cut(
        self, source: Photo, draws: list[_Draws], only: Sequence[int] | None = None
    ) -> list[np.ndarray]:
        whole = conformed(source, self.pixels)
        width, height = whole.size
        # `spare` is the factor by which the image could shrink before a view would lose detail.
        crops, spare = [], math.inf
        for view in range(len(draws)) if only is None else only:
            size, own = self.sizes[view], draws[view]
            left, top, right, bottom = box = crop_box(width, height, self.scales[view], own[0])
            spare = min(spare, (right - left) / size, (bottom - top) / size)
            crops.append((box, size, own[1]))
        # Pillow's filter reaches outside the boxes.
        image = whole.array(spare, None if self._resize is _resize else _around(crops))
        if image.shape[:2] != (height, width):
            across, down = image.shape[1] / width, image.shape[0] / height
            crops = [(_scaled(box, across, down), size, mirrored) for box, size, mirrored in crops]
        chosen = draws if only is None else [draws[view] for view in only]
        return list(map(self._finish, self._resize(image, crops), chosen))

    def _finish(self, view: np.ndarray, draws: _Draws) -> np.ndarray:
        _, _, upside_down, quarters, seed = draws
        view = turned(view, upside_down, quarters)
        return view if self.transform is None else apply_transform(self.transform, view, seed)


def _around(crops: list[_Crop]) -> Box:
    lefts, tops, rights, bottoms = zip(*(box for box, _, _ in crops), strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _scaled(box: Box, across: float, down: float) -> Box:
    left, top, right, bottom = box
    return round(left * across), round(top * down), round(right * across), round(bottom * down)


@dataclass(frozen=True)
class CentreCrop:
    """The one view of evaluation. `fit` crops the centre, stretches, or pads with `fill`."""

    size: int
    fit: str = "crop"
    fill: tuple[float, ...] = (0, 0, 0)
    pixels: PixelFormat = PHOTOS
    transform = None

    @property
    def sizes(self) -> list[int]:
        return [self.size]

    @property
    def short_side(self) -> int:
        return self.size if self.size <= _LARGEST_SIZE_WITHOUT_MARGIN else round(self.size * 8 / 7)

    def draws(self, seeds: np.ndarray) -> list[Any]:
        return [None] * len(seeds)

    def cut(
        self, source: Photo, draws: None = None, only: Sequence[int] | None = None
    ) -> list[np.ndarray]:
        # No reduced decoding: features must equal those that users get from a stock pipeline.
        image = conformed(source, self.pixels).array()
        height, width = image.shape[:2]
        if self.fit == "stretch":
            return [self._resized(image, self.size, self.size)]
        if self.fit == "pad":
            longest = max(width, height)
            across, down = (max(1, round(side * self.size / longest)) for side in (width, height))
            view = np.full((self.size, self.size, len(self.fill)), self.fill, image.dtype)
            _centre(view, across, down)[:] = self._resized(image, across, down)
            return [view]
        # Enlarging the whole of a thin strip could take gigabytes.
        shortest = min(width, height)
        width, height = (min(side, _LONGEST_STRIP * shortest) for side in (width, height))
        image = _centre(image, width, height)
        across, down = (side * self.short_side // shortest for side in (width, height))
        if (across, down) != (width, height):
            image = self._resized(image, across, down)
        return [_centre(image, self.size, self.size)]

    def _resized(self, image: np.ndarray, across: int, down: int) -> np.ndarray:
        if self.pixels.photos:
            return np.asarray(Image.fromarray(image).resize((across, down), BILINEAR))
        return resampling.resize(image, across, down)


@dataclass(frozen=True)
class NoViews:
    """For reading all of a sample but its image."""

    pixels: PixelFormat = PHOTOS
    transform = None

    @property
    def sizes(self) -> list[int]:
        return []

    def draws(self, seeds: np.ndarray) -> list[Any]:
        return [None] * len(seeds)

    def cut(
        self, source: Photo, draws: None = None, only: Sequence[int] | None = None
    ) -> list[np.ndarray]:
        return []


def _centre(image: np.ndarray, across: int, down: int) -> np.ndarray:
    left, top = round((image.shape[1] - across) / 2), round((image.shape[0] - down) / 2)
    return image[top : top + down, left : left + across]
