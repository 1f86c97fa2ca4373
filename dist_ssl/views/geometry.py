"""Crops, flips and turns of one image."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageOps

from dist_ssl.config.schema import Views
from dist_ssl.randomness import Purpose, uniforms

BILINEAR = Image.Resampling.BILINEAR
_TRIES = 10
_WIDEST = 4 / 3
_TURNS = (None, Image.Transpose.ROTATE_90, Image.Transpose.ROTATE_180, Image.Transpose.ROTATE_270)
_LARGEST_SIZE_WITHOUT_MARGIN = 64
_LARGEST_SIZE_FOR_PILLOW = 64
_LONGEST_STRIP = 32

Box = tuple[int, int, int, int]


class Source(Protocol):
    size: tuple[int, int]

    def pixels(self, reduction: float = 1.0) -> Image.Image: ...


class Cutter(Protocol):
    """Makes square views of an image."""

    @property
    def sizes(self) -> list[int]: ...

    def draws(self, seeds: np.ndarray) -> list[Any]:
        """`(N, views)` seeds to the random numbers of each of N images."""

    def cut(self, source: Source, draws: Any) -> list[Image.Image]:
        """One RGB or RGBX image for each view."""


def crop_box(width: int, height: int, scale: tuple[float, float], draws: list[float]) -> Box:
    """A box with `scale` of the area and an aspect of 3/4 to 4/3, drawn as torchvision does."""
    for area_draw, aspect_draw in zip(draws[2::2], draws[3::2], strict=True):
        area = width * height * (scale[0] + (scale[1] - scale[0]) * area_draw)
        aspect = _WIDEST ** (2 * aspect_draw - 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(draws[0] * (width - across + 1)), int(draws[1] * (height - down + 1))
            break
    else:
        across, down = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _resize(image: Image.Image, boxes: list[Box], sizes: list[int]) -> Iterator[Image.Image]:
    for box, size in zip(boxes, sizes, strict=True):
        yield image.resize((size, size), BILINEAR, box)


def _resize_with_torch(
    image: Image.Image, boxes: list[Box], sizes: list[int]
) -> Iterator[Image.Image]:
    """The same filter in SIMD: worth torch's import in a worker only for large views."""
    import torch

    for (left, top, right, bottom), size in zip(boxes, sizes, strict=True):
        # Four bytes to a pixel is the layout of both libraries, so nothing is repacked.
        raw = bytearray(image.crop((left, top, right, bottom)).tobytes("raw", "RGBX"))
        crop = torch.frombuffer(raw, dtype=torch.uint8).view(1, bottom - top, right - left, 4)
        view = torch.nn.functional.interpolate(
            crop.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True
        )
        yield Image.frombuffer(
            "RGBX", (size, size), view.permute(0, 2, 3, 1).contiguous().numpy(), "raw", "RGBX", 0, 1
        )


class RandomCrops:
    """The training views."""

    def __init__(self, views: Views) -> None:
        self.views = views
        self.sizes = views.sizes
        small = (views.small_min_scale, views.min_scale)
        self.scales = [(views.min_scale, 1.0)] * 2 + [small] * views.small_crops

    def draws(self, seeds: np.ndarray) -> list[Any]:
        count = 5 + 2 * _TRIES
        return uniforms(seeds.ravel(), Purpose.CROP, count).reshape(*seeds.shape, count).tolist()

    def cut(self, source: Source, draws: list[list[float]]) -> list[Image.Image]:
        width, height = source.size
        boxes = [
            crop_box(width, height, scale, own[3:])
            for scale, own in zip(self.scales, draws, strict=True)
        ]
        spare = min(
            min(right - left, bottom - top) / size
            for (left, top, right, bottom), size in zip(boxes, self.sizes, strict=True)
        )
        image = source.pixels(spare)
        across, down = image.width / width, image.height / height
        boxes = [
            (round(left * across), round(top * down), round(right * across), round(bottom * down))
            for left, top, right, bottom in boxes
        ]
        resize = _resize_with_torch if self.sizes[0] > _LARGEST_SIZE_FOR_PILLOW else _resize
        return list(map(self._orient, resize(image, boxes, self.sizes), draws))

    def _orient(self, view: Image.Image, draws: list[float]) -> Image.Image:
        if draws[0] < self.views.flip:
            view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if draws[1] < self.views.vertical_flip:
            view = view.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        if self.views.quarter_turns and (turn := _TURNS[int(4 * draws[2])]) is not None:
            view = view.transpose(turn)
        return view


@dataclass(frozen=True)
class CentreCrop:
    """The one view of evaluation: the centre, or with `fit="pad"` the whole image on `fill`."""

    size: int
    fit: str = "crop"
    fill: tuple[int, ...] = (0, 0, 0)

    @property
    def sizes(self) -> list[int]:
        return [self.size]

    @property
    def short_side(self) -> int:
        return self.size if self.size <= _LARGEST_SIZE_WITHOUT_MARGIN else round(self.size * 8 / 7)

    def draws(self, seeds: np.ndarray) -> list[Any]:
        return [None] * len(seeds)

    def cut(self, source: Source, draws: None = None) -> list[Image.Image]:
        # No reduced decoding: features must equal those that users get from a stock pipeline.
        image = source.pixels()
        if self.fit == "pad":
            across, down = (
                max(1, round(side * self.size / max(image.size))) for side in image.size
            )
            image = image.resize((across, down), BILINEAR)
            return [ImageOps.pad(image, (self.size, self.size), color=self.fill)]
        # Enlarging the whole of a thin strip could take gigabytes.
        if max(image.size) > (longest := _LONGEST_STRIP * min(image.size)):
            image = _centre(image, min(image.width, longest), min(image.height, longest))
        across, down = (side * self.short_side // min(image.size) for side in image.size)
        return [_centre(image.resize((across, down), BILINEAR), self.size, self.size)]


def _centre(image: Image.Image, across: int, down: int) -> Image.Image:
    left, top = round((image.width - across) / 2), round((image.height - down) / 2)
    return image.crop((left, top, left + across, top + down))
