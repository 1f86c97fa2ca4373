"""What a header says of its values' meaning is honoured."""

import io
import struct

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from pydicom.data import get_testdata_file

from dist_ssl.data.decoding.images import Photo
from tests.data.decoding.files import assert_holds, bands_tiff, dicom, gdal_scale, noise, npy, tiff
from tests.data.views.test_same_pixels import OTHER
from tests.rigs.pixels import checked


def item(**fields):
    dataset = pydicom.Dataset()
    dataset.update(fields)
    return [dataset]


@pytest.mark.parametrize("compression", ["webp", "lerc", "jpeg2000", "jpegxl"])
def test_8_bit_rgb_is_a_photo_in_any_compression(compression, capfd):
    values = noise(3, "u1")
    options = {"compressionargs": {"level": -1}} if compression == "webp" else {}
    content = tiff(values, photometric="rgb", compression=compression, **options)
    assert_holds(content, values, plain=True)
    assert np.array_equal(Photo(content).array(), values) and not capfd.readouterr().err


def test_an_imagej_display_table_is_no_palette():
    values, table = noise(1, "u1"), noise(3, size=(256, 1))[0].T
    assert_holds(tiff(values[..., 0], imagej=True, colormap=table), values, plain=True)
    assert Photo(tiff(values[..., 0], colormap=table)).stored.channels == 3


def test_calibrations_give_physical_values():
    values = noise(2) >> 4
    expected = (values * 0.5 - 10).astype("f4")
    values[0, 0], expected[0, 0] = 9999, np.nan
    assert_holds(bands_tiff(values, no_data=9999, extratags=[gdal_scale(0.5, -10, 2)]), expected)
    assert_holds(bands_tiff(values, extratags=[gdal_scale(1, 0, 2)]), values)
    grey = noise(1)
    signed = tiff(grey[..., 0], imagej=True, metadata={"cf": 0, "c0": -32768.0, "c1": 1.0})
    assert_holds(signed, grey.astype("f4") - 32768)
    mapping = item(RealWorldValueSlope=0.5, RealWorldValueIntercept=0.0)
    for fields in ({"DoseGridScaling": 0.5}, {"RealWorldValueMappingSequence": mapping}):
        assert_holds(dicom(grey[..., 0], **fields), grey.astype("f4") / 2, span=None)


def test_a_mask_page_marks_no_data():
    values, mask = noise(1, "i2").clip(-999), np.ones((24, 40), bool)
    mask[:5] = False
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(values[..., 0], metadata=None)
        writer.write(mask, photometric="mask", subfiletype=4, metadata=None)
    values[:5] = -32768
    assert_holds(file.getvalue(), values, no_data=-32768)


def test_a_rounded_no_data_tag_matches():
    values = noise(1, "f4")
    values[0] = np.finfo("f4").min
    photo = Photo(bands_tiff(values, no_data="-3.40282e+38"))
    assert (photo.values() == photo.stored.no_data).sum() == 40


def test_black_and_white_of_a_dicom_picture():
    def span(kind="MONOCHROME2", **fields):
        return Photo(dicom(noise(1)[..., 0] >> 4, kind, 12, **fields)).stored.span

    window = {"WindowCenter": [1000, 5], "WindowWidth": [400, 9]}
    assert span() == span(WindowCenter=1, WindowWidth=0) == (0, 4095)
    assert span(**window) == (800, 1199) and span("MONOCHROME1", **window) == (2896, 3295)
    assert span(SharedFunctionalGroupsSequence=item(FrameVOILUTSequence=item(**window)))[0] == 800
    table = item()
    table[0].add_new("LUTDescriptor", "US", [1024, 100, 16])
    assert span(VOILUTSequence=table) == (100, 1123)
    assert span(Modality="CT", **window) is None


def test_the_padding_of_dicom_floats():
    file = pydicom.dcmread(io.BytesIO(dicom(np.zeros((24, 40), "u2"))))
    del file.PixelData, file.BitsStored, file.HighBit, file.PixelRepresentation
    values = noise(1, "f4")
    file.BitsAllocated, file.FloatPixelData, file.FloatPixelPaddingValue = 32, values.tobytes(), -1
    file.save_as(buffer := io.BytesIO())
    assert_holds(buffer.getvalue(), values, no_data=-1)


def test_a_palette_image_and_an_rgb_one_are_both_photos():
    files = [get_testdata_file(f"examples_{name}.dcm") for name in ("palette", "rgb_color")]
    for settings in ({}, {"data.as_photos": True}):
        preprocess = checked(files, settings)
        assert preprocess.spec.pixels.photos and all(preprocess(file).std() > 0.2 for file in files)


def test_as_photos_leaves_no_grey_or_rgb_image_out():
    ramp = np.linspace(0, 1, 24 * 40).reshape(24, 40)
    twelve = np.rint(ramp * 4095).astype("u2")
    for content in (npy(ramp), npy(ramp * 9 - 4), dicom(twelve, bits=12), tiff(ramp - 2)):
        assert np.abs(Photo(content).array()[..., 0] - 255 * ramp).max() < 0.6


def jp2(values, *boxes):
    """A file whose header has these boxes after the first."""

    def box(name, body):
        return struct.pack(">I", 8 + len(body)) + name + body

    height, width, channels = values.shape
    size = box(b"ihdr", struct.pack(">IIHBBBB", height, width, channels, 7, 7, 0, 0))
    stream = imagecodecs.jpeg2k_encode(values.squeeze(), 0, codecformat="j2k", mct=False)
    start = box(b"jP  ", b"\r\n\x87\n") + box(b"ftyp", b"jp2 \0\0\0\0jp2 ")
    header = box(b"jp2h", size + b"".join(box(*parts) for parts in boxes))
    return start + header + box(b"jp2c", bytes(stream))


def test_the_palette_transparency_and_colour_space_of_jpeg_2000():
    srgb, sycc = ((b"colr", b"\1\0\0" + struct.pack(">I", number)) for number in (16, 18))
    colours, indices = noise(3, "u1", (256, 1))[0], noise(1, "u1")
    palette = (b"pclr", struct.pack(">HB3B", 256, 3, 7, 7, 7) + colours.tobytes())
    columns = (b"cmap", b"".join(struct.pack(">HBB", 0, 1, number) for number in range(3)))
    assert_holds(jp2(indices, srgb, palette, columns), colours[indices[..., 0]], plain=True)
    clear = noise(4, "u1") * np.array([1, 1, 1, 0], "u1")
    roles = (b"cdef", struct.pack(">13H", 4, 0, 0, 1, 1, 0, 2, 2, 0, 3, 3, 1, 0))
    assert (Photo(jp2(clear, srgb, roles)).array() == 255).all()
    grey = np.full((8, 8, 3), (60, 128, 128), "u1")
    assert (Photo(jp2(grey, sycc)).array() == 60).all()


def test_colour_profiles_of_dicom_and_jpeg_2000_are_applied():
    red, profile = np.full((8, 8, 3), (200, 0, 0), "u1"), OTHER
    for content in (
        dicom(red, "RGB", ICCProfile=profile),
        jp2(red, (b"colr", b"\2\0\0" + profile)),
    ):
        assert Photo(content).array()[0, 0].argmax() == 1
