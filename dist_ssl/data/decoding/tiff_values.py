"""Turns the numbers that a TIFF page stores into the values that they stand for."""

from typing import Any

import numpy as np

from dist_ssl.data.decoding import tiff_tags
from dist_ssl.data.decoding.stored import UINT8, UINT16, Stored, as_native, inverted, native

WHITE_IS_ZERO, GREY, RGB, PALETTE, CMYK, YCBCR = 0, 1, 2, 3, 5, 6
_COLOURS = {WHITE_IS_ZERO: 1, GREY: 1, PALETTE: 1, CMYK: 4}
_ALPHAS = ((1,), (2,))
# A float's no-data tag is text, which many programs round to six digits.
_ROUNDING_OF_A_TAG = 5e-6


class ValueMap:
    """Applies a page's palette, calibration, inversion and no-data mask, to any window of it."""

    def __init__(
        self, page: Any, channels: int, *, is_first: bool, has_mask: bool, former: bool = False
    ) -> None:
        self._page, self._former = page, former
        kind = page.photometric
        # Whether its values are grey or RGB levels, and not inks or another colour space.
        self.holds_levels = kind in (WHITE_IS_ZERO, GREY, RGB, PALETTE)
        # A microscope's program keeps the colours in which it shows one measured channel.
        self.has_display_table = kind == PALETTE and not former and (page.is_imagej or page.is_ome)
        has_table = kind == PALETTE and channels == 1 and page.dtype.itemsize == 1
        self.has_palette = has_table and not self.has_display_table
        # tifffile reads long tags only when they are asked for, which threads must not do at once.
        self._palette = page.colormap if self.has_palette else None
        self._calibration = None if former or has_table else tiff_tags.calibration(page, channels)
        self.stored = self._as_stored(channels, is_first=is_first)
        self.uses_mask = has_mask and not self.stored.is_photo
        if self.uses_mask and self.stored.no_data is None:
            bounds = np.finfo if self.stored.dtype.kind == "f" else np.iinfo
            self.stored = self.stored._replace(no_data=float(bounds(self.stored.dtype).min))

    def values(self, raw: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """`raw` is `(H, W, C)`, and is overwritten. `mask` is `(H, W)`, and 0 for no data."""
        page, values = self._page, raw
        if self._palette is not None:
            values = self._palette.T[raw[..., 0].astype(np.uint8)]
        elif self._calibration is not None:
            values = self._calibrated(raw, *self._calibration)
        elif page.photometric == WHITE_IS_ZERO:
            grey = raw[..., : self.stored.colours]
            grey[:] = inverted(grey, page.bitspersample)
        no_data = self.stored.no_data
        if no_data and values.dtype.kind == "f" and not self._former:
            values[_is_near(values, no_data)] = no_data
        if mask is not None:
            values[mask == 0] = no_data
        return as_native(values)

    def _as_stored(self, channels: int, *, is_first: bool) -> Stored:
        page = self._page
        kind, dtype = page.photometric, native(page.dtype)
        on_one_page = channels == page.samplesperpixel
        if self._calibration is not None:
            return Stored(channels, np.dtype(np.float32), False)
        maybe_alpha = on_one_page and (
            (channels == 4 and kind == RGB) or (channels == 2 and page.extrasamples in _ALPHAS)
        )
        colours = channels - 1 if maybe_alpha else channels
        is_photo = dtype == UINT8 and on_one_page and is_first and colours == _COLOURS.get(kind, 3)
        if self.has_palette:
            return Stored(3, UINT16, is_photo, span=(0, 65535))
        no_data = tiff_tags.no_data(page)
        if no_data is not None and kind == WHITE_IS_ZERO:
            no_data = inverted(np.array(no_data, page.dtype), page.bitspersample).item()
        span = (0, 255) if page.dtype.kind == "b" else tiff_tags.span(page)
        stored = Stored(channels, dtype, is_photo, no_data, maybe_alpha, span)
        return tiff_tags.as_described(stored, page)

    def _calibrated(self, raw: np.ndarray, scales: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = (raw * scales + offsets).astype(np.float32)
        if (no_data := tiff_tags.no_data(self._page)) is not None:
            values[_is_near(raw, no_data) if raw.dtype.kind == "f" else raw == no_data] = np.nan
        return values


def _is_near(values: np.ndarray, no_data: float) -> np.ndarray:
    margin = abs(no_data) * _ROUNDING_OF_A_TAG
    with np.errstate(over="ignore"):
        return (values >= no_data - margin) & (values <= no_data + margin)
