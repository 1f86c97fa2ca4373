"""A decoder plugin for pydicom: lossless JPEG, 12-bit JPEG and JPEG-LS through imagecodecs."""

from functools import cache
from typing import Any

import numpy as np

from dist_ssl.data.decoding.limits import check_pixels
from dist_ssl.errors import missing_extra

# The frame headers of JPEG and of JPEG-LS.
_FRAMES = (*range(0xC0, 0xC4), 0xF7)


@cache
def _decoder_for(syntax: Any) -> Any:
    """A decoder of our own, so that the calling program's pydicom is left as it is."""
    from pydicom.pixels.decoders.base import Decoder

    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode"))
    return decoder


def pixel_array(file: Any, frame: int) -> np.ndarray:
    try:
        import imagecodecs  # noqa: F401
    except ImportError:
        raise missing_extra("Reading DICOM images with this compression", "dicom") from None
    return _decoder_for(file.file_meta.TransferSyntaxUID).as_array(file, index=frame)[0]


def is_available(syntax: str) -> bool:
    return True


def decode(frame: bytes, runner: Any) -> bytes:
    """The stored components, with no change of colour space: pydicom does that."""
    import imagecodecs
    from pydicom.uid import JPEGLSTransferSyntaxes

    check_pixels(_size(frame))
    values: Any
    if runner.transfer_syntax in JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:
        space = "RGB" if runner.samples_per_pixel == 3 else None
        try:
            values = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
        except imagecodecs.Jpeg8Error:
            # libjpeg-turbo refuses some lossless files that scanners write.
            values = imagecodecs.jpegsof3_decode(frame)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * values.itemsize)
    return np.ascontiguousarray(values).tobytes()


def _size(frame: bytes) -> tuple[int, int]:
    place = 2
    while frame[place + 1] not in _FRAMES:
        is_fill = frame[place + 1] == 0xFF
        place += 1 if is_fill else 2 + int.from_bytes(frame[place + 2 : place + 4])
    height, width = (int.from_bytes(frame[at : at + 2]) for at in (place + 5, place + 7))
    return width, height
