"""Brings each decoded image into the run's pixel format, or says why it does not fit."""

import numpy as np

from dist_ssl.config.pixel_format import PixelFormat, kind_of
from dist_ssl.decoding.bands import behaves_like_transparency
from dist_ssl.decoding.images import Box, Photo

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class OtherFormat(Exception):
    """An image does not fit the run's pixels. The message goes on from the image's name."""


class Values:
    """An `(H, W, C)` array that stands where a Photo does."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.size = values, (values.shape[1], values.shape[0])

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        return self._values


def conformed(photo: Photo, pixels: PixelFormat) -> Photo | Values:
    """Its array has the format's type and channels, and holds only finite values."""
    if pixels.takes_any:
        return photo
    stored = photo.stored
    if pixels.photos and stored.plain and not (stored.maybe_alpha and photo.format == "TIFF"):
        return photo
    values = photo.values()
    has_spare_band = stored.maybe_alpha and stored.channels != pixels.stored_channels
    # Drawings have every sort of transparency. Sensors write TIFF.
    if has_spare_band and (
        photo.format != "TIFF" or behaves_like_transparency(values) is not False
    ):
        if pixels.photos and stored.plain:
            return photo
        values = values[..., :-1]
    check_fits(values.shape[2], values.dtype, pixels)
    if pixels.photos:
        return Values(values.repeat(3 // values.shape[2], axis=2))
    return Values(_filled(in_channels(values, pixels), stored.no_data, pixels))


def check_fits(channels: int, dtype: np.dtype, pixels: PixelFormat) -> None:
    has_channels = channels == pixels.stored_channels or {channels, pixels.stored_channels} == {
        1,
        3,
    }
    if has_channels and kind_of(dtype) in pixels.kinds:
        return
    theirs = f"{pixels.stored_channels} channel(s) of {' or '.join(pixels.kinds)} values"
    way_out = "All images of a run must agree: convert or remove the odd ones."
    if pixels.photos:
        theirs = "8-bit grey or RGB pixels"
        way_out += " To take every image as a viewer shows it, set data.as_photos=true."
    elif has_channels:
        way_out += " If their values are on one scale, train with data.value_range set."
    raise OtherFormat(
        f"has {channels} channel(s) of {kind_of(dtype)} values, and "
        f"{pixels.example or 'the training data'} has {theirs}. {way_out}"
    )


def in_channels(values: np.ndarray, pixels: PixelFormat) -> np.ndarray:
    """`(..., C)` as stored, to the channels that the run uses. Grey and RGB become each other."""
    if values.shape[-1] < pixels.stored_channels:
        values = values.repeat(3, axis=-1)
    elif values.shape[-1] > pixels.stored_channels:
        values = (values @ _LUMA)[..., None]
    return values if pixels.bands is None else values.take(pixels.bands, axis=-1)


def as_floats(values: np.ndarray, no_data: float | None) -> np.ndarray:
    """A float32 copy, with NaN where there is no data."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32)
    floats[np.isinf(floats) if no_data is None else np.isinf(floats) | (values == no_data)] = np.nan
    return floats


def _filled(values: np.ndarray, own_no_data: float | None, pixels: PixelFormat) -> np.ndarray:
    """In the run's type. Gaps are filled before resizing, which would smear them."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(pixels.dtype, copy=False)
    gaps = [result == it for it in pixels.no_data]
    gaps += [] if own_no_data is None else [values == own_no_data]
    if pixels.dtype == "float32":
        gaps.append(~np.isfinite(result))
    elif result is not values:
        gaps.append(wrapped := result != values)
        if not np.logical_or.reduce([~wrapped, *gaps[:-1]]).all():
            raise OtherFormat(
                f"has {values.dtype} values beyond the {pixels.dtype} of "
                f"{pixels.example or 'the training data'}. Convert or remove it."
            )
    for gap in gaps:
        if gap.any():
            result = np.where(gap, pixels.storable([low for low, _ in pixels.ranges]), result)
    return result
