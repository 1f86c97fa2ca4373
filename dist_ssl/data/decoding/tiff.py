"""TIFF: its values through tifffile, and the picture that a viewer shows through Pillow."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from dist_ssl.data.decoding.appearance import image_of
from dist_ssl.data.decoding.limits import BadImage, check_values, faults_as_bad_image, without_log
from dist_ssl.data.decoding.pictures import Box, Picture
from dist_ssl.data.decoding.stored import UINT8, Stored, upright, upright_size
from dist_ssl.data.decoding.tiff_pages import find_image, find_mask, open_tiff
from dist_ssl.data.decoding.tiff_values import GREY, RGB, ValueMap
from dist_ssl.errors import missing_extra

ENDINGS = (".tif", ".tiff", ".btf", ".tf8", ".svs")
STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
ORIENTATION, _XMP, PROFILE = 274, 700, 34675
# None, fax, LZW, JPEG, deflate, PackBits, LZMA and Zstandard. Of others, libtiff complains aloud.
_PILLOWS_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946, 34925, 50000)
_NONE_OR_DEFLATE = (1, 8)


class Tiff:
    """Each library opens the file only if it is needed: that takes longer than decoding a tile."""

    def __init__(self, content: bytes, former: bool = False) -> None:
        self._content, self._former = content, former
        self._picture: Picture | None = None
        self._bands: _Bands | None = None
        self._stored: Stored | None = None

    @property
    def size(self) -> tuple[int, int]:
        with suppress(BadImage):
            bands = self._bands if self._former else self._opened()
            if bands and (bands.is_as_viewed or not (self._former or bands.stored.is_photo)):
                return bands.size
        with suppress(BadImage):
            return self._viewed().size
        return self._opened().size

    @property
    def stored(self) -> Stored:
        if self._stored is None:
            bands = self._opened()
            stored = bands.stored
            if stored.is_photo and not bands.is_as_viewed:
                try:
                    viewed = self._viewed().stored
                    # Pillow knows what palettes and inks come to.
                    if not stored.maybe_alpha:
                        stored = stored._replace(
                            channels=viewed.channels, dtype=UINT8, span=viewed.span
                        )
                except BadImage:
                    stored = stored._replace(is_photo=False)
            self._stored = stored
        return self._stored

    @property
    def profile(self) -> bytes | None:
        return self._viewed().profile if self.stored.is_photo else None

    def values(self) -> np.ndarray:
        stored = self.stored
        if stored.is_photo and not stored.maybe_alpha:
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
        if self._picture is None:
            self._picture = Picture(self._content) if self._former else self._best_picture()
        return self._picture

    def _best_picture(self) -> Picture:
        """Pillow's, unless it lacks the compression or would misread the values."""
        try:
            bands = self._opened()
        except BadImage:
            return Picture(self._content)
        if not bands.holds_levels:
            return Picture(self._content)
        if bands.suits_pillow:
            with suppress(BadImage):
                return Picture(self._content)
        return Picture(image_of(bands.values(), bands.stored, bands.profile))

    def _opened(self) -> "_Bands":
        if self._bands is None:
            with without_log("tifffile"), faults_as_bad_image("its TIFF header is damaged"):
                self._bands = _Bands(self._content, self._former)
        return self._bands


class _Bands:
    """The file as tifffile reads it."""

    def __init__(self, content: bytes, former: bool) -> None:
        file = open_tiff(io.BytesIO(content))
        self._parts, self._axes, size, channels = find_image(file)
        self._page = page = self._parts[0].keyframe
        self._length = len(content)
        check_values(size, channels, page.dtype)
        if page.is_tiled:
            tile = (page.tilewidth, page.tilelength * page.tiledepth)
            check_values(tile, page.samplesperpixel, page.dtype)
        self._orientation = page.tags.valueof(ORIENTATION, 1)
        self.size = upright_size(size, self._orientation)

        mask = None if former else find_mask(file, page)
        self._value_map = value_map = ValueMap(
            page,
            channels,
            is_first=page is file.pages.first,
            has_mask=mask is not None,
            former=former,
        )
        self._mask = mask if value_map.uses_mask else None
        self.stored, self.holds_levels = value_map.stored, value_map.holds_levels
        self.suits_pillow = (
            self.stored.is_photo
            and page.compression in _PILLOWS_COMPRESSIONS
            and not value_map.has_display_table
        )
        # Then Pillow would give the same pixels, and need not open the file too.
        self.is_as_viewed = (
            self.stored.is_photo
            and not self.stored.maybe_alpha
            and page.photometric in (GREY, RGB)
            and page.bitspersample == 8
            and page.compression in _NONE_OR_DEFLATE
            and not any(tag in page.tags for tag in (ORIENTATION, _XMP, PROFILE))
        )

    @property
    def profile(self) -> bytes | None:
        return self._page.tags.valueof(PROFILE)

    def values(self) -> np.ndarray:
        with without_log("tifffile"), faults_as_bad_image(), naming_the_extra():
            mask = None if self._mask is None else self._mask.asarray(maxworkers=1)
            return upright(self._value_map.values(self._decoded(), mask), self._orientation)

    def _decoded(self) -> np.ndarray:
        """`(H, W, C)` as the file holds them."""
        for part in self._parts:
            for page in getattr(part, "pages", None) or [part]:
                ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
                if max(ends) > self._length:
                    raise BadImage("it is truncated")
        # The loader's processes already fill the cores.
        arrays = [part.asarray(maxworkers=1) for part in self._parts]
        values = arrays[0] if len(arrays) == 1 else np.stack(arrays)
        rows, columns = self._axes.index("Y"), self._axes.index("X")
        others = (axis for axis in range(values.ndim) if axis not in (rows, columns))
        values = values.transpose(rows, columns, *others)
        return values.reshape(*values.shape[:2], -1)


@contextmanager
def naming_the_extra() -> Iterator[None]:
    """Turn tifffile's error for a missing codec into one that names the extra to install."""
    try:
        yield
    except Exception as error:
        # Without imagecodecs, tifffile tries the standard library, which may lack the codec too.
        if isinstance(error, ImportError) or "requires the 'imagecodecs'" in str(error):
            raise missing_extra("Reading TIFF images with this compression", "codecs") from None
        raise
