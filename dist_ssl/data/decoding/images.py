"""An image in any format: the RGB pixels that a viewer shows, and the values that it holds."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image

from dist_ssl.console import counted
from dist_ssl.data.decoding import dicom, jpeg2000, nifti, npy, tiff
from dist_ssl.data.decoding.appearance import image_of
from dist_ssl.data.decoding.limits import MOST_BYTES, BadImage, OtherFormat, check_size
from dist_ssl.data.decoding.pictures import Box, Picture
from dist_ssl.data.decoding.stored import Decoded, ImageFile, Levels, Stored
from dist_ssl.errors import Failure

__all__ = ["MOST_BYTES", "BadImage", "Box", "OtherFormat", "Photo", "check_size"]

EXTENSIONS = frozenset(
    "jpg jpeg jpe jfif png webp tif tiff bmp gif avif heic heif ppm pgm pbm".split()  # noqa: SIM905
)
# Kept apart, since such files can lie beside photos without being samples, as embeddings do.
SENSOR_EXTENSIONS = frozenset(("npy", "dcm", "dicom", "jp2", "j2k"))
EVERY_EXTENSION = EXTENSIONS | SENSOR_EXTENSIONS
_VIEWABLE = (Picture, tiff.Tiff)


def is_image_name(name: str, extensions: frozenset[str] = EXTENSIONS) -> bool:
    stem, _, extension = name.rpartition("/")[2].rpartition(".")
    return bool(stem) and not stem.startswith("._") and extension.lower() in extensions


def may_hold_several(name: str) -> bool:
    """Whether it may be a scene, a volume or part of a series. DICOM files go by any name."""
    extension = name.rpartition(".")[2].lower()
    return extension in ("tif", "tiff", "dcm", "dicom") or extension not in EVERY_EXTENSION


def is_scene_name(name: str) -> bool:
    """Whether it has the ending of a format that can hold a scene or a volume."""
    base = name.rpartition("/")[2].lower()
    endings = (*tiff.ENDINGS, *nifti.ENDINGS, ".dcm", ".dicom", ".ima")
    return base.endswith(endings) and not base.startswith(".")


def no_memory_for(name: str) -> Failure:
    """Not a bad image: which samples a run sees must not depend on the machine."""
    return Failure(
        f"There is not enough memory to decode {name}. Give the job more, or run fewer processes "
        "on this machine (data.workers)."
    )


class Photo:
    """An image of any kind, from encoded bytes, a Pillow image or an `(H, W, C)` array.

    Any method may raise BadImage, MemoryError, or UserError for a missing extra. With `former`, the
    image is read as version 0.2.0 read it, which used less of the header.
    """

    def __init__(
        self, source: bytes | Image.Image | np.ndarray | Decoded, former: bool = False
    ) -> None:
        self._former = former
        self._reader: ImageFile
        self.format: str | None
        # For a tile or a slice: takes the no-data values, and finds its whole scene's levels.
        self.shared_levels: Callable[[Sequence[float]], Levels | None] = lambda no_data: None
        if isinstance(source, Decoded):
            self.format, self._reader = None, source
        elif isinstance(source, np.ndarray):
            self.format, self._reader = None, npy.of_array(source)
        elif isinstance(source, bytes) and (found := _special_reader(source, former)):
            self.format, self._reader = found
        else:
            self._reader = picture = Picture(source)
            self.format = picture.format

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of `array`. Those of `values` differ if a preview comes first."""
        return self._reader.size

    @property
    def stored(self) -> Stored:
        return self._reader.stored

    @property
    def profile(self) -> bytes | None:
        """The colour profile that `array` applies."""
        return self._reader.profile

    def values(self) -> np.ndarray:
        """Upright `(H, W, C)` in the stored type, which may be read-only or not contiguous."""
        return self._reader.values()

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        """`(H, W, 3)` uint8 as a viewer shows it, which may be read-only.

        A JPEG comes at 1/2, 1/4 or 1/8 scale if the caller can spare that `reduction`. Outside
        the box that is `needed`, given at full scale, the colours may be off.
        """
        if isinstance(self._reader, _VIEWABLE):
            return self._reader.array(reduction, needed)
        stored = self.stored
        if self._former and not stored.is_photo:
            channels = counted(stored.channels, "channel")
            raise BadImage(f"it has {channels} of {stored.dtype}, and is no photo")
        is_bare = stored.is_photo and stored.span in (None, (0, 255)) and not stored.maybe_alpha
        if is_bare and not self.profile:
            return self.values() if stored.channels == 3 else self.values().repeat(3, axis=2)
        return Picture(image_of(self.values(), stored, self.profile)).array()

    def pixels(self, reduction: float = 1.0) -> Image.Image:
        """`array` as a Pillow image."""
        return Image.fromarray(self.array(reduction))


def _special_reader(content: bytes, former: bool) -> tuple[str, ImageFile] | None:
    """The format's name and its reader, unless it is one that Pillow reads."""
    if content.startswith(b"\xff\xd8"):
        return None
    if content.startswith(npy.START):
        return "NPY", npy.read(content)
    # Before TIFF, since the free bytes that open a DICOM file may hold a TIFF header.
    if dicom.is_dicom(content):
        return "DCM", dicom.Dicom(dicom.read_file(content), former)
    if content.startswith(tiff.STARTS):
        return "TIFF", tiff.Tiff(content, former)
    if content.startswith(jpeg2000.STARTS):
        return "JP2", jpeg2000.Jpeg2000(content, former)
    return None
