"""JPEG bytes straight to an array, with the very pixels that Pillow gives.

Both call libjpeg-turbo. They differ on damaged files, so those are left for Pillow to judge.
"""

import math

import numpy as np
import simplejpeg

# JFIF, quantisation, Huffman and restart tables, and the usual frames: no EXIF and no profile.
_PLAIN_SEGMENTS = frozenset(bytes([0xFF, kind]) for kind in b"\xe0\xdb\xc4\xdd\xc0\xc1\xc2")
_SCAN = b"\xff\xda"
# simplejpeg is asked for a size, and below this, two scales can give the same one.
_LEAST_SIDE_TO_SCALE = 16


def header_if_plain(content: bytes) -> tuple[tuple[int, int], bool] | None:
    """The size of a JPEG and whether it is grey. None if it has more than pixels, such as EXIF.

    For a small image, Pillow takes twice as long to parse the header as decoding takes.
    """
    place = 2
    while (marker := content[place : place + 2]) in _PLAIN_SEGMENTS:
        place += 2 + int.from_bytes(content[place + 2 : place + 4])
    if marker != _SCAN or not content.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
    except (ValueError, KeyError):
        return None
    return ((width, height), colours == "Gray") if colours in ("YCbCr", "Gray") else None


def scale_for(size: tuple[int, int], reduction: float) -> int:
    """1, 2, 4 or 8: by how much decoding may shrink an image that can spare `reduction`."""
    if reduction < 2:
        return 1
    most = min(side // max(1, int(side / reduction)) for side in size)
    return next(scale for scale in (8, 4, 2, 1) if scale <= most)


def decode(content: bytes, size: tuple[int, int], scale: int) -> np.ndarray | None:
    """`(H, W, 3)` uint8 at 1/`scale` of `size`, or None if the file is damaged or unusual."""
    if scale > 1 and max(size) < _LEAST_SIDE_TO_SCALE:
        return None
    width, height = math.ceil(size[0] / scale), math.ceil(size[1] / scale)
    least = {"min_width": width, "min_height": height} if scale > 1 else {}
    try:
        array = simplejpeg.decode_jpeg(content, **least)
    except (ValueError, KeyError) as error:
        if "Insufficient memory" in str(error):
            raise MemoryError from None
        return None
    return array if array.shape == (height, width, 3) else None
