"""A mask as people save it gives the same classes, or a message."""

import io

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from dist_ssl.config.loading import build_config
from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.data.decoding.images import BadImage, OtherFormat
from dist_ssl.data.decoding.masks import encode_mask, prediction_png, read_mask
from dist_ssl.errors import UserError
from tests.rigs import masked
from tests.rigs.files import encode

MASK = masked.sample(0)[1]
THREE = MaskClasses.of_values([0, 1, 2])
PALETTE = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)
IS_KNOWN = MASK != 255


def saved(write, values, **options):
    write(file := io.BytesIO(), values, **options)
    return file.getvalue()


def tiff(values, **options):
    return saved(tifffile.imwrite, values, **options)


def with_palette(values):
    image = Image.fromarray(values)
    image.putpalette(PALETTE.tobytes())
    return image


def turned_by_exif():
    exif = Image.Exif()
    exif[274] = 6
    return encode(Image.fromarray(np.rot90(MASK)), exif=exif)


GREY = Image.fromarray(MASK)
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
FORMS = {
    "grey": encode(GREY),
    "grey with a clear class": encode(GREY, transparency=0),
    "palette": encode(with_palette(MASK), transparency=0),
    "16-bit": masked.png(MASK.astype(np.uint16)),
    "grey as RGB": encode(GREY.convert("RGB"), icc_profile=PROFILE),
    "grey as RGBA": encode(GREY.convert("RGBA")),
    "EXIF": turned_by_exif(),
    "BMP": encode(with_palette(MASK), "BMP"),
    "LZW": encode(GREY, "TIFF", compression="tiff_lzw"),
    "palette TIFF": encode(with_palette(MASK), "TIFF"),
    "big-endian 16-bit": tiff(MASK.astype(">u2")),
    "int64 with -1": tiff(np.where(IS_KNOWN, MASK.astype(np.int64), -1)),
    "floats with NaN": tiff(np.where(IS_KNOWN, MASK, np.nan)),
    "no-data tag of 0": tiff(MASK.astype(np.int16), extratags=[(42113, "s", 0, "0", True)]),
    "no-data tag": tiff(
        np.where(IS_KNOWN, MASK, np.uint16(9999)), extratags=[(42113, "s", 0, "9999", True)]
    ),
    "planes": tiff(np.stack([MASK] * 3), photometric="rgb", planarconfig="separate"),
    "npy": saved(np.save, MASK[None].astype(np.int64)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_classes_and_survives_packing(form):
    mask = read_mask(FORMS[form])
    np.testing.assert_array_equal(mask.numbered(THREE), MASK)
    np.testing.assert_array_equal(read_mask(encode_mask(mask)[1]).numbered(THREE), MASK)


@pytest.mark.parametrize(
    "content",
    [
        masked.png((MASK == 1) * np.uint8(255)),
        masked.png((MASK == 1) * np.uint16(65535)),
        masked.png(MASK == 1),
        tiff(MASK == 1),
    ],
    ids=["8-bit", "16-bit", "1-bit", "1-bit TIFF"],
)
def test_black_and_white_are_two_classes(content):
    mask = read_mask(content)
    classes = MaskClasses.of_values(mask.values().tolist())
    np.testing.assert_array_equal(numbers := mask.numbered(classes), MASK == 1)
    np.testing.assert_array_equal(read_mask(prediction_png(numbers, classes)).codes, mask.codes)


@pytest.mark.parametrize(
    ("values", "classes"),
    [
        ("0 1 255", "0 1"),
        ("1 4", "0 1 2 3 4"),
        ("0 127 255", "0 127 255"),
        ("0 85 170 255", "0 85 170 255"),
        ("10 20 80 255", "10 20 80"),
    ],
)
def test_which_values_are_classes(values, classes):
    assert MaskClasses.of_values(list(map(int, values.split()))).names == tuple(classes.split())


def test_large_values_are_numbered_in_order():
    mask = read_mask(masked.png(np.where(IS_KNOWN, MASK * np.uint16(300), 65535)))
    classes = MaskClasses.of_values(mask.values().tolist())
    assert classes.names == ("0", "300", "600")
    np.testing.assert_array_equal(mask.numbered(classes), MASK)


def test_the_setting_names_colours_merges_classes_and_leaves_some_out():
    names = {0: "sky", 1: "road", 2: "sky", 255: None}
    setting = {f"#{PALETTE[value].tobytes().hex()}": name for value, name in names.items()}
    classes = MaskClasses.from_json(MaskClasses.of_setting(setting).saved())
    for image in (with_palette(MASK), with_palette(MASK).convert("RGB")):
        numbers = read_mask(encode(image)).numbered(classes)
        assert (numbers[~IS_KNOWN] == 255).all()
        found = np.array(classes.names)[numbers[IS_KNOWN]]
        assert found.tolist() == [names[value] for value in MASK[IS_KNOWN]]
    drawn = read_mask(prediction_png(numbers * IS_KNOWN, classes))
    np.testing.assert_array_equal(drawn.numbered(classes), numbers * IS_KNOWN)


@pytest.mark.parametrize(
    ("content", "error", "words"),
    [
        (encode(GREY, "JPEG"), OtherFormat, "JPEG mask"),
        (masked.png(PALETTE[MASK]), OtherFormat, "has #.* in its mask.*data.mask_classes"),
        (masked.png(MASK + np.uint8(IS_KNOWN)), OtherFormat, "has 3 in its mask"),
        (tiff(MASK / 2), OtherFormat, "not whole numbers"),
        (masked.png(np.dstack([MASK, MASK])), OtherFormat, "transparency"),
        (tiff(np.stack([MASK] * 5)), BadImage, "5 pages"),
        (encode(GREY)[:60], BadImage, "its mask cannot be read"),
        (b"", BadImage, "it is empty"),
    ],
    ids=range(8),
)
def test_what_is_no_mask_of_these_classes(content, error, words):
    with pytest.raises(error, match=words):
        read_mask(content).numbered(THREE)


@pytest.mark.parametrize("setting", [["one"], {"red": "a", 1: "b"}, {128: "a", "#808080": "b"}])
def test_a_bad_setting_is_refused_by_name(setting):
    with pytest.raises(UserError, match=r"data.mask_classes"):
        build_config({}, {"data.mask_classes": setting})
