"""Image bytes to the upright RGB pixels that a viewer shows."""

import io
import warnings
from contextlib import suppress
from functools import cache, lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from dist_ssl.errors import missing_extra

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
_GREY_STEPS = {"L;2": 85, "L;4": 17}

Image.MAX_IMAGE_PIXELS = MOST_PIXELS
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class BadImage(Exception):
    """One sample cannot be used. The message says why."""


def is_image_name(name: str) -> bool:
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    return bool(stem) and not stem.startswith("._") and extension.lower() in EXTENSIONS


def check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadImage("it is over 256 MB")


class Photo:
    """An image whose upright `size` is known, and whose pixels can be had once."""

    def __init__(self, source: bytes | Image.Image) -> None:
        self._image = image = _open(source) if isinstance(source, bytes) else source
        self.format = image.format
        if image.width * image.height > MOST_PIXELS:
            raise BadImage("it is over 200 megapixels")
        # Read before decoding, which forgets how many bits the file had.
        tiles = getattr(image, "tile", None)
        self._stored_mode = str(tiles[0][3]) if self.format == "PNG" and tiles else ""
        if self.format not in ("JPEG", "MPO"):
            self._decode()
        self._orientation = _orientation(image)
        self.size = (image.height, image.width) if self._orientation >= 5 else image.size

    def pixels(self, reduction: float = 1.0) -> Image.Image:
        """A JPEG comes at 1/2, 1/4 or 1/8 scale if the caller can spare that `reduction`."""
        image = self._image
        if reduction >= 2:
            least = (max(1, int(image.width / reduction)), max(1, int(image.height / reduction)))
            image.draft(None, least)
        self._decode()
        if image.mode != "RGB" or "transparency" in image.info or "icc_profile" in image.info:
            image = _as_viewed(image, self._stored_mode)
        return image.transpose(_UPRIGHT[self._orientation]) if self._orientation > 1 else image

    def _decode(self) -> None:
        try:
            self._image.load()
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise BadImage(str(error)) from None


def _open(content: bytes) -> Image.Image:
    formats: tuple[str, ...] = _FORMATS
    if content[4:8] == b"ftyp" and any(brand in content[8:32] for brand in _HEIC_BRANDS):
        _register_heic()
        formats = ("HEIF",)
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except Image.DecompressionBombError:
        raise BadImage("it is over 200 megapixels") from None
    except MemoryError:
        raise
    except Exception:
        raise BadImage("it is not an image" if content else "it is empty") from None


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


def _as_viewed(image: Image.Image, stored_mode: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    alpha = _alpha(image, stored_mode)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.rint(np.asarray(image).clip(0, 65535) / 257).astype(np.uint8))
    elif image.mode == "F":
        values = np.nan_to_num(np.asarray(image))
        scaled = values * 255 / max(1.0, float(values.max()))
        image = Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))
    elif image.mode == "P" and alpha is not None:
        image = image.convert("RGBA")
    if image.mode != "CMYK":
        image = image.convert("RGB")
    transform = _to_srgb(profile, image.mode) if profile else None
    image = transform.apply(image) if transform else image.convert("RGB")
    image.info.clear()
    if alpha is None:
        return image
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha)


def _alpha(image: Image.Image, stored_mode: str) -> Image.Image | None:
    if not image.has_transparency_data:
        return None
    if image.mode not in ("L", "RGB", "I", "I;16"):
        return image.convert("RGBA").getchannel("A")
    # A colour that stands for transparency is given in the file's bits, not the decoded ones.
    colour = np.array(image.info["transparency"]) * _GREY_STEPS.get(stored_mode, 1)
    colour = colour >> 8 if stored_mode == "RGB;16B" else colour
    shown = (np.atleast_3d(np.asarray(image)) != colour).any(axis=2)
    return Image.fromarray(shown.astype(np.uint8) * 255)


@lru_cache(maxsize=32)
def _to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    with suppress(OSError, ImageCms.PyCMSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "sRGB" not in ImageCms.getProfileDescription(source):
            return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None
