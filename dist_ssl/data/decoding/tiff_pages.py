"""Which pages of a TIFF file make up its image, and which of their axes are channels."""

import math
from typing import IO, Any

from dist_ssl.data.decoding.limits import MOST_CHANNELS, BadImage
from dist_ssl.data.decoding.npy import channel_axis

# More grey pages than this, with nothing said of them, are likelier slices or frames than bands.
_MOST_UNNAMED_PAGES = 16
# tifffile's letters for channels, samples and wavelengths, and for axes without a name.
_CHANNEL_AXES, _UNNAMED_AXES = "CSE", "IQ"
# Room for each channel at each level of a pyramid.
_MOST_PAGES = 16 * MOST_CHANNELS


def open_tiff(stream: IO[bytes], **options: Any) -> Any:
    from tifffile import TiffFile  # Late, so that workers on photos start without it.

    # OME metadata can name other files, which are not ours to open.
    return TiffFile(stream, _multifile=False, **options)


def find_image(file: Any) -> tuple[list[Any], str, tuple[int, int], int]:
    """The image's pages or series, the axes of their stacked arrays, its size and its channels."""
    first = file.pages.first
    # Working out the series takes as long as decoding a tile.
    if is_one_page(file):
        parts, axes, shape = [first], first.axes, first.shape
    elif len(file.pages) > _MOST_PAGES:
        raise _unclear(f"{len(file.pages):,} pages")
    else:
        parts, axes, shape = find_series(file)
    if slice_axes(axes, shape):
        raise _unclear(f"a stack of shape {shape} with the axes {axes}")
    size = shape[axes.index("X")], shape[axes.index("Y")]
    channels = math.prod(shape[place] for place, axis in enumerate(axes) if axis not in "YX")
    return parts, axes, size, channels


def is_one_page(file: Any) -> bool:
    """Some programs write a header for only the first of their pages."""
    first = file.pages.first
    return not (file.pages.is_multipage or first.is_imagej or "truncated" in first.description)


def find_series(file: Any) -> tuple[list[Any], str, tuple[int, ...]]:
    """tifffile's series, and the axes and the shape of their stacked arrays."""
    images = [series for series in file.series if not series.keyframe.is_mask]
    largest = max(
        images, key=lambda series: series.keyframe.imagewidth * series.keyframe.imagelength
    )
    parts = [series for series in images if series is largest or not _is_preview(series, largest)]
    axes, shape = largest.axes, largest.shape
    # Given an (H, W, C) array and nothing else, tifffile writes a page for each row.
    if axes == "QYX" and (shape[2] <= _MOST_UNNAMED_PAGES or shape[0] == shape[1]):
        axes = "YXC" if channel_axis(shape) == 2 else axes
    if file.is_ome and any(page is None for page in largest.pages):
        raise BadImage("some of its planes are in other files. Save each image as one file")
    if len(parts) > 1:
        if file.is_ome or any((part.shape, part.dtype) != (shape, largest.dtype) for part in parts):
            raise _unclear(f"{len(parts)} images")
        axes, shape = "I" + axes, (len(parts), *shape)
    return parts, axes, shape


def slice_axes(axes: str, shape: tuple[int, ...]) -> list[int]:
    """The places of the axes along which slices or frames follow each other."""
    others = [place for place, axis in enumerate(axes) if axis not in "YX" and shape[place] > 1]
    found = [place for place in others if axes[place] not in _CHANNEL_AXES]
    unnamed = [place for place in found if axes[place] in _UNNAMED_AXES]
    if unnamed and len(found) > 1:
        raise _unclear(f"a stack of shape {shape} with the axes {axes}")
    are_channels = unnamed == others and all(
        shape[place] <= _MOST_UNNAMED_PAGES for place in unnamed
    )
    return [] if are_channels else found


def find_levels(file: Any, image: Any) -> list[Any]:
    """The series of a pyramid, from the full size down. tifffile knows only steps of 2 to 4."""
    full = image.keyframe
    found: dict[int, Any] = {}
    for series in (image, *file.series):
        page = series.keyframe
        is_alike = (page.dtype, page.axes, len(series)) == (full.dtype, full.axes, len(image))
        is_level = page.is_reduced and is_alike and _is_in_proportion(page, full)
        if series is image or (is_level and not page.is_mask and not _is_extra(series)):
            found = {level.keyframe.imagewidth: level for level in series.levels} | found
    return [found[width] for width in sorted(found, reverse=True)]


def find_mask(file: Any, image: Any) -> Any:
    """The page on which GDAL marks the pixels that have data, or None."""
    if not file.pages.is_multipage:
        return None
    size = (image.imagelength, image.imagewidth)
    masks = (series for series in file.series if series.keyframe.is_mask)
    pages = (level.keyframe for series in masks for level in series.levels)
    return next((page for page in pages if page.shape == size), None)


def _is_preview(series: Any, largest: Any) -> bool:
    page, full = series.keyframe, largest.keyframe
    if page.imagewidth >= full.imagewidth:
        return False
    return page.is_reduced or _is_extra(series) or _is_in_proportion(page, full)


def _is_extra(series: Any) -> bool:
    """Slide scanners add photos of the label and of the whole slide."""
    return series.name.lower() in ("label", "macro", "thumbnail", "overview")


def _is_in_proportion(page: Any, full: Any) -> bool:
    return abs(page.imagelength - full.imagelength * page.imagewidth / full.imagewidth) <= 2


def _unclear(what: str) -> BadImage:
    return BadImage(
        f"it holds {what}, not one image. A stack gives its slices if it is a file of its own and "
        "names its axes: tifffile.imwrite(path, array, metadata={'axes': 'ZYX'}), or 'CYX' for "
        "channels"
    )
