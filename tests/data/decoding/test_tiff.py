import io
import struct
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dist_ssl.data.decoding.bands import is_transparency
from dist_ssl.data.decoding.images import BadImage, OtherFormat, Photo
from tests.data.decoding.files import assert_holds, bands_tiff, noise, tiff
from tests.rigs.files import encode, picture


def pages(*arrays, **options):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for array in arrays:
            writer.write(array, **options)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 2, 3, 4, 5, 6, 13, 256]),
    st.sampled_from(["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    st.booleans(),
    st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "zstd", "packbits"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "bigtiff": st.booleans(),
            "byteorder": st.sampled_from("<>"),
            "metadata": st.sampled_from([None, {}]),
        }
    ),
)
def test_every_layout_gives_the_values(channels, dtype, planar, options):
    values = noise(channels, dtype)
    options["photometric"] = "rgb" if channels == 3 else "minisblack"
    if planar and channels > 1:
        content = tiff(values.transpose(2, 0, 1), planarconfig="separate", **options)
    else:
        content = bands_tiff(values, **options)
    plain = Photo(content).stored.is_photo
    assert not plain or (dtype == "u1" and channels in (1, 3))
    assert_holds(content, values, plain, no_data=None, maybe_alpha=False)
    assert Photo(content).size == (40, 24)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGB", "CMYK", "YCbCr", "RGBA", "LA"])
@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_plain_files_look_the_same_whatever_is_asked_first(mode, compression):
    if (mode, compression) == ("YCbCr", "raw"):
        compression = "jpeg"
    content = encode(picture(0, (48, 32)).convert(mode), "TIFF", compression=compression)
    photo = Photo(content)
    assert photo.stored.is_photo and photo.stored.maybe_alpha == mode.endswith("A")
    assert photo.values().shape == (32, 48, photo.stored.channels) and photo.size == (48, 32)
    assert np.array_equal(photo.array(), Photo(content).array())


def test_deep_files_as_a_viewer_shows_them():
    values = noise(3)
    photo = Photo(tiff(values, photometric="rgb"))
    assert not photo.stored.is_photo and np.abs(photo.array() - values / 257).max() < 0.51
    with pytest.raises(OtherFormat, match="6 channels, which no viewer shows"):
        Photo(bands_tiff(noise(6, "f4"))).array()


def test_white_as_zero_is_inverted_with_its_no_data_value():
    values = noise(1) >> 4
    assert_holds(bands_tiff(values, photometric="miniswhite", no_data=0), ~values, no_data=65535)


def test_a_palette_that_pillow_cannot_decode():
    colours, indices = noise(3, size=(256, 1))[0], noise(1, "u1")[..., 0]
    content = tiff(indices, photometric="palette", colormap=colours.T, compression="png")
    assert_holds(content, np.rint(colours[indices] / 257).astype("u1"), plain=True)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [
        ("i2", "-9999", -9999),
        ("u2", "0.0", 0),
        ("u2", "-9999", None),
        ("f4", "nan", None),
        ("f4", "-3.40282e+38", float(np.float32(-3.40282e38))),
        ("f4", "none", None),
    ],
)
def test_no_data(dtype, text, value, caplog):
    assert_holds(bands_tiff(noise(2, dtype), no_data=text), noise(2, dtype), no_data=value)
    assert not caplog.records


@pytest.mark.parametrize("orientation", range(1, 9))
def test_values_are_turned_as_pixels_are(orientation):
    tags = [(274, "H", 1, orientation, True)]
    viewed = Photo(bands_tiff(noise(1, "u1"), extratags=tags)).array()[..., :1]
    assert_holds(bands_tiff(noise(1, "u1").astype("u2"), extratags=tags), viewed.astype("u2"))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_pages_as_channels(dtype):
    values = noise(3, dtype)
    stack, grey = values.transpose(2, 0, 1), {"photometric": "minisblack"}
    for content in (
        pages(*stack),
        pages(*stack, metadata=None),
        tiff(stack, **grey),
        tiff(stack, **grey, truncate=True),
        tiff(stack, imagej=True, metadata={"axes": "CYX"}),
        tiff(stack[None], **grey, ome=True, metadata={"axes": "ZCYX"}),
    ):
        assert_holds(content, values)


def test_the_advice_for_many_channels_works():
    values = noise(40)
    assert_holds(tiff(values.transpose(2, 0, 1), metadata={"axes": "CYX"}), values)
    assert_holds(tiff(values, metadata={"axes": "YXC"}), values)


@pytest.mark.parametrize(("channels", "size"), [(2, (40, 24)), (6, (9, 9)), (200, (32, 32))])
def test_an_array_that_was_saved_without_a_word_on_its_axes(channels, size):
    values = noise(channels, size=size)
    assert_holds(tiff(values), values)


def test_a_pyramid_gives_its_full_size():
    values = noise(3, size=(64, 32))
    levels = [values, values[::2, ::2], values[::4, ::4]]
    for order in (levels, levels[::-1]):
        for metadata in (None, {}):
            assert_holds(pages(*order, photometric="rgb", metadata=metadata), values)


@pytest.mark.parametrize(
    "content",
    [
        tiff(np.zeros((5, 8, 8), "u2"), imagej=True, metadata={"axes": "ZYX"}),
        tiff(np.zeros((5, 2, 8, 8), "u2"), ome=True, metadata={"axes": "TCYX"}),
        tiff(np.zeros((17, 8, 8), "u2")),
        tiff(np.zeros((2, 8, 8, 3), "u1"), photometric="rgb"),
        pages(np.zeros((8, 30), "u1"), np.zeros((30, 9), "u1")),
    ],
    ids=["slices", "frames", "many-pages", "colour-pages", "scans"],
)
def test_unclear_stacks_get_a_message(content):
    with pytest.raises(BadImage, match="not one image"):
        Photo(content).values()


@pytest.mark.parametrize("tag", ["unassalpha", "assocalpha", "unspecified"])
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_a_fourth_band_is_kept_whatever_its_tag(tag, dtype):
    values = noise(4, dtype)
    content = tiff(values, photometric="rgb", extrasamples=[tag])
    assert_holds(content, values, dtype == "u1", maybe_alpha=True)


def test_what_bears_out_a_tag_as_alpha():
    def verdicts(values):
        return [is_transparency(values, kind) for kind in ("TIFF", "PNG")]

    values = noise(4)
    assert verdicts(values) == [False, False]
    values[:20] = 0  # the margin of a scene
    assert verdicts(values) == [False, False]
    values[20:, :, 3] = 65535
    values[20:, :3, 3] = [0, 100, 30000]  # a soft edge
    assert verdicts(values) == [True, True]
    assert verdicts(values * 0) == [None, None]
    stains = noise(4)
    stains[2:, :, 3] = 0
    assert verdicts(stains) == [False, False]
    stains[:2, :, 3] = 65535
    assert verdicts(stains) == [False, True]


def claiming(content, **tags):
    content = bytearray(content)
    for name, value in tags.items():
        tag = tifffile.TiffFile(io.BytesIO(content)).pages.first.tags[name]
        struct.pack_into("<I", content, tag.valueoffset, value)
    return bytes(content)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"II*\0junk", "header is damaged"),
        (bands_tiff(noise(6))[:-9], "truncated"),
        (bands_tiff(noise(6), compression="lzw")[:-9], "truncated"),
        (bands_tiff(noise(513, size=(2, 2))), "513 channels, and the limit is 512"),
        (tiff(np.zeros((4, 4), "c8")), "complex64"),
        (claiming(bands_tiff(noise(13)), ImageWidth=10000, ImageLength=10000), "2 GB"),
        (claiming(bands_tiff(noise(2), tile=(16, 16)), TileWidth=2**30), "megapixels"),
    ],
    ids=range(7),
)
def test_bad_files(content, words):
    with pytest.raises(BadImage, match=words):
        Photo(content).values()


def test_without_imagecodecs(tmp_path):
    for name in ("lzw", "zstd", "zlib"):
        (tmp_path / name).write_bytes(bands_tiff(noise(6), compression=name))
    (tmp_path / "floats").write_bytes(bands_tiff(noise(6, "f4"), compression=8, predictor=3))
    Image.fromarray(noise(3, "u1")).save(tmp_path / "photo", "TIFF", compression="tiff_lzw")
    program = """
import pathlib, sys
sys.modules["imagecodecs"] = sys.modules["compression"] = None
from dist_ssl.data.decoding.images import Photo
from dist_ssl.errors import UserError
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        Photo(path.read_bytes()).values()
    except UserError as error:
        print(path.name, "'codecs' extra" in str(error))
"""
    output = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert output.splitlines() == ["floats True", "lzw True", "zstd True"]
