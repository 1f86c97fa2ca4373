"""DICOM through pydicom. Headers name patients, so no text from one may reach a message."""

import io
import logging
import threading
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import numpy as np

from dist_ssl.data.decoding import dicom_jpeg, jpeg2000
from dist_ssl.data.decoding.limits import BadImage, check_size, check_values, faults_as_bad_image
from dist_ssl.data.decoding.stored import (
    UINT8,
    UINT16,
    Span,
    as_native,
    inverted,
    of_numbers,
    span_of,
)
from dist_ssl.errors import missing_extra

DEFLATED = b"1.2.840.10008.1.2.1.99"
# After the preamble, the prefix and the element that gives the length of the file's own header.
_FILE_HEADER = 144
# Enough to tell the format.
START_BYTES = 134
_FLOATS = {"FloatPixelData": "f4", "DoubleFloatPixelData": "f8"}
# Their values are measurements. A window is one way to look at them, and their depth means nothing.
MEASURING = ("CT", "MR", "PT", "NM", "RTDOSE")
_silence = threading.Lock()


def is_dicom(content: bytes) -> bool:
    return content[128:134] == b"DICM\x02\0"


def read_file(content: bytes) -> Any:
    """Parse a whole file into pydicom's data set."""
    with without_header_text():
        check_inflated_size(content)
        file = with_pydicom(io.BytesIO(content))
        if not any(name in file for name in ("PixelData", *_FLOATS)):
            raise BadImage("it is a DICOM file without an image")
    return file


def with_pydicom(stream: IO[bytes], **options: Any) -> Any:
    try:
        from pydicom import dcmread
    except ImportError:
        raise missing_extra("Reading DICOM images", "dicom") from None
    return dcmread(stream, **options)


def count_frames(file: Any) -> int:
    return int(file.get("NumberOfFrames") or 1)


class Dicom:
    """One image of a data set from `read_file`. `frame` is needed if the file has several."""

    def __init__(self, file: Any, former: bool = False, frame: int | None = None) -> None:
        with without_header_text():
            if frame is None and count_frames(file) > 1:
                raise BadImage("it holds several frames, which only a file of its own may")
            self._file, self._frame = file, (frame := frame or 0)
            self.size = (int(file.Columns), int(file.Rows))
            self._former, self._raw_type = former, _raw_type(file)
            self._has_palette = file.PhotometricInterpretation == "PALETTE COLOR"
            self._is_inverted = file.PhotometricInterpretation == "MONOCHROME1"
            self.profile = None if former else file.get("ICCProfile")
            channels = int(file.SamplesPerPixel)
            is_grey = channels == 1 and not self._has_palette
            self._rescale = _rescale(file, frame) if is_grey else None
            self._padding = _padding(file, self._raw_type, former) if is_grey else None
            if is_grey and not former:
                self._is_inverted |= file.get("PresentationLUTShape") == "INVERSE"
                self._rescale = self._rescale or _real_world(file, frame)
            if self._has_palette:
                is_wide = former and file.RedPaletteColorLookupTableDescriptor[2] > 8
                self.stored = of_numbers(3, UINT16 if is_wide else UINT8)
            else:
                mapped = self._mapped(np.array(self._padding or [0], self._raw_type))
                no_data = mapped[0].item() if self._padding else None
                self.stored = of_numbers(channels, mapped.dtype, no_data)
                self.stored = self.stored._replace(span=None if former else self._span())
            self.stored = self.stored._replace(is_scan=not self.stored.is_photo)
            # Not the usual message, which would quote numbers from the header.
            try:
                check_values(self.size, self.stored.channels, self.stored.dtype)
            except BadImage:
                raise BadImage("it is empty, or past the limits on an image's size") from None

    def values(self) -> np.ndarray:
        from pydicom.pixels import apply_color_lut

        with without_header_text("its DICOM pixels are damaged"):
            raw = _decoded(self._file, self._frame, self._former)
            if self._has_palette:
                values = apply_color_lut(raw, self._file)[..., :3]
                # Some scanners put 8-bit colours into a table of 16.
                if values.dtype != self.stored.dtype and values.max() > 255:
                    values = values >> 8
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
            values = inverted(raw, bits) if self._is_inverted else raw
            exact = np.result_type(raw.dtype, np.float32)
            return (values.astype(np.float64) * slope + intercept).astype(exact)
        return inverted(values, bits) if self._is_inverted else values

    def _span(self) -> Span | None:
        """Black and white among the mapped values: by the window, or else by the depth."""
        file, modality = self._file, self._file.get("Modality")
        if modality in MEASURING or (self._rescale and not modality):
            return None
        slope, intercept = self._rescale or (1, 0)
        bits, dtype = file.get("BitsStored", 0), self._raw_type
        if tables := file.get("ModalityLUTSequence"):
            (slope, intercept), bits, dtype = (1, 0), tables[0].LUTDescriptor[2], UINT16
        window = _window(file, self._frame) if file.SamplesPerPixel == 1 else None
        if window is None:
            depth = span_of(dtype, bits)
            ends = [slope * end + intercept for end in depth or ()]
        elif self._is_inverted:
            # What a value and its inverse add up to.
            total = {"u": 2**bits - 1, "i": -1, "f": 0}[dtype.kind] * slope + 2 * intercept
            ends = [total - end for end in window]
        else:
            ends = list(window)
        return (min(ends), max(ends)) if ends else None


def _raw_type(file: Any) -> np.dtype:
    for name, dtype in _FLOATS.items():
        if name in file:
            return np.dtype(dtype)
    return np.dtype(f"{'i' if file.PixelRepresentation else 'u'}{max(1, file.BitsAllocated // 8)}")


def of_frame(file: Any, frame: int, sequence: str) -> Any:
    """The part of the header with a frame's fields. Enhanced files keep those in `sequence`."""
    shared = file.get("SharedFunctionalGroupsSequence") or []
    own = (file.get("PerFrameFunctionalGroupsSequence") or [])[frame : frame + 1]
    places = [place for group in (*shared, *own) for place in group.get(sequence) or []]
    return places[-1] if places else file


def _rescale(file: Any, frame: int) -> tuple[float, float] | None:
    place = of_frame(file, frame, "PixelValueTransformationSequence")
    return _line(place.get("RescaleSlope"), place.get("RescaleIntercept"))


def _real_world(file: Any, frame: int) -> tuple[float, float] | None:
    """The way to physical units in a file that has no rescale: a dose, or a map of a parameter."""
    name = "RealWorldValueMappingSequence"
    place = of_frame(file, frame, name)
    place = (place.get(name) or [place])[0]
    slope = place.get("RealWorldValueSlope") or file.get("DoseGridScaling")
    return _line(slope, place.get("RealWorldValueIntercept"))


def _line(slope: Any, intercept: Any) -> tuple[float, float] | None:
    """A slope and an intercept, or None if they change nothing."""
    line = (float(slope or 1), float(intercept or 0))
    return None if line == (1, 0) else line


def _window(file: Any, frame: int) -> Span | None:
    """The values that a viewer spreads from black to white, by the first window or table."""
    place = of_frame(file, frame, "FrameVOILUTSequence")
    with suppress(TypeError, ValueError, LookupError):  # Viewers pass over one that is broken.
        centre = float(np.ravel(place.get("WindowCenter"))[0])
        width = float(np.ravel(place.get("WindowWidth"))[0])
        if width > 1 and np.isfinite([centre, width]).all():
            return centre - width / 2, centre + width / 2 - 1
    with suppress(AttributeError, ValueError, LookupError):
        entries, first, _ = place.VOILUTSequence[0].LUTDescriptor
        return first, first + max(2, entries or 2**16) - 1
    return None


def _padding(file: Any, dtype: np.dtype, former: bool) -> list[float] | None:
    """The padding value, and the other end of its range if it has one."""
    kind = "" if former else {"f4": "Float", "f8": "DoubleFloat"}.get(dtype.str[1:], "")
    ends = [file.get(f"{kind}PixelPaddingValue"), file.get(f"{kind}PixelPaddingRangeLimit")]
    if ends[0] is None:
        return None
    # Writers give a signed value as unsigned, and the other way round.
    return np.array([end for end in ends if end is not None]).astype(dtype).tolist()


def _decoded(file: Any, frame: int, former: bool) -> np.ndarray:
    """One decoder for each compression, so that the pixels do not depend on what is installed."""
    from pydicom import uid
    from pydicom.encaps import get_frame
    from pydicom.pixels import get_decoder, pixel_array

    syntax = file.file_meta.TransferSyntaxUID
    plugins = {uid.RLELossless: "pydicom", uid.JPEGBaseline8Bit: "pillow"}
    plugin = plugins.get(syntax, "pylibjpeg") if syntax.is_compressed else ""
    if plugin == "pylibjpeg":
        is_installed = plugin in get_decoder(syntax).available_plugins
        if syntax in uid.JPEG2000TransferSyntaxes:
            if not is_installed:
                raise missing_extra("Reading DICOM images in JPEG 2000", "dicom")
            # Raises if the frame is past the limits.
            jpeg2000.header(get_frame(file.PixelData, frame, number_of_frames=count_frames(file)))
        elif not (former and is_installed):  # Decoders of lossy JPEG round in their own ways.
            return dicom_jpeg.pixel_array(file, frame)
    return pixel_array(file, index=frame, decoding_plugin=plugin)


def check_inflated_size(content: bytes) -> None:
    """pydicom inflates such a file whole, before it reads any of it."""
    start = _FILE_HEADER + int.from_bytes(content[_FILE_HEADER - 4 : _FILE_HEADER], "little")
    if DEFLATED in content[:start]:
        inflater, rest, size = zlib.decompressobj(-zlib.MAX_WBITS), content[start:], 0
        while rest and not inflater.eof:
            size += len(inflater.decompress(rest, 2**24))
            rest = inflater.unconsumed_tail
            check_size(size)


@contextmanager
def without_header_text(reason: str = "its DICOM header is damaged") -> Iterator[None]:
    """Silence pydicom, which quotes the header. Its errors become a BadImage with `reason`."""
    logger = logging.getLogger("pydicom")
    with _silence, warnings.catch_warnings(action="ignore"), faults_as_bad_image(reason):
        level = logger.level
        logger.setLevel(logging.CRITICAL + 1)
        try:
            yield
        finally:
            logger.setLevel(level)
