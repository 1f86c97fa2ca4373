"""TIFF: its values through tifffile, and the picture that a viewer shows through Pillow."""

import io
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from dist_ssl.decoding.limits import BadImage, check_values, faults_as_bad_image
from dist_ssl.decoding.pictures import Box, Picture
from dist_ssl.decoding.stored import (
    UINT8,
    UINT16,
    Stored,
    as_native,
    inverted,
    native,
    upright,
    upright_size,
)
from dist_ssl.decoding.tiff_pages import find_image
from dist_ssl.errors import missing_extra

STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_ORIENTATION, _XMP, _PROFILE, _NO_DATA = 274, 700, 34675, 42113
_WHITE_IS_ZERO, _GREY, _RGB, _PALETTE, _CMYK = 0, 1, 2, 3, 5
_ALPHAS = ((1,), (2,))


class Tiff:
    """Each library opens the file only when it is asked, since that outlasts a tile's decoding."""

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._picture: Picture | None = None
        self._bands: _Bands | None = None
        self._stored: Stored | None = None

    @property
    def size(self) -> tuple[int, int]:
        if not (self._bands and self._bands.is_as_viewed):
            with suppress(BadImage):
                return self._viewed().size
        return self._opened().size

    @property
    def stored(self) -> Stored:
        if self._stored is None:
            bands = self._opened()
            stored = bands.stored
            if stored.plain and not bands.is_as_viewed:
                try:
                    viewed = self._viewed().stored
                    # Pillow knows what palettes and inks come to.
                    if not stored.maybe_alpha:
                        stored = stored._replace(channels=viewed.channels, dtype=UINT8)
                except BadImage:
                    stored = stored._replace(plain=False)
            self._stored = stored
        return self._stored

    @property
    def profile(self) -> bytes | None:
        return self._viewed().profile if self.stored.plain else None

    def values(self) -> np.ndarray:
        stored = self.stored
        if stored.plain and not stored.maybe_alpha:
            return self.array(1.0, None)[..., : stored.channels]
        return self._opened().values()

    def array(self, reduction: float, needed: Box | None) -> np.ndarray:
        if self._bands and self._bands.is_as_viewed:
            # Pillow judges a damaged file.
            with suppress(BadImage):
                values = self._bands.values()
                return values if values.shape[2] == 3 else values.repeat(3, axis=2)
        return self._viewed().array(reduction, needed)

    def _viewed(self) -> Picture:
        self._picture = self._picture or Picture(self._content)
        return self._picture

    def _opened(self) -> "_Bands":
        if self._bands is None:
            with _quietly(), faults_as_bad_image("its TIFF header is damaged"):
                self._bands = _Bands(self._content)
        return self._bands


class _Bands:
    def __init__(self, content: bytes) -> None:
        from tifffile import TiffFile  # Late, so that workers on photos start without it.

        # OME metadata can name other files, which are not ours to open.
        file = TiffFile(io.BytesIO(content), _multifile=False)
        self._parts, self._axes, size, channels = find_image(file)
        self._page = page = self._parts[0].keyframe
        self._length = len(content)
        check_values(size, channels, page.dtype)
        if page.is_tiled:
            tile = (page.tilewidth, page.tilelength * page.tiledepth)
            check_values(tile, page.samplesperpixel, page.dtype)
        self._orientation = page.tags.valueof(_ORIENTATION, 1)
        self.size = upright_size(size, self._orientation)

        kind, dtype, on_one_page = page.photometric, page.dtype, channels == page.samplesperpixel
        self._has_palette = kind == _PALETTE and channels == 1 and dtype.itemsize == 1
        maybe_alpha = on_one_page and (
            (channels == 4 and kind == _RGB) or (channels == 2 and page.extrasamples in _ALPHAS)
        )
        colours = 1 if kind in (_WHITE_IS_ZERO, _GREY, _PALETTE) else 4 if kind == _CMYK else 3
        plain = (
            native(dtype) == UINT8
            and on_one_page
            and page is file.pages.first
            and channels == colours + maybe_alpha
        )
        no_data = None if self._has_palette else _no_data(page)
        if self._has_palette:
            channels, dtype = 3, UINT16
        self.stored = Stored(channels, native(dtype), plain, no_data, maybe_alpha)
        # Then Pillow would give the same pixels, and need not open the file too.
        self.is_as_viewed = (
            plain
            and not maybe_alpha
            and kind in (_GREY, _RGB)
            and page.bitspersample == 8
            and page.compression == 1
            and not any(tag in page.tags for tag in (_ORIENTATION, _XMP, _PROFILE))
        )

    def values(self) -> np.ndarray:
        page = self._page
        with _quietly(), faults_as_bad_image(), _naming_the_extra():
            for part in self._parts:
                for it in getattr(part, "pages", None) or [part]:
                    ends = map(sum, zip(it.dataoffsets, it.databytecounts, strict=True))
                    if max(ends) > self._length:
                        raise BadImage("it is truncated")
            # The loader's processes already fill the cores.
            arrays = [part.asarray(maxworkers=1) for part in self._parts]
            values = arrays[0] if len(arrays) == 1 else np.stack(arrays)
            rows, columns = self._axes.index("Y"), self._axes.index("X")
            others = (axis for axis in range(values.ndim) if axis not in (rows, columns))
            values = values.transpose(rows, columns, *others)
            values = values.reshape(*values.shape[:2], -1)
            if self._has_palette:
                values = page.colormap.T[values[..., 0].astype(np.uint8)]
            elif page.photometric == _WHITE_IS_ZERO:
                grey = values[..., : values.shape[2] - self.stored.maybe_alpha]
                grey[:] = inverted(grey, page.bitspersample)
        return upright(as_native(values), self._orientation)


def _no_data(page: Any) -> float | None:
    """GDAL's tag. tifffile's own reading of it gives 0 where there is none."""
    try:
        value = float(page.tags.valueof(_NO_DATA, "nan").replace(",", "."))
    except ValueError:
        return None
    if not math.isfinite(value):
        return None
    with np.errstate(all="ignore"):
        stored = np.array(value).astype(page.dtype)
    if not np.isfinite(stored) or (page.dtype.kind != "f" and stored != value):
        return None
    if page.photometric == _WHITE_IS_ZERO:
        stored = inverted(stored, page.bitspersample)
    return stored.item()


@contextmanager
def _naming_the_extra() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Without imagecodecs, tifffile tries the standard library, which may lack the codec too.
        if isinstance(error, ImportError) or "requires the 'imagecodecs'" in str(error):
            raise missing_extra("Reading TIFF images with this compression", "codecs") from None
        raise


@contextmanager
def _quietly() -> Iterator[None]:
    """tifffile logs each oddity of a file, which would come again in every epoch."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)
