"""Image bytes to an array of the upright RGB pixels that a viewer shows."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import TiffImageFile

from dist_ssl.decoding import jpeg
from dist_ssl.decoding.appearance import as_viewed, rgb_transform
from dist_ssl.errors import Failure, missing_extra

EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif ppm pgm pbm".split()  # noqa: SIM905
)
MOST_BYTES = 256 * 2**20
MOST_PIXELS = 200_000_000
# Named one by one, since Pillow would hand some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "PPM")
_HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"hevx", b"heim", b"heis")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Left, top, right and bottom.
Box = tuple[int, int, int, int]


class BadImage(Exception):
    """One sample cannot be used. The message says why."""


def is_image_name(name: str) -> bool:
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    return bool(stem) and not stem.startswith("._") and extension.lower() in EXTENSIONS


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadImage("it is over 256 MB")


def no_memory_for(name: str) -> Failure:
    """Not a bad image: which samples a run sees must not depend on the machine."""
    return Failure(
        f"There is not enough memory to decode {name}. Give the job more, or run fewer processes "
        "on this machine (data.workers)."
    )


class Photo:
    """An encoded or Pillow image whose upright `size` is known, and whose pixels can be had once.

    Raises BadImage or MemoryError. A Pillow image that is handed in keeps its size and pixels.
    """

    def __init__(self, source: bytes | Image.Image) -> None:
        self._jpeg: bytes | None = None
        self._image: Image.Image | None = None
        self._orientation, self._stored_mode = 1, ""
        self.format: str | None = "JPEG"
        if isinstance(source, bytes) and (size := jpeg.size_if_plain(source)):
            _check_pixels(size)
            self._jpeg, self._stored_size, self.size = source, size, size
            return
        self._image = image = _open(source) if isinstance(source, bytes) else source
        self.format, self._stored_size = image.format, image.size
        _check_pixels(image.size)
        # Read before decoding, which forgets how many bits the file had.
        if self.format == "PNG" and (tiles := getattr(image, "tile", None)):
            self._stored_mode = str(tiles[0][3])
        if self.format in ("JPEG", "MPO") and isinstance(source, bytes):
            self._jpeg = source
        else:
            _load(image)
        self._orientation = _orientation(image)
        self.size = (image.height, image.width) if self._orientation >= 5 else image.size

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        """`(H, W, 3)` uint8, which may be read-only.

        A JPEG comes at 1/2, 1/4 or 1/8 scale if the caller can spare that `reduction`. Outside
        the box that is `needed`, given at full scale, the colours may be off.
        """
        image = self._image
        if self._jpeg is not None:
            scale = jpeg.scale_for(self._stored_size, reduction)
            array = None
            if image is None or image.mode != "CMYK":
                array = jpeg.decode(self._jpeg, self._stored_size, scale)
            if array is None:
                image = image or _open(self._jpeg)
                image.draft(None, (image.width // scale, image.height // scale))
                _load(image)
            elif image is None:
                return array
            elif self._orientation == 1:
                return _with_profile(array, image, needed, scale)
            else:
                image = Image.fromarray(_with_profile(array, image, None, scale))
        assert image is not None
        with _faults_as_bad_image():
            image = as_viewed(image, self._stored_mode)
        if self._orientation > 1:
            image = image.transpose(_UPRIGHT[self._orientation])
        return np.asarray(image)

    def pixels(self, reduction: float = 1.0) -> Image.Image:
        """As `array`, for Pillow."""
        return Image.fromarray(self.array(reduction))


def _with_profile(
    array: np.ndarray, header: Image.Image, box: Box | None, scale: int
) -> np.ndarray:
    """A colour profile takes twice as long as decoding, so it is applied within `box` alone."""
    if transform := rgb_transform(header):
        left, top, right, bottom = (side // scale for side in box or (0, 0, *header.size))
        # Callers round their boxes either way.
        part = array[top : bottom + 2, left : right + 2]
        with _faults_as_bad_image():
            part[:] = transform.apply(Image.fromarray(part))
    return array


def _check_pixels(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise BadImage("it is over 200 megapixels")


@contextmanager
def _faults_as_bad_image(reason: str | None = None) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Pillow raises many kinds.
        if "out of memory" in str(error):
            raise MemoryError from None
        too_large = isinstance(error, Image.DecompressionBombError)
        raise BadImage(str(error) if too_large or not reason else reason) from None


def _open(content: bytes) -> Image.Image:
    """As `Image.open`, but without its size guard, which is the calling program's to set."""
    formats: tuple[str, ...] = _FORMATS
    if content[4:8] == b"ftyp" and any(brand in content[8:32] for brand in _HEIC_BRANDS):
        _register_heic()
        formats = ("HEIF",)
    Image.preinit()
    for name in formats:
        if name not in Image.OPEN:
            Image.init()
        factory, accepts = Image.OPEN[name]
        with _faults_as_bad_image("it is not an image"):
            # Text in place of True says why this build of Pillow cannot read the format.
            if accepts and (verdict := accepts(content[:16])) and not isinstance(verdict, str):
                return factory(io.BytesIO(content), "")
    raise BadImage("it is not an image" if content else "it is empty")


def _load(image: Image.Image) -> None:
    with _faults_as_bad_image():
        # A TIFF consults Pillow's size guard again, unless it is given its memory.
        if isinstance(image, TiffImageFile) and image.tile and not image.filename:
            stored_size = (
                image.tag_v2[ExifTags.Base.ImageWidth],
                image.tag_v2[ExifTags.Base.ImageLength],
            )
            image.im = Image.new(image.mode, stored_size).im
        image.load()


@cache
def _register_heic() -> None:
    # Not a bad image: which samples a run sees must not depend on what is installed.
    try:
        from pillow_heif import register_heif_opener
    except ImportError:
        raise missing_extra("Reading HEIC images", "heic") from None
    register_heif_opener()


def _orientation(image: Image.Image) -> int:
    if "exif" not in image.info and image.format == "JPEG":
        return 1
    try:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    except Exception:  # Viewers show an image whose EXIF block is broken.
        return 1
    return orientation if orientation in _UPRIGHT else 1
