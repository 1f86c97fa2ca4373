import logging
import sys
import traceback
import warnings

import numpy as np
import pytest
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder

from dist_ssl.data.decoding import limits
from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.data.decoding.packing import packed
from dist_ssl.errors import UserError
from tests.data.decoding.files import PATIENT, assert_holds, dicom, noise

SLICE = noise(1, "i2", (48, 40)) >> 4


@pytest.mark.parametrize(
    "syntax",
    [
        None,
        uid.ImplicitVRLittleEndian,
        uid.ExplicitVRBigEndian,
        uid.DeflatedExplicitVRLittleEndian,
        uid.RLELossless,
        uid.JPEG2000Lossless,
        uid.JPEGLSLossless,
        uid.JPEGLosslessSV1,
    ],
)
def test_every_encoding_gives_the_same_values(syntax):
    assert_holds(dicom(SLICE[..., 0], syntax=syntax), SLICE, no_data=None)


def test_12_bit_and_colour_jpeg():
    grey, colour = noise(1) >> 4, noise(3, "u1")
    lossy = Photo(dicom(grey[..., 0], bits=12, syntax=uid.JPEGExtended12Bit)).values()
    assert lossy.dtype == "u2" and np.abs(lossy.astype(int) - grey).max() <= 2
    for syntax in (uid.JPEGLSLossless, uid.JPEGLosslessSV1):
        assert_holds(dicom(colour, "RGB", syntax=syntax), colour, plain=True)


def test_rescale_and_padding():
    raw = SLICE.clip(-1000)
    raw[0, :3, 0] = [-2000, -1995, -1990]
    padding = {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -1990}
    content = dicom(raw[..., 0], RescaleSlope=0.5, RescaleIntercept=-1024, **padding)
    raw[0, :3] = -2000
    assert_holds(content, (raw * 0.5 - 1024).astype("f4"), no_data=-2024)


def test_monochrome1_is_inverted():
    raw = noise(1) >> 4
    content = dicom(raw[..., 0], "MONOCHROME1", 12, PixelPaddingValue=0)
    assert_holds(content, 4095 - raw, no_data=4095)
    content = dicom(raw[..., 0], "MONOCHROME1", 12, RescaleSlope=2, RescaleIntercept=0)
    assert_holds(content, 2 * (4095 - raw).astype("f4"))


def test_colour():
    assert np.array_equal(Photo(dicom(noise(3, "u1"), "RGB")).array(), noise(3, "u1"))
    colours, indices, tables = noise(3, size=(256, 1))[0], noise(1, "u1")[..., 0], {}
    for name, table in zip(("Red", "Green", "Blue"), colours.T, strict=True):
        tables[f"{name}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        tables[f"{name}PaletteColorLookupTableData"] = table.tobytes()
    content = dicom(indices, "PALETTE COLOR", **tables)
    assert_holds(content, (colours[indices] >> 8).astype("u1"), plain=True)


def test_bad_files(monkeypatch):
    with pytest.raises(BadImage, match="several frames"):
        Photo(dicom(np.zeros((2, 8, 8), "u2")))
    with pytest.raises(BadImage, match="limits"):
        Photo(dicom(SLICE[..., 0], Rows=60000, Columns=60000))
    with pytest.raises(BadImage, match="pixels are damaged"):
        Photo(dicom(SLICE[..., 0])[:-9]).values()
    monkeypatch.setattr(limits, "MOST_BYTES", 10000)
    with pytest.raises(BadImage, match="256 MB"):
        Photo(dicom(np.zeros((99, 99), "u2"), syntax=uid.DeflatedExplicitVRLittleEndian))


def test_a_missing_decoder_is_not_a_bad_image(monkeypatch):
    content = dicom(SLICE[..., 0], syntax=uid.JPEG2000Lossless)
    lossless_jpeg = content.replace(uid.JPEG2000Lossless.encode(), uid.JPEGLosslessSV1.encode())
    monkeypatch.setattr(Decoder, "available_plugins", ("pillow",))
    with pytest.raises(UserError, match="'dicom' extra"):
        Photo(content).values()
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(UserError, match="'dicom' extra"):
        Photo(lossless_jpeg).values()
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UserError, match="'dicom' extra"):
        Photo(content)


def test_no_header_field_gets_out(caplog, capfd):
    whole = dicom(SLICE[..., 0], RescaleSlope="1.00001", SpecificCharacterSet="ISO_IR 100")
    fields = (b"MONOCHROME2", b"1.00001", b"ISO_IR 100", uid.ExplicitVRLittleEndian.encode())
    caplog.set_level(logging.DEBUG, "pydicom")
    said = []
    with warnings.catch_warnings(record=True, action="always") as warned:
        for field in fields:
            try:
                Photo(whole.replace(field, PATIENT.encode().ljust(len(field)))).values()
            except BadImage as error:
                said += traceback.format_exception(error)
    assert said and PATIENT not in "".join([*said, *capfd.readouterr()])
    assert not warned and not caplog.records
    assert logging.getLogger("pydicom").level == logging.DEBUG
    assert PATIENT.encode() in whole and PATIENT.encode() not in packed(whole, 16)[1]
