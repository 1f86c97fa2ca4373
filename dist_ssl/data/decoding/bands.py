"""Tells transparency from a measured band. Programs tag any fourth band as alpha by default."""

import numpy as np

_OPAQUE = (1, 255, 65535)


def is_transparency(values: np.ndarray, file_format: str | None) -> bool | None:
    """Whether the last channel of `(H, W, C)` looks like alpha. None if it cannot tell.

    One image can mislead, such as one of a cloud. So a run goes by the majority of a sample.
    """
    colours, last = values[..., :-1], values[..., -1]
    # PNG has no other use for that band, while TIFF is what sensors write.
    may_be_measured = file_format == "TIFF"
    shown = last[last != 0]
    if not shown.size:
        return False if may_be_measured and (colours != colours[0, 0]).any() else None
    if (shown == shown.max()).mean() < 0.5:
        return False
    if not may_be_measured:
        return True
    if shown.max() not in _OPAQUE:
        return False
    if shown.size == last.size:
        return True
    # A sparse stain that saturates looks like a mask too, but one that hides the other stains.
    clear = last == 0
    content = (colours != np.median(colours[clear], axis=0)).any(axis=2)
    return bool(2 * content[clear].sum() <= content.sum())


def was_transparency(values: np.ndarray) -> bool:
    """The test of version 0.2.0, for its runs: the last channel is mostly clear or opaque."""
    last = values[..., -1][values.any(axis=2)]
    return not last.size or bool(((last == 0) | (last == last.max())).mean() >= 0.5)
