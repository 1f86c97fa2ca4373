"""NumPy arrays, and `.npy` files. Only numbers are read from a file, never a pickle."""

import io
import math

import numpy as np

from dist_ssl.data.decoding.limits import MOST_CHANNELS, BadImage, check_values, faults_as_bad_image
from dist_ssl.data.decoding.stored import Decoded, as_native, of_numbers

START = b"\x93NUMPY"
# The first or the last axis holds the channels, if it alone is within one of these lengths.
_USUAL_CHANNELS = (4, 16, MOST_CHANNELS)


def of_array(array: np.ndarray) -> Decoded:
    """From `(H, W, C)` values."""
    height, width, channels = array.shape
    check_values((width, height), channels, array.dtype)
    return Decoded(as_native(array), of_numbers(channels, array.dtype))


def read(content: bytes) -> Decoded:
    file, headers = io.BytesIO(content), np.lib.format
    with faults_as_bad_image("its .npy header is damaged"):
        old = headers.read_magic(file) == (1, 0)
        read_header = headers.read_array_header_1_0 if old else headers.read_array_header_2_0
        shape, by_columns, dtype = read_header(file)
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise BadImage(f"its shape is {shape}, not (H, W), (H, W, C) or (C, H, W)")
    axis = channel_axis(shape) if len(shape) == 3 else 2
    if axis is None:
        raise BadImage(
            f"its shape {shape} may have the channels first or last. Save it as a TIFF that names "
            "its axes: tifffile.imwrite(path, array, metadata={'axes': 'CYX'}), or 'YXC'"
        )
    sides = [*shape, 1][:3]
    channels = sides.pop(axis)
    check_values((sides[1], sides[0]), channels, dtype)
    with faults_as_bad_image("it is truncated"):
        array = np.frombuffer(content, dtype, math.prod(shape), file.tell())
    array = array.reshape(shape, order="F" if by_columns else "C")
    return of_array(np.moveaxis(np.atleast_3d(array), axis, 2))


def channel_axis(shape: tuple[int, ...]) -> int | None:
    """0 or 2 for a shape of three sides, or None if it could be either."""
    first, middle, last = shape
    if first != last and middle in (first, last):  # A square tile.
        return 2 if middle == first else 0
    for most in _USUAL_CHANNELS:
        if (first <= most) != (last <= most):
            return 0 if first <= most else 2
    return None
