import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dist_ssl.data.decoding.images import BadImage, Photo
from dist_ssl.data.decoding.packing import packed
from tests.data.decoding.files import assert_holds, bands_tiff, dicom, noise, npy, tiff
from tests.rigs.files import encode, picture

FILES = [
    ("tiff", bands_tiff(noise(6))),
    ("tiff", bands_tiff(noise(2, "f8"))),
    ("tiff", bands_tiff(noise(4, "u1"))),
    ("tiff", bands_tiff(noise(3, "u1"), photometric="rgb", no_data=0)),
    ("tiff", tiff(noise(4), photometric="rgb")),
    ("tiff", tiff(noise(4, "u1"), photometric="rgb")),
    ("png", bytes(imagecodecs.png_encode(noise(2)))),
    ("png", bytes(imagecodecs.png_encode(noise(3)))),
    ("png", bytes(imagecodecs.png_encode(noise(4, "u1")))),
    ("npy", npy(noise(13, "i2"))),
    ("dcm", dicom(noise(1, "i2")[..., 0], RescaleIntercept=-1024, PixelPaddingValue=-2000)),
    ("dcm", dicom(noise(1, "u1")[..., 0])),
]


@pytest.mark.parametrize(("extension", "content"), FILES, ids=range(len(FILES)))
def test_no_band_or_bit_is_lost(extension, content):
    assert packed(content, None) == packed(content, 40) == (extension, content)
    shrunk = Photo(packed(content, 20)[1])
    assert shrunk.stored == Photo(content).stored and shrunk.values().shape[:2] == (12, 20)
    with pytest.raises(BadImage):
        packed(content[:-200], None)


@pytest.mark.parametrize(("kind", "extension"), [("JPEG", "jpg"), ("PNG", "png"), ("TIFF", "png")])
def test_photos_shrink_with_lanczos(kind, extension):
    content = encode(picture(0, (48, 32)), kind)
    small = Photo(content).pixels().resize((30, 20), Image.Resampling.LANCZOS)
    expected = encode(small, "JPEG" if extension == "jpg" else "PNG", quality=95)
    assert packed(content, 30) == (extension, expected)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(2, 30), st.integers(1, 30), st.data())
def test_shrinking_takes_means_over_areas(width, height, data):
    values = noise(2, "f8", (width, height)) + 1e9  # too fine for float32
    shrunk = Photo(packed(bands_tiff(values), data.draw(st.integers(1, width - 1)))[1]).values()
    down, across = shrunk.shape[:2]
    fine = values.repeat(down, 0).repeat(across, 1).reshape(down, height, across, width, 2)
    np.testing.assert_allclose(shrunk, fine.mean((1, 3)), rtol=1e-13)


@pytest.mark.parametrize(
    ("dtype", "gap", "no_data"),
    [("i2", -9999, -9999), ("u1", 0, 0), ("f4", np.nan, None), ("f4", np.inf, None)],
)
def test_missing_values_do_not_bleed(dtype, gap, no_data):
    values, expected = np.full((24, 40, 2), 77, dtype), np.full((6, 10, 2), 77, dtype)
    values[:, :11, 0] = values[9, 30] = gap
    expected[:, :3, 0] = np.nan if no_data is None else gap
    assert_holds(packed(bands_tiff(values, no_data=no_data), 10)[1], expected, no_data=no_data)


@pytest.mark.parametrize(("dtype", "no_data"), [("i2", 0), ("f4", -9999)])
def test_a_mean_never_becomes_the_no_data_value(dtype, no_data):
    values = np.array([[[no_data - 1], [no_data + 1]]], dtype)
    mean = Photo(packed(bands_tiff(values, no_data=no_data), 1)[1]).values().item()
    assert 0 < abs(mean - no_data) <= 1


def test_hidden_colours_do_not_tint_an_edge():
    values = np.full((8, 8, 4), 255, np.uint8)
    values[:, :3] = 0
    assert (Photo(packed(encode(Image.fromarray(values)), 4)[1]).array() == 255).all()
