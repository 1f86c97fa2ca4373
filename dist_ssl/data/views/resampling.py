"""Pillow's bilinear filter for `(H, W, C)` arrays of any type and channels, in float32.

Each side is resized as sums of whole rows, which torch's bag look-up does in SIMD. Its
`interpolate` works a pixel at a time on floats, which is slower.
"""

from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


def resize(image: np.ndarray, across: int, down: int, *, mirrored: bool = False) -> np.ndarray:
    """Whole numbers are rounded."""
    import torch

    values = torch.from_numpy(image.astype(np.float32, order="C"))
    for size, backwards in ((down, False), (across, mirrored)):
        rows, starts, weights = _taps(len(values), size, backwards)
        sums = torch.nn.functional.embedding_bag(
            rows, values.flatten(1), starts, mode="sum", per_sample_weights=weights
        )
        # numpy moves a pixel as one item up to three times faster than torch moves its channels.
        pixels = sums.numpy().view(f"V{4 * image.shape[2]}").T.copy()
        values = torch.from_numpy(pixels[..., None].view(np.float32))
    values = values if image.dtype.kind == "f" else values.round_()
    return values.numpy().astype(image.dtype, copy=False)


@lru_cache(2048)
def _taps(length: int, size: int, backwards: bool) -> tuple["Tensor", "Tensor", "Tensor"]:
    """For `size` new rows: the old rows that they add up, where each one's begin, and weights."""
    import torch

    reach = max(1, length / size)
    centres = (np.arange(size)[:: -1 if backwards else 1, None] + 0.5) * length / size
    rows = np.floor(centres - reach + 0.5).astype(np.int64) + np.arange(int(2 * reach) + 1)
    weights = 1 - abs(rows + 0.5 - centres) / reach
    counts = (weights > 0) & (rows >= 0) & (rows < length)
    weights /= weights.sum(1, where=counts, keepdims=True)
    starts = counts.sum(1).cumsum() - counts.sum(1)
    return (
        torch.from_numpy(rows[counts]),
        torch.from_numpy(starts),
        torch.from_numpy(weights[counts].astype(np.float32)),
    )
