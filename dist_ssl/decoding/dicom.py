"""DICOM through pydicom. Headers name patients, so no word of one leaves this file."""

import io
import logging
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from dist_ssl.decoding import jpeg2000
from dist_ssl.decoding.limits import BadImage, check_size, check_values, faults_as_bad_image
from dist_ssl.decoding.stored import UINT8, UINT16, as_native, inverted, of_numbers
from dist_ssl.errors import UserError, missing_extra

_DEFLATED = b"1.2.840.10008.1.2.1.99"
# After the preamble, the prefix and the element that gives the length of the file's own header.
_FILE_HEADER = 144
_FLOATS = {"FloatPixelData": "f4", "DoubleFloatPixelData": "f8"}
_silence = threading.Lock()


def is_dicom(content: bytes) -> bool:
    return content[128:134] == b"DICM\x02\0"


class Dicom:
    def __init__(self, content: bytes) -> None:
        try:
            from pydicom import dcmread
        except ImportError:
            raise missing_extra("Reading DICOM images", "dicom") from None
        with _discreetly("its DICOM header is damaged"):
            _check_inflated_size(content)
            self._file = file = dcmread(io.BytesIO(content))
            if not any(it in file for it in ("PixelData", *_FLOATS)):
                raise BadImage("it is a DICOM file without an image")
            if int(file.get("NumberOfFrames") or 1) > 1:
                raise BadImage("it holds several frames. Save each frame as a file of its own")
            self.size = (int(file.Columns), int(file.Rows))
            self._kind = file.PhotometricInterpretation
            self._raw_type, channels = _raw_type(file), int(file.SamplesPerPixel)
            self._rescale = _rescale(file) if channels == 1 else None
            if self._kind == "PALETTE COLOR":
                wide = file.RedPaletteColorLookupTableDescriptor[2] > 8
                self._padding, self.stored = None, of_numbers(3, UINT16 if wide else UINT8)
            else:
                self._padding = _padding(file, self._raw_type) if channels == 1 else None
                mapped = self._mapped(np.array(self._padding or [0], self._raw_type))
                no_data = mapped[0].item() if self._padding else None
                self.stored = of_numbers(channels, mapped.dtype, no_data)
            # Fixed words, since the numbers are the header's.
            try:
                check_values(self.size, self.stored.channels, self.stored.dtype)
            except BadImage:
                raise BadImage("it is empty, or past the limits on an image's size") from None

    def values(self) -> np.ndarray:
        from pydicom.pixels import apply_color_lut, pixel_array

        with _discreetly("its DICOM pixels are damaged"):
            plugin = _plugin(self._file)
            raw = pixel_array(self._file, index=0, decoding_plugin=plugin)
            if self._kind == "PALETTE COLOR":
                values = apply_color_lut(raw, self._file)[..., :3]
            else:
                raw = raw.astype(self._raw_type, copy=False)
                if self._padding:
                    padded = (raw >= min(self._padding)) & (raw <= max(self._padding))
                    raw = np.where(padded, raw.dtype.type(self._padding[0]), raw)
                values = self._mapped(raw)
            shape = (*self.size[::-1], self.stored.channels)
            return as_native(values).astype(self.stored.dtype, copy=False).reshape(shape)

    def _mapped(self, raw: np.ndarray) -> np.ndarray:
        """Stored numbers to the scanner's units, with the highest as white."""
        from pydicom.pixels import apply_modality_lut

        values, bits = raw, self._file.get("BitsStored", 0)
        if self._file.get("ModalityLUTSequence"):
            values = apply_modality_lut(raw, self._file)
            bits = self._file.ModalityLUTSequence[0].LUTDescriptor[2]
        elif self._rescale:
            slope, intercept = self._rescale
            # Inverted first, so that the values span the same range either way.
            values = inverted(raw, bits) if self._kind == "MONOCHROME1" else raw
            exact = np.result_type(raw.dtype, np.float32)
            return (values.astype(np.float64) * slope + intercept).astype(exact)
        return inverted(values, bits) if self._kind == "MONOCHROME1" else values


def _raw_type(file: Any) -> np.dtype:
    for name, dtype in _FLOATS.items():
        if name in file:
            return np.dtype(dtype)
    return np.dtype(f"{'i' if file.PixelRepresentation else 'u'}{max(1, file.BitsAllocated // 8)}")


def _rescale(file: Any) -> tuple[float, float] | None:
    places = [file]
    # Enhanced files keep it with the frame.
    for name in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in file.get(name) or []:
            places += group.get("PixelValueTransformationSequence") or []
    slope, intercept = (places[-1].get(it) for it in ("RescaleSlope", "RescaleIntercept"))
    rescale = (float(slope or 1), float(intercept or 0))
    return None if rescale == (1, 0) else rescale


def _padding(file: Any, dtype: np.dtype) -> list[int] | None:
    """The padding value, and the other end of its range if it has one."""
    ends = [file.get("PixelPaddingValue"), file.get("PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    # Writers give a signed value as unsigned, and the other way round.
    return np.array([it for it in ends if it is not None]).astype(dtype).tolist()


def _plugin(file: Any) -> str:
    """One decoder for each compression, so that the pixels do not depend on what is installed."""
    from pydicom import uid
    from pydicom.encaps import get_frame
    from pydicom.pixels import get_decoder

    syntax = file.file_meta.TransferSyntaxUID
    if not syntax.is_compressed:
        return ""
    if syntax == uid.RLELossless:
        return "pydicom"
    if syntax == uid.JPEGBaseline8Bit:
        return "pillow"
    if "pylibjpeg" in get_decoder(syntax).available_plugins:
        if syntax in uid.JPEG2000TransferSyntaxes:
            jpeg2000.header(get_frame(file.PixelData, 0, number_of_frames=1))  # Checks its size.
        return "pylibjpeg"
    if syntax in uid.JPEG2000TransferSyntaxes:
        raise missing_extra("Reading DICOM images in JPEG 2000", "dicom")
    raise UserError(
        "Reading DICOM images in lossless JPEG, 12-bit JPEG or JPEG-LS needs a decoder that is "
        "under the GPL, and so in no extra: pip install pylibjpeg pylibjpeg-libjpeg"
    )


def _check_inflated_size(content: bytes) -> None:
    """pydicom inflates such a file whole, before it reads any of it."""
    start = _FILE_HEADER + int.from_bytes(content[_FILE_HEADER - 4 : _FILE_HEADER], "little")
    if _DEFLATED in content[:start]:
        inflater, rest, size = zlib.decompressobj(-zlib.MAX_WBITS), content[start:], 0
        while rest and not inflater.eof:
            size += len(inflater.decompress(rest, 2**24))
            rest = inflater.unconsumed_tail
            check_size(size)


@contextmanager
def _discreetly(reason: str) -> Iterator[None]:
    """pydicom quotes the header in its errors, warnings and log records."""
    logger = logging.getLogger("pydicom")
    with _silence, warnings.catch_warnings(action="ignore"), faults_as_bad_image(reason):
        level = logger.level
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            logger.setLevel(level)
