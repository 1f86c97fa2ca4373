"""The report's table of true against predicted classes."""

import colorsys
from typing import Any, NamedTuple

from dist_ssl.console import printable

# The golden angle: any number of classes have hues that lie far apart.
_HUE_STEP = 0.382


class Line(NamedTuple):
    name: str
    colour: tuple[int, ...]
    total: int
    # For each predicted class: the count, and its share of `total`.
    cells: list[tuple[int, float]]


def class_colour(number: int) -> tuple[int, ...]:
    """Red, green and blue from 0 to 255."""
    lightness = (0.5, 0.72, 0.32)[number // 4 % 3]
    channels = colorsys.hls_to_rgb((0.58 + number * _HUE_STEP) % 1, lightness, 0.9)
    return tuple(round(255 * channel) for channel in channels)


def confusion_lines(confusion: dict[str, Any]) -> list[Line]:
    """Of a row's `confusion`."""
    columns = (confusion[key] for key in ("classes", "numbers", "totals", "counts"))
    return [
        Line(
            printable(name),
            class_colour(number),
            total,
            [(count, count / max(1, total)) for count in counts],
        )
        for name, number, total, counts in zip(*columns, strict=True)
    ]
