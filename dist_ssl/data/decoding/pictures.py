"""The formats that Pillow reads, as the upright RGB pixels that a viewer shows, and as values."""

from functools import cache, partial

import numpy as np
from PIL import ExifTags, Image

from dist_ssl.data.decoding import jpeg, png, ppm
from dist_ssl.data.decoding.appearance import as_viewed, rgb_transform
from dist_ssl.data.decoding.limits import check_pixels, faults_as_bad_image, open_with_pillow
from dist_ssl.data.decoding.stored import (
    UINT8,
    UINT16,
    UPRIGHT,
    Stored,
    as_native,
    upright,
    upright_size,
)
from dist_ssl.errors import missing_extra

# Named one by one, since Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis")
_BYTE, _WORD = (0, 255), (0, 65535)
_GREY, _RGB = Stored(1, UINT8, True, span=_BYTE), Stored(3, UINT8, True, span=_BYTE)
_DEEP_MODES = {"I": np.dtype(np.int32), "F": np.dtype(np.float32)}

# Left, top, right and bottom.
Box = tuple[int, int, int, int]


class Picture:
    """Encoded bytes or a Pillow image. Its `size` is the upright one.

    Raises BadImage or MemoryError. A Pillow image that is handed in keeps its size and pixels.
    """

    def __init__(self, source: bytes | Image.Image) -> None:
        self._jpeg: bytes | None = None
        self._image: Image.Image | None = None
        self._orientation, self._stored_mode = 1, ""
        self.format: str | None = "JPEG"
        self.profile: bytes | None = None
        if isinstance(source, bytes) and (header := jpeg.header_if_plain(source)):
            size, self._is_grey = header
            check_pixels(size)
            self._jpeg, self._stored_size, self.size = source, size, size
            return
        self._image = image = _open(source) if isinstance(source, bytes) else source
        self.format, self._stored_size = image.format, image.size
        check_pixels(image.size)
        self._content = source if isinstance(source, bytes) else b""
        self._is_grey = image.mode in ("1", "L", "LA", "La")
        self.profile = image.info.get("icc_profile")
        # Read before decoding, which forgets how many bits the file had.
        self._deep_ppm = ppm.deep_header(image) if self._content and self.format == "PPM" else None
        if self.format == "PNG" and (tiles := getattr(image, "tile", None)):
            self._stored_mode = str(tiles[0][3])
        if self.format in ("JPEG", "MPO") and isinstance(source, bytes):
            self._jpeg = source
        elif self._deep_ppm is None:  # Pillow takes seconds over a deep one.
            with faults_as_bad_image():
                image.load()
        self._orientation = _orientation(image)
        self.size = upright_size(image.size, self._orientation)

    @property
    def stored(self) -> Stored:
        image = self._image
        if image is None or self._jpeg is not None:
            return _GREY if self._is_grey else _RGB
        if self._deep_ppm:
            return Stored(len(image.getbands()), UINT16, False, span=(0, self._deep_ppm.white))
        if self._content and (channels := png.DEEP_CHANNELS.get(self._stored_mode)):
            return Stored(channels, UINT16, False, maybe_alpha=channels != 3, span=_WORD)
        if image.mode.startswith(("I", "F")):
            dtype = _DEEP_MODES.get(image.mode, UINT16)
            span = _WORD if dtype == UINT16 else None
            return Stored(1, dtype, False, image.info.get("transparency"), span=span)
        # Nobody keeps measurements in the alpha of the other formats.
        if image.mode in ("LA", "RGBA") and self.format in ("PNG", "TIFF", None):
            return Stored(len(image.mode), UINT8, True, maybe_alpha=True, span=_BYTE)
        return _GREY if self._is_grey else _RGB

    def values(self) -> np.ndarray:
        stored = self.stored
        if stored.is_photo and not stored.maybe_alpha:
            return self.array()[..., : stored.channels]
        with faults_as_bad_image():
            if ppm_header := self._deep_ppm:
                return ppm.deep_values(self._content, ppm_header.start, self.size, stored.channels)
            if stored.dtype == UINT16 and stored.channels > 1:
                values = png.deep_values(partial(_open, self._content), self._stored_mode)
            else:
                values = as_native(np.atleast_3d(np.asarray(self._image)))
        return upright(values, self._orientation)

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        """See `Photo.array`."""
        image = self._image
        if self._jpeg is not None:
            scale = jpeg.scale_for(self._stored_size, reduction)
            array = None
            if image is None or image.mode != "CMYK":
                array = jpeg.decode(self._jpeg, self._stored_size, scale)
            if array is None:
                image = image or _open(self._jpeg)
                image.draft(None, (image.width // scale, image.height // scale))
                with faults_as_bad_image():
                    image.load()
            elif image is None:
                return array
            elif self._orientation == 1:
                return _with_profile(array, image, needed, scale)
            else:
                image = Image.fromarray(_with_profile(array, image, None, scale))
        assert image is not None
        with faults_as_bad_image():
            image = as_viewed(image, self._stored_mode)
        if self._orientation > 1:
            image = image.transpose(UPRIGHT[self._orientation][0])
        return np.asarray(image)


def _with_profile(
    array: np.ndarray, header: Image.Image, box: Box | None, scale: int
) -> np.ndarray:
    """A colour profile takes twice as long as decoding, so it is applied within `box` alone."""
    if transform := rgb_transform(header):
        left, top, right, bottom = (side // scale for side in box or (0, 0, *header.size))
        # Callers round their boxes either way.
        part = array[top : bottom + 2, left : right + 2]
        with faults_as_bad_image():
            part[:] = transform.apply(Image.fromarray(part))
    return array


def _open(content: bytes) -> Image.Image:
    is_heic = content[4:8] == b"ftyp" and any(brand in content[8:32] for brand in _HEIC_BRANDS)
    if is_heic:
        _register_heic()
    with faults_as_bad_image("it is not an image" if content else "it is empty"):
        return open_with_pillow(content, ("HEIF",) if is_heic else _FORMATS)


@cache
def _register_heic() -> None:
    # Not a bad image: which samples a run sees must not depend on what is installed.
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise missing_extra("Reading HEIC images", "heic") from None
    register_heif_opener()


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info and image.format in ("JPEG", "PPM"):
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers show an image whose EXIF block is broken.
        return 1
    return orientation if orientation in UPRIGHT else 1
