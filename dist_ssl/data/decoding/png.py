"""16-bit colour PNG at full depth.

Pillow keeps only one byte of each value. So the file is decoded twice, once for each byte. The
libraries that do it in one call would need torch in each worker, or an extra.
"""

from collections.abc import Callable

import numpy as np
from PIL import Image

# The channels, by Pillow's name for the way that the file holds its pixels.
DEEP_CHANNELS = {"LA;16B": 2, "RGB;16B": 3, "RGBA;16B": 4}


def deep_values(open_again: Callable[[], Image.Image], stored_mode: str) -> np.ndarray:
    """`(H, W, C)` uint16."""

    def unpacked_as(mode: str) -> np.ndarray:
        image = open_again()
        image.tile = [tile._replace(args=mode) for tile in image.tile]  # type: ignore[attr-defined]
        return np.asarray(image)

    if stored_mode == "LA;16B":  # Its four bytes fit into one pixel.
        return unpacked_as("RGBA").view(">u2").astype(np.uint16)
    high, low = unpacked_as(stored_mode), unpacked_as(stored_mode.replace("16B", "16L"))
    return high.astype(np.uint16) << 8 | low
