"""JPEG 2000 at full depth, through imagecodecs. Pillow cuts deep colour images to 8 bits."""

import struct

import numpy as np

from dist_ssl.decoding.limits import BadImage, check_values, faults_as_bad_image
from dist_ssl.decoding.stored import of_numbers
from dist_ssl.errors import missing_extra

_CODESTREAM = b"\xff\x4f\xff\x51"
STARTS = (b"\0\0\0\x0cjP  \r\n\x87\n", _CODESTREAM)


class Jpeg2000:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self.size, channels, dtype = header(content)
        self.stored = of_numbers(channels, dtype)

    def values(self) -> np.ndarray:
        try:
            from imagecodecs import jpeg2k_decode
        except ImportError:
            raise missing_extra("Reading JPEG 2000 images", "codecs") from None
        with faults_as_bad_image():
            values = np.atleast_3d(jpeg2k_decode(self._content, planar=False))
        if values.shape != (*self.size[::-1], self.stored.channels):
            raise BadImage("it is a JPEG 2000 image with a palette, which is not read")
        return values.astype(self.stored.dtype, copy=False)


def header(content: bytes) -> tuple[tuple[int, int], int, np.dtype]:
    """Size, channels and type, checked against the limits."""
    with faults_as_bad_image("its JPEG 2000 header is damaged"):
        start = content.index(_CODESTREAM, max(0, content.find(b"jp2c" + _CODESTREAM)))
        right, bottom, left, top, channels, depth = struct.unpack_from(">8x4I16xHB", content, start)
    signed, bits = depth >> 7, (depth & 127) + 1
    dtype = np.dtype(f"{'i' if signed else 'u'}{1 if bits <= 8 else 2 if bits <= 16 else 4}")
    size = (right - left, bottom - top)
    check_values(size, channels, dtype)
    return size, channels, dtype
