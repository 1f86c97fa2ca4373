"""Contact sheets of images."""

import io
from collections.abc import Collection, Sequence

import numpy as np
from PIL import Image, ImageDraw

from dist_ssl.config.pixel_format import PixelFormat

CELL, _GAP = 96, 4
_MOST_CHANNELS_SHOWN = 6
# Deviations from the mean that are black and white.
_REACH = 2.5


def legible(images: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """`(..., C)` with the range mapped to [0, 1], to `(..., 3)` uint8.

    Sensor images get one stretch for the whole sheet. Without colour, the first third of the
    channels is shown as blue, the second as green and the last as red.
    """
    if not pixels.photos:
        images = _in_colour(images, pixels)
        low, high = np.quantile(images.reshape(-1, 1 if pixels.colour else 3), [0.01, 0.99], 0)
        images = (images - low) / np.maximum(high - low, 1e-6)
    return _as_bytes(images)


def data_sheet(
    views: Sequence[np.ndarray],
    pixels: PixelFormat,
    moments: Sequence[Sequence[float]],
    lines: Sequence[str],
) -> bytes:
    """`(S, S, C)` views in the run's type, with no stretch: what is flat for the model is so here.

    `moments` are the model's mean and deviation. Below sensor images come their first channels.
    `lines` go into the JPEG's comment.
    """
    images = np.array(views or [np.zeros((1, 1, pixels.channels))], np.float64)
    lows, highs = np.array(pixels.ranges).T
    images = ((images - lows) / (highs - lows)).clip(*pixels.limits)
    rows = [images]
    if not pixels.photos:
        mean, std = map(np.mean if pixels.colour else np.array, moments)
        images = 0.5 + (images - mean) / std / (2 * _REACH)
        shown = range(min(pixels.channels, _MOST_CHANNELS_SHOWN) if pixels.channels > 1 else 0)
        rows = [_in_colour(images, pixels), *(images[..., [channel] * 3] for channel in shown)]
    return sheet([list(_as_bytes(row)) for row in rows], comment="\n".join(lines))


def lines_of(jpeg: bytes) -> list[str]:
    """Those of a sheet's comment."""
    comment = Image.open(io.BytesIO(jpeg)).info.get("comment", b"")
    return comment.decode(errors="replace").splitlines()


def _in_colour(images: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    if pixels.colour:
        return images
    images = images.repeat(3, axis=-1) if pixels.channels < 3 else images
    return np.stack([third.mean(-1) for third in np.array_split(images, 3, axis=-1)[::-1]], -1)


def _as_bytes(images: np.ndarray) -> np.ndarray:
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)


def sheet(
    rows: Sequence[Sequence[np.ndarray]],
    *,
    first_column_apart: bool = False,
    comment: str = "",
    framed: Collection[tuple[int, int]] = (),
    side: int = CELL,
) -> bytes:
    """A JPEG of `(S, S, 3)` images. `framed` are cells, by row and column."""
    pitch, indent = side + _GAP, 4 * _GAP if first_column_apart else 0
    width = max(map(len, rows)) * pitch - _GAP + indent
    canvas = Image.new("RGB", (width, len(rows) * pitch - _GAP), "white")
    for down, row in enumerate(rows):
        for across, pixels in enumerate(row):
            cell = Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC)
            if (down, across) in framed:
                ImageDraw.Draw(cell).rectangle((0, 0, side - 1, side - 1), outline="lime", width=5)
            canvas.paste(cell, (across * pitch + (indent if across else 0), down * pitch))
    canvas.info["comment"] = comment.encode(errors="backslashreplace")[:60_000]
    return to_jpeg(canvas, quality=88)


def to_jpeg(image: Image.Image, quality: int) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality, subsampling=0)
    return buffer.getvalue()
