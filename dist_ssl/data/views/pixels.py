"""Brings each decoded image into the run's pixel format, or says why it does not fit."""

from functools import reduce

import numpy as np

from dist_ssl.config.pixel_format import PixelFormat, kind_of
from dist_ssl.console import counted
from dist_ssl.data.decoding.bands import is_transparency, was_transparency
from dist_ssl.data.decoding.images import Box, OtherFormat, Photo
from dist_ssl.data.decoding.stored import Levels, Stored, rescaled
from dist_ssl.data.views import levels

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)


class Values:
    """An `(H, W, C)` array that stands where a Photo does."""

    def __init__(self, values: np.ndarray) -> None:
        self._values, self.size = values, (values.shape[1], values.shape[0])

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        return self._values


def conformed(photo: Photo, pixels: PixelFormat) -> Photo | Values:
    """An image whose `array` has the format's type and channels, and only finite values."""
    if pixels.takes_any:
        return photo
    stored = photo.stored
    if pixels.photos and stored.is_photo and not (stored.maybe_alpha and photo.format == "TIFF"):
        return photo
    values, gaps = photo.values(), []
    has_spare_band = stored.maybe_alpha and stored.channels != pixels.stored_channels
    if has_spare_band and _may_be_transparency(photo, values, pixels):
        if pixels.photos and stored.is_photo:
            return photo
        if not pixels.is_former:
            gaps.append(values[..., -1:] == 0)
        values = values[..., :-1]
    check_fits(values.shape[2], stored, pixels)
    if pixels.photos:
        return Values(values.repeat(3 // values.shape[2], axis=2))
    values = in_channels(values, pixels)
    if stored.no_data is not None:
        gaps.append(values == stored.no_data)
    if pixels.per_file or (pixels.span and stored.span not in (None, pixels.span)):
        floats = levels.without(as_floats(values, None), pixels.no_data)
        for gap in gaps:
            floats = np.where(gap, np.nan, floats)
        shared = photo.shared_levels(pixels.no_data) if pixels.per_volume else None
        floats = on_common_scale(floats, stored, pixels, shared)
        return Values(pixels.storable(np.where(np.isnan(floats), _bounds(pixels)[0], floats)))
    return Values(_filled(values, gaps, pixels))


def _may_be_transparency(photo: Photo, values: np.ndarray, pixels: PixelFormat) -> bool:
    """Whether a last band that the run has no place for can be dropped as alpha."""
    if photo.format != "TIFF":
        return True
    if pixels.is_former:
        return was_transparency(values)
    # The run's sample has settled the doubtful cases, and only a measured band is refused.
    return is_transparency(values, None) is not False


def on_common_scale(
    floats: np.ndarray, stored: Stored, pixels: PixelFormat, shared: Levels | None
) -> np.ndarray:
    """`(..., C)` of one file, with NaN for no data, in the units of the run's ranges.

    `shared` are the levels of the scene or volume that it is cut from, in the stored channels.
    """
    if pixels.per_file:
        if shared:
            ends = np.array(shared.ranges, np.float32).T
            has_alpha = stored.maybe_alpha and stored.channels != pixels.stored_channels
            ends = in_channels(ends[:, :-1] if has_alpha else ends, pixels)
            shared = shared._replace(ranges=ends.T.tolist())
        return levels.on_own_scale(floats, shared, jointly=pixels.colour)
    return rescaled(floats, stored.span, pixels.span) if stored.span and pixels.span else floats


def check_fits(channels: int, stored: Stored, pixels: PixelFormat) -> None:
    """`channels` are the file's, without transparency."""
    is_grey_and_rgb = {channels, pixels.stored_channels} == {1, 3}
    has_channels = channels == pixels.stored_channels or (is_grey_and_rgb and pixels.mixes_grey)
    kind = kind_of(stored.dtype)
    if has_channels and (kind in pixels.kinds or (pixels.span and stored.span)):
        return
    theirs = f"{counted(pixels.stored_channels, 'channel')} of {' or '.join(pixels.kinds)} values"
    way_out = "All images of a run must agree: convert or remove the odd ones."
    if pixels.photos:
        theirs = "8-bit grey or RGB pixels"
        way_out += " To take every image as a viewer shows it, set data.as_photos=true."
    elif has_channels or is_grey_and_rgb:
        way_out += (
            " If their values are on one scale, train with data.value_range=[LOW,HIGH]. If each "
            "file has its own, train with data.value_range=per_file."
        )
    raise OtherFormat(
        f"has {counted(channels, 'channel')} of {kind} values, and "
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


def _bounds(pixels: PixelFormat) -> np.ndarray:
    """`(2, C)` in the run's type: the low and the high end of each channel's range."""
    return pixels.storable(np.array(pixels.ranges).T)


def _filled(values: np.ndarray, gaps: list[np.ndarray], pixels: PixelFormat) -> np.ndarray:
    """In the run's type, with gaps and ceilings replaced. Resizing would smear those."""
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(pixels.dtype, copy=False)
        gaps = [*gaps, *(result == marker for marker in pixels.no_data)]
    if pixels.dtype == "float32":
        gaps.append(~np.isfinite(result))
    elif result is not values:
        wrapped = result != values
        if not reduce(np.logical_or, gaps, ~wrapped).all():
            raise OtherFormat(
                f"has {values.dtype} values beyond the {pixels.dtype} of "
                f"{pixels.example or 'the training data'}. Convert or remove it."
            )
    for gap in gaps:
        if gap.any():
            result = np.where(gap, _bounds(pixels)[0], result)
    return levels.dimmed(result, pixels.ceilings, _bounds(pixels)[1]) if pixels.ceilings else result
