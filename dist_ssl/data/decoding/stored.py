"""The description of an image's values, and the interface of each format's reader."""

from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

# For each orientation tag of EXIF and TIFF, what makes the image upright. The first item is for
# Pillow. The rest is for an array: whether to swap its axes, and the steps down and across.
UPRIGHT = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, False, 1, -1),
    3: (Image.Transpose.ROTATE_180, False, -1, -1),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, False, -1, 1),
    5: (Image.Transpose.TRANSPOSE, True, 1, 1),
    6: (Image.Transpose.ROTATE_270, True, 1, -1),
    7: (Image.Transpose.TRANSVERSE, True, -1, -1),
    8: (Image.Transpose.ROTATE_90, True, -1, 1),
}
UINT8, UINT16 = np.dtype(np.uint8), np.dtype(np.uint16)
# The values that are black and white.
Span = tuple[float, float]


class Stored(NamedTuple):
    """What a file's header says of its values."""

    channels: int
    dtype: np.dtype
    # Whether 8-bit RGB loses nothing of it, if `maybe_alpha` is taken for transparency.
    is_photo: bool
    # The value that marks a missing measurement. NaN and infinity always do.
    no_data: float | None = None
    # Whether the last channel may be transparency. Files do not say so reliably: see `bands`.
    maybe_alpha: bool = False
    # Black and white, by the bit depth or the window. None for measurements, which have units.
    span: Span | None = None
    # From a medical scanner: whether it holds integers or floats says nothing of its scale.
    is_scan: bool = False

    @property
    def colours(self) -> int:
        """The channels without the one that may be transparency."""
        return self.channels - 1 if self.maybe_alpha else self.channels


class Levels(NamedTuple):
    """What a sample of the values of one image, scene or volume says of their scale."""

    # For each channel, the values that are its black and white.
    ranges: list[Span]
    # Values that no header names: for no data, and for a saturated sensor.
    gaps: list[float]
    ceilings: list[float]


class ImageFile(Protocol):
    """One image whose header has been read."""

    @property
    def size(self) -> tuple[int, int]:
        """Upright width and height."""

    @property
    def stored(self) -> Stored: ...

    @property
    def profile(self) -> bytes | None:
        """Its ICC colour profile."""

    def values(self) -> np.ndarray:
        """Upright `(H, W, C)`, in the stored type."""


class Decoded:
    """An image whose `(H, W, C)` values are in memory, such as a tile, a slice or an array."""

    def __init__(self, values: np.ndarray, stored: Stored, profile: bytes | None = None) -> None:
        self._values, self.stored, self.profile = values, stored, profile
        self.size = (values.shape[1], values.shape[0])

    def values(self) -> np.ndarray:
        return self._values

    def cropped(self, box: tuple[int, int, int, int]) -> "Decoded":
        left, top, right, bottom = box
        return Decoded(self._values[top:bottom, left:right], self.stored, self.profile)


def of_numbers(channels: int, dtype: np.dtype, no_data: float | None = None) -> Stored:
    """For a format that holds numbers alone, with no profile or transparency."""
    dtype = native(dtype)
    return Stored(channels, dtype, dtype == UINT8 and channels in (1, 3), no_data)


def span_of(dtype: np.dtype, bits: int) -> Span | None:
    """Black and white by the bit depth. Only unsigned values of up to 16 bits have those."""
    return (0, 2**bits - 1) if dtype.kind in "ub" and bits <= 16 else None


def rescaled(values: np.ndarray, span: Span, to: Span) -> np.ndarray:
    """Map the values linearly from `span` to `to`, as float32. Nothing is clipped."""
    gain = (to[1] - to[0]) / (span[1] - span[0])
    return (values.astype(np.float32) - np.float32(span[0])) * np.float32(gain) + np.float32(to[0])


def native(dtype: np.dtype) -> np.dtype:
    return UINT8 if dtype.kind == "b" else dtype.newbyteorder("=")


def as_native(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "b":
        return values * np.uint8(255)
    return values.astype(native(values.dtype), copy=False)


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    if orientation not in UPRIGHT:
        return values
    _, swapped, down, across = UPRIGHT[orientation]
    return (values.swapaxes(0, 1) if swapped else values)[::down, ::across]


def upright_size(size: tuple[int, int], orientation: int) -> tuple[int, int]:
    return size[::-1] if orientation in UPRIGHT and UPRIGHT[orientation][1] else size


def inverted(values: np.ndarray, bits: int) -> np.ndarray:
    """For files in which the lowest value is white. Integers stay within their range."""
    if values.dtype.kind == "u":
        return values ^ values.dtype.type(2**bits - 1)
    return -values if values.dtype.kind == "f" else ~values
