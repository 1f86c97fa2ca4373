"""PGM and PPM of over 8 bits, as stored. Pillow rescales grey ones, and cuts colour ones."""

import re
from typing import Any, NamedTuple

import numpy as np


class Header(NamedTuple):
    # Where the values begin.
    start: int
    white: int


def deep_header(image: Any) -> Header | None:
    """None for a file of 8 bits. `image` is a Pillow image that has not been loaded yet."""
    _, _, offset, arguments = image.tile[0]
    most = arguments[-1] if isinstance(arguments, tuple) else 0
    return Header(offset, most or 65535) if image.mode == "I" or most > 255 else None


def deep_values(content: bytes, start: int, size: tuple[int, int], channels: int) -> np.ndarray:
    """`(H, W, C)` uint16."""
    count = size[0] * size[1] * channels
    if content.startswith((b"P2", b"P3")):
        values = np.array(re.sub(rb"#.*", b"", content[start:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(content, ">u2", count, start).astype(np.uint16)
    return values.reshape(size[1], size[0], channels)
