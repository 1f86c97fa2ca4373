"""What a sample of sensor values says: which stand for no data, their range, whether it is RGB.

Samples are `(N, C)` float32, with NaN where there is no data.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from dist_ssl.config.pixel_format import Range
from dist_ssl.data.decoding.markers import far_values
from dist_ssl.data.decoding.stored import Levels

# Values within half a span of those between these quantiles count. Hot pixels lie further out.
_CORE = (0.005, 0.995)
_LEAST_DEVIATION = 0.01
_PIXELS_FOR_A_RANGE = 2**14
# Where values are clipped, in units of a found range. Bright outliers are real, and dark ones not.
WIDE_LIMITS = (-1, 16)


def find_markers(sample: np.ndarray) -> tuple[list[float], list[float]]:
    """The gaps, such as -9999, and the ceilings, such as 65535. See `far_values`."""
    found = [far_values(channel) for channel in _known(sample)]
    gaps = {gap for of_channel, _ in found for gap in of_channel}
    ceilings = {ceiling for _, of_channel in found for ceiling in of_channel}
    if not gaps | ceilings:
        return [], []
    # A value that is ordinary in another channel is no marker.
    ranges = value_ranges(without(sample, [*gaps, *ceilings]))
    return outside(gaps, ranges), outside(ceilings, ranges)


def without(sample: np.ndarray, values: Sequence[float]) -> np.ndarray:
    """With NaN in place of these values."""
    return np.where(np.isin(sample, np.array(values, sample.dtype)), np.nan, sample)


def outside(values: Iterable[float], ranges: Sequence[Range]) -> list[float]:
    """The values that lie in none of the ranges, sorted."""
    return sorted(value for value in values if not any(a <= value <= b for a, b in ranges))


def thinned(values: np.ndarray, parts: int = 1) -> np.ndarray:
    """`(..., C)` to `(N, C)`: enough pixels to find a range, when `parts` of them are pooled."""
    pixels = values.reshape(-1, values.shape[-1])
    # An odd step, so as not to meet the same columns in every row.
    return pixels[:: len(pixels) * parts // _PIXELS_FOR_A_RANGE | 1]


def find_levels(sample: np.ndarray) -> Levels:
    gaps, ceilings = find_markers(sample)
    return Levels(value_ranges(without(sample, gaps + ceilings)), gaps, ceilings)


def on_own_scale(values: np.ndarray, shared: Levels | None = None, *, jointly: bool) -> np.ndarray:
    """Map one file's `(..., C)` float32 to 0 and 1, by each channel's range or their joint one.

    A tile or a slice uses the levels that it shares with the rest of its scene or volume.
    """
    ranges, gaps, ceilings = shared or find_levels(thinned(values))
    lows, highs = np.array([joint(ranges)] if jointly else ranges, np.float32).T
    with np.errstate(over="ignore", invalid="ignore"):
        units = (dimmed(without(values, gaps), ceilings, highs) - lows) / (highs - lows)
    return units.clip(*WIDE_LIMITS)


def dimmed(values: np.ndarray, ceilings: Sequence[float], highs: np.ndarray) -> np.ndarray:
    """`(..., C)`: saturated values become the range's top, or their channel's brightest other."""
    if not ceilings or not (is_saturated := np.isin(values, ceilings)).any():
        return values
    others = np.where(is_saturated, highs, values).reshape(-1, values.shape[-1])
    return np.where(is_saturated, np.fmax.reduce(others), values)


def value_ranges(sample: np.ndarray) -> list[Range]:
    return [_range_of(channel) for channel in _known(sample)]


def could_be_colour(ranges: list[Range]) -> bool:
    """Red, green and blue share a scale: each covers at least a quarter of what all do."""
    low, high = joint(ranges)
    return all(4 * (top - bottom) >= high - low for bottom, top in ranges)


def joint(ranges: list[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def moments(sample: np.ndarray, ranges: tuple[Range, ...]) -> tuple[tuple[float, ...], ...]:
    """Each channel's mean, and its deviation, once its range is mapped to 0 and 1."""
    units = [
        ((channel - low) / (high - low)).clip(0, 1)
        for channel, (low, high) in zip(_known(sample), ranges, strict=True)
    ]
    # Rounded, so that the last bits of a machine's sums decide nothing.
    return (
        tuple(round(float(channel.mean()), 5) for channel in units),
        tuple(round(max(float(channel.std()), _LEAST_DEVIATION), 5) for channel in units),
    )


def _known(sample: np.ndarray) -> list[np.ndarray]:
    """Each channel's values as float64. One that has none counts as zero."""
    channels = [channel[~np.isnan(channel)].astype(np.float64) for channel in sample.T]
    return [channel if len(channel) else np.zeros(1) for channel in channels]


def _range_of(channel: np.ndarray) -> Range:
    low, high = np.quantile(channel, _CORE, method="nearest")
    if margin := (high - low) / 2:
        channel = channel[(channel >= low - margin) & (channel <= high + margin)]
    low, high = float(channel.min()), float(channel.max())
    return low, high if high > low else low + max(1.0, abs(low))
