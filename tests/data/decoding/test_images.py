import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from dist_ssl.data.decoding import limits, pictures
from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.errors import UserError
from tests.rigs.files import encode, picture

SCENE = picture(0, (48, 32))


def decode(content):
    return Photo(content).array().astype(int)


def png(width, height, depth, colour_type, row, transparent=b""):
    """Pillow cannot write all of these."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    key = chunk(b"tRNS", transparent) if transparent else b""
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + key
        + chunk(b"IDAT", zlib.compress(b"\0" + row))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("L", "JPEG", {}),
        ("CMYK", "JPEG", {"quality": 95}),
        ("RGB", "JPEG", {"progressive": True, "quality": 95}),
        ("RGB", "WEBP", {"lossless": True}),
        ("RGB", "TIFF", {}),
        ("RGB", "BMP", {}),
        ("P", "GIF", {}),
        ("P", "PNG", {}),
        ("1", "PNG", {}),
        ("RGBA", "PNG", {}),
    ],
)
def test_kinds_of_file(mode, kind, options):
    image = SCENE.convert(mode)
    assert np.abs(decode(encode(image, kind, **options)) - image.convert("RGB")).mean() < 3


def test_deep_images_are_rescaled():
    ramp = np.array([[0, 257 * 100, 65535]], np.uint16)
    for kind in ("PNG", "TIFF"):
        assert decode(encode(Image.fromarray(ramp), kind))[0, :, 0].tolist() == [0, 100, 255]
    floats = Image.fromarray(np.array([[0, 0.2, 1]], np.float32))
    assert decode(encode(floats, "TIFF"))[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    "content",
    [
        png(2, 1, 8, 6, bytes([9, 9, 9, 0, 17, 17, 17, 255])),
        png(2, 1, 8, 4, bytes([9, 0, 17, 255])),
        png(2, 1, 8, 2, bytes([9] * 3 + [17] * 3), struct.pack(">3H", 9, 9, 9)),
        png(2, 1, 16, 2, bytes([9] * 6 + [17] * 6), bytes([9] * 6)),
        png(2, 1, 16, 0, bytes([9, 9, 17, 17]), bytes([9, 9])),
        png(2, 1, 4, 0, bytes([0x51]), bytes([0, 5])),
        encode(Image.fromarray(np.array([[9, 17]], np.uint8)).convert("P"), "GIF", transparency=9),
    ],
    ids=["rgba", "grey-alpha", "key", "key-16", "grey-key-16", "grey-key-4", "palette"],
)
def test_transparency_goes_on_white(content):
    assert decode(content).tolist() == [[[255] * 3, [17] * 3]]


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encode(SCENE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert Photo(content).size == upright.size == ((32, 48) if orientation > 4 else (48, 32))
    assert np.array_equal(decode(content), upright)


def test_heic_with_and_without_the_extra(monkeypatch):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(SCENE).save(buffer, quality=95)
    assert np.abs(decode(buffer.getvalue()) - SCENE).mean() < 4
    pictures._register_heic.cache_clear()
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UserError, match="'heic' extra"):
        decode(buffer.getvalue())


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (b"<html>", "not an image"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),
        (encode(SCENE, "JPEG")[:-120], "truncated"),
        (encode(SCENE)[:-300], "truncated"),
        (png(15000, 15000, 8, 0, b""), "200 megapixels"),
        (png(60000, 60000, 8, 0, b""), "200 megapixels"),
    ],
    ids=range(7),
)
def test_bad_images(content, words):
    with pytest.raises(BadImage, match=words):
        decode(content)


def tiff(width, height, pixels, alpha_kind=None):
    """Uncompressed 8-bit grey, with or without a second sample."""
    tags = {256: width, 257: height, 258: 8, 259: 1, 262: 1, 273: 8, 278: height, 279: len(pixels)}
    tags |= {277: 2, 338: alpha_kind} if alpha_kind else {}
    entries = [struct.pack("<HHII", tag, 4, 1, tags[tag]) for tag in sorted(tags)]
    directory = struct.pack("<H", len(tags)) + b"".join(entries) + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(pixels)) + pixels + directory


def test_grey_tiff_with_associated_alpha():
    content = tiff(3, 1, bytes([0, 0, 17, 255, 40, 102]), alpha_kind=1)
    assert decode(content)[0, :, 0].tolist() == [255, 17, 40 + 255 - 102]


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP"]),
    st.sampled_from([b"", b"II*\0", b"MM\0*\0\0\0\x08", b"II*\0\x08\0\0\0\x01\0\x12\x01"]),
    st.binary(max_size=40),
)
def test_junk_exif_leaves_the_picture(kind, start, junk):
    content = encode(SCENE, kind, exif=b"Exif\0\0" + start + junk)
    clean = decode(encode(SCENE, kind))
    ways = [np.rot90(side, turns) for side in (clean, clean[::-1]) for turns in range(4)]
    # Junk that begins as an orientation may happen to be one.
    assert any(np.array_equal(decode(content), way) for way in ways[: 8 if len(start) > 8 else 1])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *((kind, {}) for kind in ("JPEG", "PNG", "TIFF", "BMP", "WEBP")),
        ("WEBP", {"lossless": True}),
        ("WEBP", {"xmp": b"<x/>"}),
        ("GIF", {"disposal": 2}),
    ],
)
def test_our_limit_holds_whatever_the_programs_is(monkeypatch, kind, options):
    content = encode(SCENE, kind, **options)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert decode(content).shape == (32, 48, 3)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(BadImage, match="200 megapixels"):
        decode(tiff(15000, 15000, b"\0"))
    monkeypatch.setattr(limits, "MOST_PIXELS", 48 * 32)
    decode(content)
    monkeypatch.setattr(limits, "MOST_PIXELS", 48 * 32 - 1)
    with pytest.raises(BadImage, match="megapixels"):
        decode(content)


def test_importing_and_decoding_leave_the_programs_settings():
    program = f"""
import warnings, numpy
from PIL import Image
before = Image.MAX_IMAGE_PIXELS, list(warnings.filters)
from dist_ssl.data.decoding.images import Photo
Photo({encode(SCENE)!r}).array()
assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_a_pillow_image_that_is_handed_in_stays_whole():
    image = Image.open(io.BytesIO(encode(SCENE, "JPEG")))
    assert Photo(image).array(reduction=8).shape == (32, 48, 3) and image.size == (48, 32)
