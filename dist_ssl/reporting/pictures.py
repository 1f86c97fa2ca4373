"""Contact sheets of images."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from dist_ssl.config.pixel_format import PixelFormat

_CELL, _GAP = 96, 4


def legible(images: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """`(..., C)` with the range mapped to [0, 1], to `(..., 3)` uint8.

    Sensor images get one stretch for the whole sheet. Without colour, the first third of the
    channels is shown as blue, the second as green and the last as red.
    """
    if not pixels.photos:
        if not pixels.colour:
            images = images.repeat(3, axis=-1) if pixels.channels < 3 else images
            thirds = np.array_split(images, 3, axis=-1)[::-1]
            images = np.stack([it.mean(-1) for it in thirds], -1)
        low, high = np.quantile(images.reshape(-1, 1 if pixels.colour else 3), [0.01, 0.99], 0)
        images = (images - low) / np.maximum(high - low, 1e-6)
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)


def sheet(rows: Sequence[Sequence[np.ndarray]], *, first_column_apart: bool = False) -> bytes:
    """A JPEG of `(S, S, 3)` images."""
    pitch, indent = _CELL + _GAP, 4 * _GAP * first_column_apart
    width = max(map(len, rows)) * pitch - _GAP + indent
    canvas = Image.new("RGB", (width, len(rows) * pitch - _GAP), "white")
    for down, row in enumerate(rows):
        for across, pixels in enumerate(row):
            cell = Image.fromarray(pixels).resize((_CELL, _CELL), Image.Resampling.BICUBIC)
            canvas.paste(cell, (across * pitch + indent * (across > 0), down * pitch))
    return to_jpeg(canvas, quality=88)


def to_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()
