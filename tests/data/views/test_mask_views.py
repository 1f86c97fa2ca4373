"""Crops, flips and turns move a mask with its image."""

import numpy as np
import pytest
from PIL import Image

from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.config.pixel_format import PHOTOS, PixelFormat
from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import OtherFormat, Photo
from dist_ssl.data.decoding.masks import mask_of
from dist_ssl.data.views.masks import CropsWithMasks
from tests.rigs.files import encode

CLASSES = MaskClasses.of_values(range(12))
BLOCKS = np.arange(12, dtype=np.uint8).reshape(3, 4)
BANDS = PixelFormat(False, False, "uint16", ("integer",), 5, ranges=((0, 3000),) * 5, colour=False)


def grown(side):
    return BLOCKS.repeat(side, 0).repeat(side, 1)


LEVELS = grown(128) * 20
SOURCES = {
    "photo": (Photo(encode(Image.fromarray(LEVELS))), PHOTOS),
    "JPEG at a reduced scale": (Photo(encode(Image.fromarray(LEVELS), "JPEG")), PHOTOS),
    "five bands": (Photo(np.dstack([LEVELS.astype(np.uint16)] * 5)), BANDS),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(("size", "mask_block"), [(32, 128), (72, 32), (32, 200)])
def test_each_view_shows_what_its_mask_says(source, size, mask_block):
    photo, pixels = SOURCES[source]
    views = Views(size=size, min_scale=0.3, vertical_flip=0.5, quarter_turns=True)
    cutter = CropsWithMasks(views, None, pixels, CLASSES).resized([size, size - 8])
    for draws in cutter.draws(np.arange(16).reshape(8, 2)):
        masks = cutter.cut_mask(mask_of(grown(mask_block)), photo, draws)
        for view, mask in zip(cutter.cut(photo, draws), masks, strict=True):
            # The filter blends two classes only in the pixels at their edge.
            padded = np.pad(mask, 1, mode="edge")
            around = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
            is_inside = np.ptp(around, axis=(2, 3)) == 0
            is_inside[[0, -1]] = is_inside[:, [0, -1]] = False
            assert is_inside.mean() > 0.3
            np.testing.assert_array_equal(np.rint(view[..., 0] / 20)[is_inside], mask[is_inside])


def test_a_mask_of_another_shape_is_refused():
    cutter = CropsWithMasks(Views(size=8), None, PHOTOS, CLASSES)
    (draws,) = cutter.draws(np.zeros((1, 2), np.int64))
    with pytest.raises(OtherFormat, match="is 512 x 384 px and its mask 384 x 512"):
        cutter.cut_mask(mask_of(grown(128).T), SOURCES["photo"][0], draws)
