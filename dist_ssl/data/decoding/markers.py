"""Finds values that are no measurements, though no header says so.

A gap, such as -9999, marks missing data. A ceiling, such as 65535, marks a saturated sensor.
"""

import numpy as np

_LEAST_LEVELS, _MOST_MARKERS, _LEAST_SHARE = 16, 3, 0.0005
_USUAL_GAP, _HUGE = -9999, 1e19
_CEILINGS = (9999, *(2**bits - 1 for bits in range(10, 17)))


def far_values(channel: np.ndarray) -> tuple[list[float], list[float]]:
    """The gaps and the ceilings among `(N,)` finite values. Both lie far from all other values.

    A gap lies below the rest, or beyond any measurement. So moving each of them to the nearer end
    of the range never turns bright into dark.
    """
    levels, counts = np.unique(channel.astype(np.float64), return_counts=True)
    is_gap = (levels <= _USUAL_GAP) | (levels > _HUGE)
    if len(levels) < _LEAST_LEVELS:
        return levels[is_gap].tolist(), []
    inner = levels[_MOST_MARKERS:-_MOST_MARKERS]
    distance = np.ptp(np.quantile(inner, [0.02, 0.98])) / 2
    below, above = levels < inner[0] - distance, levels > inner[-1] + distance
    is_common = counts >= max(2, _LEAST_SHARE * len(channel))
    # Where most pixels are zero, that is the dark around a sparse signal.
    is_common &= (levels != 0) | (2 * counts < len(channel))
    gaps = (below & is_common) | ((below | above) & is_gap)
    return levels[gaps].tolist(), levels[above & np.isin(levels, _CEILINGS)].tolist()
