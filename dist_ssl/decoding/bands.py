"""Tells transparency from a measured band. Programs tag near infrared as alpha by default."""

import numpy as np


def behaves_like_transparency(values: np.ndarray) -> bool | None:
    """Whether the last channel of `(H, W, C)` is even, or mostly clear or opaque.

    None for a blank image. One image can mislead (a cloud), so a run goes by most of a sample.
    """
    # The empty margin of a scene is zero in all bands, whatever the last one is.
    last = values[..., -1][values.any(axis=2)]
    if not last.size:
        return None
    # Opaque is 255, 65535 or 1.0, whichever the writer chose.
    return bool(((last == 0) | (last == last.max())).mean() >= 0.5)
