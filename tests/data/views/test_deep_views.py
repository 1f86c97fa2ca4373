import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from dist_ssl.config.pixel_format import PHOTOS, PixelFormat, kind_of
from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.views.colour import Augment, Normalise, draw_parameters
from dist_ssl.data.views.geometry import CentreCrop, RandomCrops
from dist_ssl.data.views.pixels import OtherFormat, conformed
from dist_ssl.data.views.resampling import resize

VIEWS = Views(size=16, solarize=(0.3, 0.3))


def deep(channels, dtype="uint16", **fields):
    fields = {"ranges": ((0, 4080),) * channels, "limits": (-1, 16), "colour": False} | fields
    return PixelFormat(False, False, dtype, (kind_of(np.dtype(dtype)),), channels, **fields)


def augment_and_inputs(pixels, values, views=VIEWS):
    normalise = Normalise((0,), (1,), torch.device("cpu"), torch.float64, pixels)
    parameters = torch.from_numpy(draw_parameters(views, 0, np.arange(len(values)), pixels))
    return Augment(views, normalise), torch.from_numpy(values.view(np.uint8)), parameters


def augmented(*arguments):
    augment, *inputs = augment_and_inputs(*arguments)
    return augment(*inputs)


def test_deep_rgb_gets_the_views_of_photos():
    values = np.random.default_rng(0).integers(0, 256, (32, 16, 16, 3), np.uint8)
    ours = augmented(deep(3, colour=True), 16 * values.astype(np.uint16))
    assert_close(ours, augmented(PHOTOS, values))


@pytest.mark.parametrize("pixels", [deep(3, colour=True), deep(5), deep(1, "float32")])
def test_the_device_path_is_one_graph_and_equals_that_of_the_host(pixels):
    values = np.random.default_rng(0).integers(0, 6000, (16, 16, 16, pixels.channels))
    augment, *inputs = augment_and_inputs(pixels, values.astype(pixels.dtype))
    graph = torch.compile(lambda *it: augment(*it), backend="eager", fullgraph=True)
    assert_close(graph(*inputs), augment(*inputs))


def test_each_channel_has_its_own_gain_and_offset_and_nothing_is_clipped():
    views = Views(size=16, jitter=(0, 0, 0.8, 0.2), jitter_probability=1, grey=0, blur=(0, 0))
    values = np.zeros((200, 2, 2, 4), np.uint16)
    values[:, 1] = 2 * 4080
    offsets, bright = augmented(deep(4), values, views)[..., 0].unbind(2)
    for drawn, reach in ((offsets, 0.1), ((bright - offsets) / 2 - 1, 0.4)):
        assert drawn.aminmax() == pytest.approx((-reach, reach), rel=0.05)
        assert (drawn.T.corrcoef() - torch.eye(4)).abs().max() < 0.25


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.sampled_from(["uint8", "uint16", "int16", "float32"]),
    st.sampled_from([1, 2, 4, 13, 256]),
    st.tuples(st.integers(1, 50), st.integers(1, 50)),
    st.integers(0, 2**62),
)
def test_every_band_keeps_its_exact_value_in_every_view(dtype, channels, size, seed):
    top = 0.123 if dtype == "float32" else np.iinfo(dtype).max
    levels, pixels = (top - np.arange(channels)).astype(dtype), deep(channels, dtype)
    image = np.broadcast_to(levels, (*size, channels))
    crops = RandomCrops(Views(size=16, quarter_turns=True), pixels=pixels)
    views = crops.cut(Photo(image), crops.draws(np.array([[seed, seed + 1]]))[0])
    for fit in ("crop", "pad"):
        views += CentreCrop(16, fit, tuple(levels), pixels).cut(Photo(image))
    for view in views:
        assert view.dtype == dtype
        np.testing.assert_allclose(view, np.broadcast_to(levels, (16, 16, channels)), rtol=1e-6)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.tuples(*[st.integers(1, 70)] * 4), st.sampled_from([1, 3, 4, 13]), st.booleans())
def test_resizing_equals_torchs_antialiased_filter(sides, channels, mirrored):
    height, width, down, across = sides
    image = np.random.default_rng(0).random((height, width, channels), np.float32)
    planes = torch.from_numpy(image).double().permute(2, 0, 1)[None].contiguous()
    theirs = torch.nn.functional.interpolate(
        planes, (down, across), mode="bilinear", antialias=True
    )
    theirs = (theirs.flip(3) if mirrored else theirs)[0].permute(1, 2, 0)
    np.testing.assert_allclose(resize(image, across, down, mirrored=mirrored), theirs, atol=1e-6)


@pytest.mark.parametrize("side", [12, 100])
def test_deep_crops_show_what_those_of_photos_do(side):
    image = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    photos, ours = RandomCrops(Views(size=72)), RandomCrops(Views(size=72), pixels=deep(3))
    for draws in photos.draws(np.arange(16).reshape(8, 2)):
        views = np.array(ours.cut(Photo(16 * image.astype(np.uint16)), draws)) / 16
        assert np.abs(views - photos.cut(Photo(image), draws)).max() < 1.5


def test_other_whole_numbers_are_taken_only_if_they_fit():
    image = np.full((2, 2, 2), 7, np.int32)
    assert (conformed(Photo(image), deep(2)).array() == 7).all()
    with pytest.raises(OtherFormat, match="int32 values beyond the uint16"):
        conformed(Photo(-image), deep(2))
