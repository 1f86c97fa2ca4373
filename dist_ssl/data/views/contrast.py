"""Finds data whose views would reach the model as flat colour."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.config.pixel_format import PixelFormat

# A view is flat, or faint, below these deviations after normalisation. A photo's is about 1.
_FLAT, _FAINT = 0.05, 0.1
# A view is detailed, or shaped, if `Contrast.own` or `Contrast.shapes` is above these.
_DETAILED, _SHAPED = 0.15, 0.15
# The shares of views that may be flat, faint though detailed, and flat though shaped.
_MOST_FLAT, _MOST_DETAILED, _MOST_SHAPED = 0.9, 0.5, 0.125
_MOST_BEYOND_A_WINDOW = 1 / 3
_SIDE, _BLOCKS = 64, 8
_LEAST_LEVELS_OF_PHOTOS, _LEAST_IMAGES = 24, 4


class Contrast(NamedTuple):
    """How much one view varies, in the channel that varies most."""

    # Its deviation as the model gets it, and as a share of the size of its stored values.
    given: float
    own: float
    # As `own`, of large shapes all over it: noise has none, and nor do a few bright spots.
    shapes: float
    # The share of its values that are cut off at the limits.
    clipped: float
    low: float
    high: float

    @classmethod
    def of(cls, view: np.ndarray, pixels: PixelFormat, std: Sequence[float]) -> Self:
        """`view` is `(S, S, C)`, in the run's type."""
        places = np.arange(_SIDE) * len(view) // _SIDE
        values = view[places][:, places].reshape(_SIDE**2, -1).T.astype(np.float64, order="C")
        blocks = values.reshape(len(values), _BLOCKS, -1, _BLOCKS, _SIDE // _BLOCKS).mean((2, 4))
        quartiles = np.quantile(blocks, [0.25, 0.75], axis=(1, 2))
        lows, highs = np.array(pixels.ranges).T[..., None]
        units = (values - lows) / (highs - lows)
        kept = units.clip(*pixels.limits)
        size = np.sqrt(np.square(values).mean(1)).max() or 1.0
        return cls(
            float((kept.std(1) / std).max()),
            float(values.std(1).max() / size),
            float(np.ptp(quartiles, axis=0).max() / size),
            float((kept != units).mean()),
            float(view.min()),
            float(view.max()),
        )

    @property
    def is_blank(self) -> bool:
        return self.own < 1e-6


def flatness(views: dict[str, Contrast], pixels: PixelFormat) -> str | None:
    """What is wrong with a sample of views, by their images' names, or None.

    Blank images among others are no fault: scenes have empty margins, and volumes empty slices.
    """
    if len(views) < _LEAST_IMAGES:
        return None
    low, high = min(view.low for view in views.values()), max(view.high for view in views.values())
    all_alike = high - low < _LEAST_LEVELS_OF_PHOTOS if pixels.photos else high == low
    if all_alike:
        return (
            f"The views are flat: {next(iter(views))} and {len(views) - 1} other images hold only "
            f"values from {low:g} to {high:g}."
        )
    if pixels.photos:
        return None
    textured = {name: view for name, view in views.items() if not view.is_blank}
    faint = {name: view for name, view in textured.items() if view.given < _FAINT}
    flat = [name for name, view in faint.items() if view.given < _FLAT]
    detailed = [name for name, view in faint.items() if view.own > _DETAILED]
    shaped = [name for name, view in faint.items() if view.shapes > _SHAPED and name in flat]
    beyond = [name for name, view in faint.items() if view.clipped > 0.5]
    # A window that the user has set is meant to cut some values off.
    is_window = pixels.limits == (0, 1)
    for names, share in (
        (flat, _MOST_FLAT),
        (detailed, _MOST_DETAILED),
        (shaped, _MOST_SHAPED),
        (beyond, _MOST_BEYOND_A_WINDOW if is_window else 0),
    ):
        if len(names) > share * len(textured):
            return _cause(names, views, pixels)
    return None


def _cause(flat: list[str], views: dict[str, Contrast], pixels: PixelFormat) -> str:
    def values(name: str) -> str:
        return f"{name} has values from {views[name].low:.5g} to {views[name].high:.5g}"

    low, high = min(low for low, _ in pixels.ranges), max(high for _, high in pixels.ranges)
    liveliest = max(views, key=lambda name: views[name].given)
    other = "" if liveliest in flat else f", while {values(liveliest)}"
    return (
        f"The views of {len(flat)} of {len(views)} images are flat in the range {low:.5g} to "
        f"{high:.5g}: {values(flat[0])}{other}."
    )
