"""What a sample of sensor values says: which stand for no data, their range, whether it is RGB.

Samples are `(N, C)` float32, with NaN where there is no data.
"""

import numpy as np

from dist_ssl.config.pixel_format import Range

# Values within half a span of those between these quantiles count. Hot pixels lie further out.
_CORE = (0.005, 0.995)
_LEAST_LEVELS, _MOST_MARKERS, _LEAST_SHARE_OF_A_MARKER = 16, 3, 0.0005
_HIGH_MARKERS, _HUGE = (9999, 32767, 65535), 1e9
_LEAST_DEVIATION = 0.01


def no_data_markers(sample: np.ndarray) -> list[float]:
    """Values such as -9999 that many pixels have exactly, far from all the others."""
    markers: set[float] = set()
    for channel in _known(sample):
        levels, counts = np.unique(channel, return_counts=True)
        if len(levels) < _LEAST_LEVELS:
            continue
        inner = levels[_MOST_MARKERS:-_MOST_MARKERS]
        gap = np.ptp(np.quantile(inner, [0.02, 0.98])) / 2
        # A flat bright patch is more often a real thing than a flat dark one.
        high = (levels > inner[-1] + gap) & (np.isin(levels, _HIGH_MARKERS) | (levels > _HUGE))
        is_common = counts >= _LEAST_SHARE_OF_A_MARKER * len(channel)
        markers.update(levels[((levels < inner[0] - gap) | high) & is_common].tolist())
    # What another channel uses as an ordinary value is none.
    ranges = value_ranges(np.where(np.isin(sample, list(markers)), np.nan, sample))
    return sorted(it for it in markers if not any(low <= it <= high for low, high in ranges))


def value_ranges(sample: np.ndarray) -> list[Range]:
    return [_range_of(channel) for channel in _known(sample)]


def could_be_colour(ranges: list[Range]) -> bool:
    """Red, green and blue share a scale: each covers at least a quarter of what all do."""
    low, high = joint(ranges)
    return len(ranges) == 3 and all(4 * (top - bottom) >= high - low for bottom, top in ranges)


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
        tuple(round(float(it.mean()), 5) for it in units),
        tuple(round(max(float(it.std()), _LEAST_DEVIATION), 5) for it in units),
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
