"""One scene gives one model input, however its files were written, or the run is refused."""

from functools import cache, partial

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid

from dist_ssl.data.decoding.packing import packed
from dist_ssl.errors import UserError
from tests.data.decoding.files import bands_tiff, dicom, gdal_scale, npy, tiff
from tests.rigs.files import encode, picture
from tests.rigs.pixels import model_inputs

COUNT = 4
# In 0 to 1, in levels that 8 bits hold exactly.
SCENES = np.array([picture(seed, (32, 32)) for seed in range(COUNT)]) / 255


def levels(scene, bits):
    return np.rint(scene * (2**bits - 1)).astype("u1" if bits <= 8 else "u2")


def flat(values):
    return values[..., 0] if values.shape[2] == 1 else values


def with_pillow(kind, scene, **options):
    return encode(Image.fromarray(flat(levels(scene, 8))), kind, **options)


def as_png(bits, opaque, scene):
    values = np.dstack([scene, np.ones(scene.shape[:2])]) if opaque else scene
    return bytes(imagecodecs.png_encode(levels(values, bits)))


def as_ppm(bits, scene):
    header = f"P{5 if scene.shape[2] == 1 else 6} 32 32 {2**bits - 1}\n".encode()
    return header + levels(scene, bits).astype(">u2" if bits > 8 else "u1").tobytes()


def as_jp2(bits, container, scene):
    values = flat(levels(scene, bits))
    return bytes(imagecodecs.jpeg2k_encode(values, 0, codecformat=container, bitspersample=bits))


def as_tiff(bits, scene, planar=False, **options):
    values = levels(scene, bits) if bits else scene.astype("f4")
    if options.get("compression") == "webp":
        values, options["compressionargs"] = values.repeat(3 // values.shape[2], 2), {"level": -1}
    if values.shape[2] == 1:
        return tiff(values[..., 0], **options)
    values = values.transpose(2, 0, 1) if planar else values
    return tiff(values, photometric="rgb", planarconfig=2 if planar else 1, **options)


def as_white_is_zero(bits, scene):
    return bands_tiff(levels(1 - scene, bits), photometric="miniswhite")


def as_turned(scene):
    return as_tiff(16, np.rot90(scene), extratags=[(274, "H", 1, 6, True)])


def as_calibrated(scene):
    tag = gdal_scale(1e-4, -0.1, scene.shape[2])
    return bands_tiff(np.rint(scene * 1e4 + 1e3).astype("u2"), extratags=[tag])


def as_imagej(bits, scene):
    table = np.stack([np.zeros(256), np.arange(256) * 257, np.zeros(256)]).astype("u2")
    return tiff(levels(scene, bits)[..., 0], imagej=True, colormap=table)


def as_dicom(bits, inverted, syntax, scene, stored=None, **fields):
    kind = "RGB" if scene.shape[2] == 3 else "MONOCHROME1" if inverted else "MONOCHROME2"
    values = flat(levels(1 - scene if inverted else scene, bits))
    if stored:
        fields |= {"WindowCenter": 2 ** (bits - 1), "WindowWidth": 2**bits}
    return dicom(values, kind, stored or bits, syntax, Modality="DX", **fields)


TIFF_LAYOUTS = [{"planar": True}, {"tile": (16, 16)}, {"bigtiff": True}, {"byteorder": ">"}]
COMPRESSIONS = ["lzw", "zlib", "zstd", "packbits", "lzma", "png", "lerc", "jpeg2000", "jpegxl"]
SYNTAXES = [None, uid.RLELossless, uid.JPEG2000Lossless, uid.JPEGLSLossless, uid.JPEGLosslessSV1]
OF_ANY_SCENE = [
    *(partial(with_pillow, kind) for kind in ("PNG", "BMP", "PPM", "TIFF")),
    partial(with_pillow, "WEBP", lossless=True),
    partial(with_pillow, "JPEG", quality=100, subsampling=0),
    partial(with_pillow, "AVIF", quality=100, subsampling="4:4:4", speed=10),
    *(partial(as_png, bits, opaque) for bits in (8, 16) for opaque in (False, True)),
    *(partial(as_ppm, bits) for bits in (7, 10, 12, 16)),
    *(partial(as_jp2, bits, kind) for bits in (7, 8, 12, 16) for kind in ("jp2", "j2k")),
    *(partial(as_tiff, bits, **layout) for bits in (8, 16, 0) for layout in TIFF_LAYOUTS),
    *(partial(as_tiff, bits, compression=name) for bits in (8, 16) for name in COMPRESSIONS),
    partial(as_tiff, 8, compression="webp"),
    as_turned,
    as_calibrated,
    lambda scene: npy(levels(scene, 8)),
    lambda scene: npy(levels(scene, 16).transpose(2, 0, 1)),
    lambda scene: npy(scene),
    *(partial(as_dicom, bits, False, syntax) for bits in (8, 16) for syntax in SYNTAXES),
]
OF_GREY_SCENES = [
    *(partial(as_white_is_zero, bits) for bits in (8, 16)),
    *(partial(as_imagej, bits) for bits in (8, 16)),
    partial(as_tiff, 12, bitspersample=12),
    partial(as_tiff, 12, ome=True, metadata={"SignificantBits": 12}),
    partial(as_dicom, 12, False, uid.JPEGExtended12Bit),
    *(partial(as_dicom, bits, True, syntax) for bits in (8, 12, 16) for syntax in SYNTAXES[:2]),
    *(partial(as_dicom, 12, inverted, None, stored=16) for inverted in (False, True)),
    partial(as_dicom, 14, False, None, RescaleSlope=2, RescaleIntercept=-100),
    lambda scene: as_dicom(12, False, None, 1 - scene, PresentationLUTShape="INVERSE"),
]
WRITERS = {1: OF_ANY_SCENE + OF_GREY_SCENES, 3: OF_ANY_SCENE}
FORMS = [(channels, number) for channels in WRITERS for number in range(len(WRITERS[channels]))]


@cache
def files_of(channels, number, max_side):
    contents = [WRITERS[channels][number](scene[..., :channels]) for scene in SCENES]
    return [packed(content, max_side)[1] for content in contents] if max_side else contents


def assert_alike(first, second):
    assert np.abs(first - second).mean() < 0.06


def standardised(inputs):
    """Photos and sensor images differ by design in their normalisation."""
    return (inputs - inputs.mean((0, 2, 3), keepdims=True)) / inputs.std((0, 2, 3), keepdims=True)


@pytest.mark.parametrize("max_side", [None, 24])
def test_each_form_alone_gives_the_scene(max_side):
    expected = {writer: standardised(model_inputs(files_of(writer, 0, None))) for writer in WRITERS}
    for channels, number in FORMS:
        inputs = standardised(model_inputs(files_of(channels, number, max_side)))
        assert np.abs(inputs - expected[channels]).mean() < 0.06, WRITERS[channels][number]


@settings(max_examples=120)
@given(st.sampled_from(FORMS), st.integers(0, 1000), *[st.sampled_from([None, 24])] * 2)
def test_two_forms_in_one_run_give_the_same_input_or_are_refused(form, other, side, other_side):
    channels = form[0]
    files = files_of(*form, side) + files_of(channels, other % len(WRITERS[channels]), other_side)
    try:
        inputs = model_inputs(files)
    except UserError as refusal:
        assert "data." in str(refusal)
    else:
        assert_alike(inputs[:COUNT], inputs[COUNT:])


def test_x_rays_of_every_depth_and_polarity_mix():
    forms = [
        partial(as_dicom, 16, False, None),
        partial(as_dicom, 12, False, None),
        partial(as_dicom, 12, True, None),
        partial(as_dicom, 12, False, None, stored=16),
        partial(as_dicom, 12, True, None, stored=16),
        partial(as_dicom, 8, True, None),
        partial(as_ppm, 10),
    ]
    files = [write(scene[..., :1]) for write in forms for scene in SCENES]
    for contents in (files, [packed(content, 24)[1] for content in files]):
        first, *others = np.split(model_inputs(contents), len(forms))
        assert first.std() > 0.8
        for other in others:
            assert_alike(first, other)


def test_x_rays_whose_headers_say_too_little_are_refused_until_each_is_scaled_by_itself():
    twelve = levels(SCENES[..., 0], 12)
    usual = [dicom(values, bits=16, Modality="DX") for values in twelve]
    inverted = [dicom(4095 - values, "MONOCHROME1", 16, Modality="DX") for values in twelve]
    narrower = [dicom(values, bits=12, Modality="DX") for values in twelve]
    for others, words in ((inverted, "are flat"), (narrower, "different depths")):
        with pytest.raises(UserError, match=f"{words}.*data.value_range=per_file"):
            model_inputs(usual + others)
        inputs = model_inputs(usual + others, {"data.value_range": "per_file"})
        assert_alike(inputs[:COUNT], inputs[COUNT:])


def test_the_depth_and_window_of_a_scan_do_not_change_its_units():
    twelve = levels(SCENES[..., 0], 12)
    files = [dicom(values, bits=12, Modality="MR") for values in twelve]
    files += [
        dicom(values, bits=16, Modality="MR", WindowCenter=9, WindowWidth=99) for values in twelve
    ]
    inputs = model_inputs(files)
    assert np.array_equal(inputs[:COUNT], inputs[COUNT:])
