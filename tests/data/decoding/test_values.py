"""Formats other than TIFF and DICOM, and arrays that are handed over."""

import io
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from dist_ssl.data.decoding.given import open_given
from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.errors import UserError
from tests.data.decoding.files import assert_holds, noise, npy
from tests.rigs.files import encode, picture


@pytest.mark.parametrize(
    ("mode", "kind", "channels"),
    [
        ("RGB", "JPEG", 3),
        ("L", "JPEG", 1),
        ("CMYK", "JPEG", 3),
        ("L", "PNG", 1),
        ("P", "PNG", 3),
        ("RGBA", "WEBP", 3),
        ("RGB", "PPM", 3),
        ("1", "PPM", 1),
    ],
)
def test_photos_are_plain(mode, kind, channels):
    content = encode(picture(0, (48, 32)).convert(mode), kind)
    assert_holds(content, Photo(content).array()[..., :channels], True, maybe_alpha=False)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_png(channels, dtype):
    values = noise(channels, dtype)
    content = bytes(imagecodecs.png_encode(values))
    assert_holds(content, values, dtype == "u1", maybe_alpha=channels in (2, 4))


@pytest.mark.parametrize("most", [4095, 65535])
@pytest.mark.parametrize(("magic", "channels"), [(2, 1), (3, 3), (5, 1), (6, 3)])
def test_deep_ppm(magic, channels, most):
    values = noise(channels) & most
    body = values.astype(">u2").tobytes() if magic > 3 else " ".join(map(str, values.flat)).encode()
    content = f"P{magic}\n# a comment\n40 24\n{most}\n".encode() + body
    assert_holds(content, values)
    assert np.abs(Photo(content).array() - values / most * 255).max() < 1
    with pytest.raises(BadImage):
        Photo(content[:-20]).values()


@pytest.mark.parametrize("container", ["jp2", "j2k"])
@pytest.mark.parametrize(("channels", "dtype"), [(1, "i2"), (3, "u2"), (3, "u1"), (6, "u2")])
def test_jpeg_2000(channels, dtype, container, monkeypatch):
    values = noise(channels, dtype)
    content = bytes(imagecodecs.jpeg2k_encode(values, codecformat=container, planar=False))
    assert_holds(content, values, dtype == "u1")
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(UserError, match="'codecs' extra"):
        Photo(content).values()


@pytest.mark.parametrize(
    ("channels", "size"), [(1, (9, 7)), (3, (9, 7)), (13, (40, 24)), (200, (8, 8))]
)
def test_npy(channels, size):
    values = noise(channels, "f4", size)
    for array in (values, values.transpose(2, 0, 1), np.asfortranarray(values, ">f4")):
        assert_holds(npy(array), values)
    assert_holds(npy(values[..., 0]), values[..., :1])


def huge_npy():
    header = {"descr": "<f8", "fortran_order": False, "shape": (9000, 9000, 13)}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), header)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (npy(np.full((2, 2), print)), "object, not integers or floats"),
        (npy(np.zeros(512)), r"shape is \(512,\)"),
        (npy(np.zeros((20, 30, 40), "u1")), "first or last"),
        (npy(noise(3))[:-1], "truncated"),
        (npy(noise(3))[:30], "header is damaged"),
        (huge_npy(), "2 GB"),
    ],
    ids=range(6),
)
def test_bad_npy(content, words):
    with pytest.raises(BadImage, match=words):
        Photo(content)


def test_images_that_are_handed_over():
    for values in (noise(6), noise(3, "f8"), noise(4, "u1"), noise(3, "u1", (3, 1))):
        assert np.array_equal(open_given(values, "it").values(), values)
    for values in (noise(1), noise(1, "f4"), noise(1, "i4")):
        assert_holds(Image.fromarray(values[..., 0]), values)
    grey = noise(1, "u1")
    assert np.array_equal(open_given(grey[..., 0], "it").array(), grey.repeat(3, axis=2))
    for array, words in [
        (np.zeros((6, 32, 32)), "channels last"),
        (np.zeros((8, 8, 513)), "limit is 512"),
        (np.zeros((8, 8), complex), "complex128"),
    ]:
        with pytest.raises(UserError, match=words):
            open_given(array, "it")
