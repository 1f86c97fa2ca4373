"""Counter-based random numbers: a value depends on its keys alone, not on who asks or when.

The mixing function is SplitMix64's. Changing anything here changes every run.
"""

from enum import IntEnum

import numpy as np

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Purpose(IntEnum):
    """Keeps the numbers of unrelated uses apart."""

    SHARD_ORDER = 1
    SAMPLE_ORDER = 2
    STAND_IN = 3
    VIEW = 4
    CROP = 5
    COLOUR = 6
    DEPTH = 7
    PASS = 8
    PACK = 9
    SHARED = 10
    LAYERS = 11


def mix(*keys: int | np.ndarray) -> np.ndarray:
    """Hash non-negative keys, which broadcast together, to a uint64 array of at least 1-D."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        state = state + (np.atleast_1d(key).astype(np.uint64) + np.uint64(1)) * _GOLDEN
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniforms(seeds: np.ndarray, purpose: Purpose, count: int) -> np.ndarray:
    """`(N,)` seeds to `(N, count)` float64 values in [0, 1)."""
    return (mix(seeds[:, None], purpose, np.arange(count)) >> np.uint64(11)) * 2.0**-53


def permutation(count: int, *keys: int) -> np.ndarray:
    # `mix` is one-to-one in its last key, so there are no ties for the sort to break.
    return np.argsort(mix(*keys, np.arange(count)))
