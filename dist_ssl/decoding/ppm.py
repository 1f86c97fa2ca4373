"""PGM and PPM of over 8 bits, as stored. Pillow rescales grey ones, and cuts colour ones."""

import re
from typing import Any

import numpy as np


def deep_start(image: Any) -> int | None:
    """Where the values of a deep file begin, given a Pillow image that is not loaded yet."""
    _, _, offset, arguments = image.tile[0]
    most = arguments[-1] if isinstance(arguments, tuple) else 0
    return offset if image.mode == "I" or most > 255 else None


def deep_values(content: bytes, start: int, size: tuple[int, int], channels: int) -> np.ndarray:
    """`(H, W, C)` uint16."""
    count = size[0] * size[1] * channels
    if content.startswith((b"P2", b"P3")):
        values = np.array(re.sub(rb"#.*", b"", content[start:]).split()[:count], np.uint16)
    else:
        values = np.frombuffer(content, ">u2", count, start).astype(np.uint16)
    return values.reshape(size[1], size[0], channels)
