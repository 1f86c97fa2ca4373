"""Cutters that also read a sample's mask. What `cut_mask` gives is the sample's `Metadata.mask`."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import Box, OtherFormat, Photo
from dist_ssl.data.decoding.masks import Mask
from dist_ssl.data.views.geometry import CentreCrop, NoViews, RandomCrops, crop_box, turned
from dist_ssl.data.views.user_code import Transform


class CropsWithMasks(RandomCrops):
    """The training views, each with the same part of the mask."""

    def __init__(
        self, views: Views, transform: Transform | None, pixels: PixelFormat, classes: MaskClasses
    ) -> None:
        super().__init__(views, transform, pixels)
        self.classes = classes

    def cut_mask(self, mask: Mask, source: Photo, draws: list[Any]) -> list[np.ndarray]:
        """`(S, S)` uint8 class numbers for each view."""
        check_shape(mask, source.size)
        numbers, views = mask.numbered(self.classes), []
        for side, scale, own in zip(self.sizes, self.scales, draws, strict=True):
            box_draws, mirrored, upside_down, quarters, _ = own
            view = nearest(numbers, crop_box(*source.size, scale, box_draws), source.size, side)
            view = view[:, ::-1] if mirrored else view
            views.append(turned(view[..., None], upside_down, quarters)[..., 0])
        return views


@dataclass(frozen=True)
class WholeWithMask(CentreCrop):
    """The whole image for evaluation, and its mask at the mask's own size."""

    fit: str = "stretch"
    classes: MaskClasses = field(kw_only=True)

    def cut_mask(self, mask: Mask, source: Photo, draws: None) -> np.ndarray:
        """`(H, W)` uint8 class numbers."""
        check_shape(mask, source.size)
        return mask.numbered(self.classes)


@dataclass(frozen=True)
class MaskValues(NoViews):
    """Lists a mask's values, and opens no image. With `classes`, other values are refused."""

    classes: MaskClasses | None = None

    def cut_mask(self, mask: Mask, source: None, draws: None) -> dict[int, int | None]:
        """Each code of the mask, with that of its colour if the mask has a palette."""
        if self.classes:
            mask.numbered(self.classes)
        values = mask.values().tolist()
        if mask.palette is None:
            return dict.fromkeys(values)
        return dict(zip(values, mask.palette[values].tolist(), strict=True))


MaskCutter = CropsWithMasks | WholeWithMask | MaskValues


def check_shape(mask: Mask, image_size: tuple[int, int]) -> None:
    """A mask may have another resolution than its image, but not another aspect ratio."""
    (height, width), (across, down) = mask.codes.shape, image_size
    if abs(width * down - height * across) > max(width, height, across, down):
        raise OtherFormat(
            f"is {across} x {down} px and its mask {width} x {height}, so it is unclear which "
            "pixels belong together. Give each mask the shape of its image, as a viewer shows it."
        )


def nearest(numbers: np.ndarray, box: Box, image_size: tuple[int, int], side: int) -> np.ndarray:
    """`(side, side)`: nearest-neighbour resizing of a box, which is in the image's pixels."""
    left, top, right, bottom = box
    centres = (np.arange(side) + 0.5) / side
    rows = (top + centres * (bottom - top)) * numbers.shape[0] / image_size[1]
    columns = (left + centres * (right - left)) * numbers.shape[1] / image_size[0]
    return numbers.take(rows.astype(int), axis=0).take(columns.astype(int), axis=1)
