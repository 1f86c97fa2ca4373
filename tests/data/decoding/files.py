"""Sensor images of each format, as bytes."""

import io

import imagecodecs
import numpy as np
import pydicom
import tifffile
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate

from dist_ssl.data.decoding.images import Photo

PATIENT = "Quixote"
_ENCODERS = {
    pydicom.uid.JPEGLSLossless: lambda array, _: imagecodecs.jpegls_encode(_unsigned(array)),
    pydicom.uid.JPEGLosslessSV1: lambda array, _: imagecodecs.jpeg8_encode(
        _unsigned(array), lossless=True, bitspersample=8 * array.itemsize
    ),
    pydicom.uid.JPEGExtended12Bit: lambda array, bits: imagecodecs.jpeg8_encode(
        array, 100, bitspersample=bits
    ),
}


def _unsigned(array):
    return np.ascontiguousarray(array).view(f"u{array.itemsize}")


def noise(channels, dtype="u2", size=(40, 24)):
    """`(H, W, C)` values that use every bit of an integer type."""
    generator, shape = np.random.default_rng(channels), (size[1], size[0], channels)
    if np.dtype(dtype).kind == "f":
        return generator.normal(-12, 5, shape).astype(dtype)
    return generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True)


def assert_holds(content, values, plain=False, **stored):
    photo = Photo(content)
    assert photo.stored[:3] == (values.shape[2], values.dtype, plain)
    assert all(getattr(photo.stored, name) == value for name, value in stored.items())
    np.testing.assert_array_equal(photo.values(), values, strict=True)


def tiff(array, no_data=None, **options):
    if no_data is not None:
        options["extratags"] = [(42113, "s", 0, str(no_data), True), *options.get("extratags", [])]
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


def bands_tiff(values, **options):
    layout = {"planarconfig": "contig"} if values.shape[2] > 1 else {}
    array = values if layout else values[..., 0]
    return tiff(array, **{"photometric": "minisblack", "metadata": None, **layout, **options})


def gdal_scale(scale, offset, bands=1):
    """The tag, for `extratags`."""
    items = [
        f'<Item name="{role.upper()}" sample="{band}" role="{role}">{value}</Item>'
        for band in range(bands)
        for role, value in (("offset", offset), ("scale", scale))
    ]
    return (42112, "s", 0, f"<GDALMetadata>{''.join(items)}</GDALMetadata>", True)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def dicom(array, kind="MONOCHROME2", bits=None, syntax=None, **fields):
    file = pydicom.Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID, file.PatientName = pydicom.uid.CTImageStorage, PATIENT
    file.set_pixel_data(array, kind, bits or 8 * array.itemsize)
    for name, value in fields.items():
        if name.startswith("PixelPadding"):
            file.add_new(name, "SS" if value < 0 else "US", value)
        else:
            setattr(file, name, value)
    if syntax in _ENCODERS:
        file.PixelData = encapsulate([bytes(_ENCODERS[syntax](array, file.BitsStored))])
        file["PixelData"].is_undefined_length = True
        file.file_meta.TransferSyntaxUID = syntax
    elif syntax and syntax.is_compressed:
        file.compress(syntax)
    elif syntax:
        file.file_meta.TransferSyntaxUID = syntax
        if not syntax.is_little_endian:
            file.PixelData = array.byteswap().tobytes()
    pydicom.dcmwrite(buffer := io.BytesIO(), file, enforce_file_format=True)
    return buffer.getvalue()
