"""What makes an image a bad one, whatever its format."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image

from dist_ssl.errors import Failure

MOST_BYTES = 256 * 2**20
MOST_PIXELS = 200_000_000
MOST_CHANNELS = 512
MOST_DECODED_BYTES = 2 * 2**30
_AS_TILES = "past the limit for one image (a TIFF of any size is cut into tiles by data.tile)"


class BadImage(Exception):
    """One sample cannot be used. The message says why."""


class OtherFormat(Exception):
    """A sound image does not fit the run's pixels. The message goes on from the image's name."""


def check_size(size: int, *, is_own_file: bool = False) -> None:
    if size > MOST_BYTES:
        raise BadImage(f"it is over 256 MB, {_AS_TILES}" if is_own_file else "it is over 256 MB")


def check_pixels(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MOST_PIXELS:
        raise BadImage(f"it is over 200 megapixels, {_AS_TILES}")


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


@contextmanager
def faults_as_bad_image(reason: str | None = None) -> Iterator[None]:
    """`reason` stands in for the decoder's own words."""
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
        too_large = isinstance(error, Image.DecompressionBombError)
        raise BadImage(str(error) if too_large or not reason else reason) from None


@contextmanager
def without_log(library: str) -> Iterator[None]:
    """Some log each oddity of a file, which would come again in every epoch."""

    def nothing(record: logging.LogRecord) -> bool:
        return False

    logger = logging.getLogger(library)
    logger.addFilter(nothing)
    try:
        yield
    finally:
        logger.removeFilter(nothing)
