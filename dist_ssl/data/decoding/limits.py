"""The limits on an image, and the errors that every decoder raises."""

import errno
import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageFile

from dist_ssl.errors import Failure

MOST_BYTES = 256 * 2**20
MOST_PIXELS = 200_000_000
MOST_CHANNELS = 512
MOST_DECODED_BYTES = 2 * 2**30
_AS_TILES = "past the limit for one image (a TIFF of any size is cut into tiles by data.tile)"
_TOO_MANY_PIXELS = f"it is over 200 megapixels, {_AS_TILES}"
_pillows_limit = threading.Lock()


class BadImage(Exception):
    """One sample cannot be used. The message says why."""


class OtherFormat(Exception):
    """A sound image does not fit the run's pixel format. The message follows the image's name."""


def check_size(size: int, *, is_own_file: bool = False) -> None:
    if size > MOST_BYTES:
        raise BadImage(f"it is over 256 MB, {_AS_TILES}" if is_own_file else "it is over 256 MB")


def check_pixels(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise BadImage(_TOO_MANY_PIXELS)


def check_values(size: tuple[int, int], channels: int, dtype: np.dtype) -> None:
    """Called with what a header says, before any memory is taken for the values."""
    if dtype.kind not in "buif" or dtype.itemsize > 8:
        raise BadImage(f"its values are {dtype.name}, not integers or floats of up to 64 bits")
    if min(*size, channels) < 1:
        raise BadImage("it has no pixels")
    check_pixels(size)
    if channels > MOST_CHANNELS:
        raise BadImage(f"it has {channels:,} channels, and the limit is {MOST_CHANNELS}")
    if size[0] * size[1] * channels * dtype.itemsize > MOST_DECODED_BYTES:
        raise BadImage(f"it is over 2 GB when decoded, {_AS_TILES}")


def open_with_pillow(content: bytes, formats: tuple[str, ...]) -> ImageFile.ImageFile:
    """`Image.open` under our limit on pixels. Pillow's own is lower, and a program may change it.

    Pillow has one limit for the whole process, so ours is set only while the header is read.
    """
    with _pillows_limit:
        theirs, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MOST_PIXELS
        try:
            image = Image.open(io.BytesIO(content), formats=formats)
            check_pixels(image.size)
            if image.format == "TIFF":  # It would check the limit again when it takes its memory.
                image.load_prepare()
            return image
        finally:
            Image.MAX_IMAGE_PIXELS = theirs


@contextmanager
def faults_as_bad_image(reason: str | None = None) -> Iterator[None]:
    """Turn a decoder's errors into BadImage. `reason` replaces the decoder's own message."""
    try:
        yield
    except (MemoryError, BadImage, Failure):
        raise
    except Exception as error:  # Decoders raise many kinds.
        if "out of memory" in str(error):
            raise MemoryError from None
        # A disk's fault says nothing of the image. A seek before the start of the file does.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
            raise BadImage(_TOO_MANY_PIXELS) from None
        raise BadImage(reason or str(error)) from None


@contextmanager
def without_log(library: str) -> Iterator[None]:
    """Silence a library that logs each oddity of a file, since it would do so in every epoch."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(library)
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)
