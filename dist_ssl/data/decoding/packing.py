"""An image as a shard holds it: its own bytes, or a smaller image with all its bands and bits."""

import io
import math
from typing import Any

import numpy as np
from PIL import Image

from dist_ssl.data.decoding import tiff_tags
from dist_ssl.data.decoding.appearance import image_of
from dist_ssl.data.decoding.bands import is_transparency
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.decoding.markers import far_values
from dist_ssl.data.decoding.stored import Stored

_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
_LOSSY = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
_PIXELS_FOR_MARKERS = 2**16


def packed(content: bytes, max_side: int | None) -> tuple[str, bytes]:
    """The extension and the bytes to store. Raises as Photo does if it cannot be decoded."""
    photo = Photo(content)
    kind, stored = str(photo.format), photo.stored
    is_photo = stored.is_photo and not stored.maybe_alpha and stored.no_data is None
    values = None if is_photo else photo.values()
    width, height = photo.size if values is None else values.shape[1::-1]
    longest = max(width, height)
    if max_side is None or longest <= max_side:
        if is_photo:
            photo.array(reduction=8)  # Only to see that it decodes.
        return _EXTENSIONS.get(kind, kind.lower()), content
    across, down = (max(1, round(side * max_side / longest)) for side in (width, height))
    buffer = io.BytesIO()
    if values is None:
        # Reduced decoding is coarse, so leave half of the shrinking to the filter.
        image = photo.pixels(longest / max_side / 2)
        image = image.resize((across, down), Image.Resampling.LANCZOS)
        # Grey scans stay grey, like those that are small enough to be kept.
        if stored.channels == 1 and kind in ("DCM", "NPY", "JP2"):
            image = image.getchannel(0)
        kind = "JPEG" if kind in _LOSSY else "PNG"
        image.save(buffer, kind, quality=95)
    elif kind != "TIFF" and stored.is_photo and stored.maybe_alpha:
        image = Image.fromarray(_shrunk(values, (across, down), stored, kind))
        kind = "PNG"
        image.save(buffer, kind, icc_profile=photo.profile)
    else:
        _write_tiff(buffer, _shrunk(values, (across, down), stored, kind), stored, photo.profile)
        kind = "TIFF"
    return _EXTENSIONS.get(kind, kind.lower()), buffer.getvalue()


def encoded(photo: Photo) -> bytes:
    """A TIFF file that holds a tile or a slice without loss. PNG takes twice as long to decode."""
    buffer, stored, values = io.BytesIO(), photo.stored, photo.values()
    # A reader takes 8 bits as they are, so a narrower window or depth is applied now.
    if stored.is_photo and stored.span not in (None, (0, 255)):
        values = np.atleast_3d(np.asarray(image_of(values, stored, None)))
        stored = stored._replace(span=(0, 255))
    packing = {"compression": "zlib", "predictor": stored.dtype.kind != "f"}
    _write_tiff(buffer, values, stored, photo.profile, **packing)
    return buffer.getvalue()


def _shrunk(values: np.ndarray, size: tuple[int, int], stored: Stored, kind: str) -> np.ndarray:
    """Each new pixel is the mean of an area, without the pixels that have no data.

    Such means never leave the range of the values. An area that is mostly without data, or mostly
    saturated, stays so.
    """
    shrunk = np.empty((size[1], size[0], stored.channels), stored.dtype)
    # What lies under clear pixels must not tint the edges.
    has_alpha = stored.maybe_alpha and is_transparency(values, kind)
    for channel in range(stored.channels):
        band = values[..., channel]
        known = np.isfinite(band)
        if stored.no_data is not None:
            known &= band != stored.no_data
        gaps, ceilings = ([], []) if has_alpha else _markers(band, known)
        measured, levels = known & ~np.isin(band, gaps), band
        if ceilings:
            # A mean with a ceiling would be a value far above all that were measured.
            levels = band.clip(max=band[measured & (band < min(ceilings))].max())
        mean, share = _mean_of(levels, measured, size)
        if has_alpha and channel < stored.channels - 1:
            shown, shown_share = _mean_of(band, known & (values[..., -1] != 0), size)
            mean = np.where(shown_share > 0, shown, mean)
        for marker in gaps + ceilings:
            covered = _shrunk_band(band == marker, size)
            mean = np.where(covered > (share if marker in gaps else 0.5), marker, mean)
        known_share = _shrunk_band(known, size) if gaps else share
        shrunk[..., channel] = _in_stored_type(mean, known_share >= 0.5, stored)
    return shrunk


def _markers(band: np.ndarray, known: np.ndarray) -> tuple[list[float], list[float]]:
    """The gaps and ceilings that no tag names. A run finds them again in the shrunk images."""
    if not known.any():
        return [], []
    levels = band[known]
    some = levels[:: math.ceil(len(levels) / _PIXELS_FOR_MARKERS)]
    return far_values(np.append(some, np.setdiff1d([levels.min(), levels.max()], some)))


def _in_stored_type(means: np.ndarray, known: np.ndarray, stored: Stored) -> np.ndarray:
    is_float, no_data = stored.dtype.kind == "f", stored.no_data
    band = (means if is_float else np.rint(means)).astype(stored.dtype)
    if no_data is not None:
        # A mean may fall on that value by chance.
        hits = known & (band == no_data)
        band[hits] = np.nextafter(band[hits], np.inf) if is_float else band[hits] + 1
    if not known.all():
        band[~known] = np.nan if no_data is None else no_data
    return band


def _mean_of(
    band: np.ndarray, known: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the known values in each new pixel, and their share of it."""
    share, total = _shrunk_band(known, size), _shrunk_band(np.where(known, band, 0), size)
    return np.divide(total, share, out=np.zeros_like(total), where=share > 0), share


def _shrunk_band(band: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return _area_means(_area_means(band, size[1]).T, size[0]).T


def _area_means(rows: np.ndarray, count: int) -> np.ndarray:
    """`(N, M)` to `(count, M)` float64. Pillow's filters stop at float32."""
    length = len(rows)
    # In units of 1/count of a row, so that all edges are whole numbers.
    starts = np.arange(count) * length
    means = np.zeros((count, rows.shape[1]))
    for step in range(math.ceil(length / count) + 1):
        row = starts // count + step
        covered = np.minimum((row + 1) * count, starts + length) - np.maximum(row * count, starts)
        means += rows[row.clip(max=length - 1)] * (covered.clip(0) / length)[:, None]
    return means


def _write_tiff(
    file: io.BytesIO, values: np.ndarray, stored: Stored, profile: bytes | None, **packing: Any
) -> None:
    from tifffile import imwrite

    no_data_tag = (tiff_tags.NO_DATA, "s", 0, repr(stored.no_data), True)
    imwrite(
        file,
        values if stored.channels > 1 else values[..., 0],
        photometric="rgb" if stored.colours == 3 else "minisblack",
        planarconfig="contig" if stored.channels > 1 else None,
        extrasamples=["unassalpha"] if stored.maybe_alpha else None,
        iccprofile=profile,
        extratags=[] if stored.no_data is None else [no_data_tag],
        description=tiff_tags.description_of(stored),
        metadata=None,
        maxworkers=1,
        **packing,
    )
