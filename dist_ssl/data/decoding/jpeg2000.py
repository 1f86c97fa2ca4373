"""JPEG 2000 at full depth, through imagecodecs. Pillow cuts deep colour images to 8 bits."""

import struct

import numpy as np

from dist_ssl.data.decoding.limits import BadImage, check_values, faults_as_bad_image
from dist_ssl.data.decoding.stored import UINT8, of_numbers, span_of
from dist_ssl.errors import missing_extra

_CODESTREAM = b"\xff\x4f\xff\x51"
STARTS = (b"\0\0\0\x0cjP  \r\n\x87\n", _CODESTREAM)
_OPACITY = (b"\0\1", b"\0\2")
# What the boxes of GeoJP2 and of GMLJP2 begin with.
_OF_A_MAP = (b"uuid\xb1\x4b\xf8\xbd", b"gml.data")


class Jpeg2000:
    # The decoder applies the colour profile itself, as it does a palette and a colour space.
    profile = None

    def __init__(self, content: bytes, former: bool = False) -> None:
        self._content = content
        self.size, channels, dtype, bits = header(content)
        self.stored = of_numbers(channels, dtype)
        if not former:
            with faults_as_bad_image("its JPEG 2000 header is damaged"):
                self._read_boxes(content[: _start(content)], bits)

    def _read_boxes(self, boxes: bytes, bits: int) -> None:
        channels, dtype = self.stored.channels, self.stored.dtype
        if palette := _box(boxes, b"pclr"):
            channels, (dtype, bits) = palette[2], _type_and_bits(palette[3])
        has_alpha = channels in (2, 4) and _box(boxes, b"cdef")[-4:-2] in _OPACITY
        self.stored = of_numbers(channels, dtype)._replace(
            is_photo=dtype == UINT8 and (has_alpha or channels in (1, 3)),
            maybe_alpha=has_alpha,
            span=None if any(mark in boxes for mark in _OF_A_MAP) else span_of(dtype, bits),
        )

    def values(self) -> np.ndarray:
        try:
            from imagecodecs import jpeg2k_decode
        except ImportError:
            raise missing_extra("Reading JPEG 2000 images", "codecs") from None
        with faults_as_bad_image():
            values = np.atleast_3d(jpeg2k_decode(self._content, planar=False))
        if values.shape != (*self.size[::-1], self.stored.channels):
            raise BadImage("its JPEG 2000 components do not match its header")
        return values.astype(self.stored.dtype, copy=False)


def header(content: bytes) -> tuple[tuple[int, int], int, np.dtype, int]:
    """Size, channels, type and bits, checked against the limits."""
    with faults_as_bad_image("its JPEG 2000 header is damaged"):
        fields = struct.unpack_from(">8x4I16xHB", content, _start(content))
    right, bottom, left, top, channels, depth = fields
    size, (dtype, bits) = (right - left, bottom - top), _type_and_bits(depth)
    check_values(size, channels, dtype)
    return size, channels, dtype, bits


def _start(content: bytes) -> int:
    return content.index(_CODESTREAM, max(0, content.find(b"jp2c" + _CODESTREAM)))


def _type_and_bits(depth: int) -> tuple[np.dtype, int]:
    """The top bit of `depth` marks signed values, and the others hold the bits minus one."""
    kind, bits = "i" if depth >> 7 else "u", (depth & 127) + 1
    size = next((size for size in (1, 2) if bits <= 8 * size), 4)
    return np.dtype(f"{kind}{size}"), bits


def _box(boxes: bytes, name: bytes) -> bytes:
    """The content of a box within the header box, or nothing."""
    place = boxes.find(b"jp2h") + 4
    end = place - 8 + int.from_bytes(boxes[place - 8 : place - 4]) if place > 4 else 0
    while place < end and (length := int.from_bytes(boxes[place : place + 4])) >= 8:
        if boxes[place + 4 : place + 8] == name:
            return boxes[place + 8 : place + length]
        place += length
    return b""
