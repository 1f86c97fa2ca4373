"""Contact sheets of uint8 images."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

_CELL, _GAP = 96, 4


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
