"""Stains, gaps, saturation and scales, from a new run's files to its model's input."""

import imagecodecs
import numpy as np
import pytest

from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.decoding.packing import packed
from dist_ssl.errors import UserError
from tests.data.decoding.files import bands_tiff, tiff
from tests.rigs.pixels import checked, model_inputs, scenes


@pytest.mark.parametrize(("dtype", "top"), [("u1", 255), ("u2", 4000)])
@pytest.mark.parametrize("spots", ["varied", "saturated", "absent"])
def test_four_stains_stay_four_channels(dtype, top, spots):
    images = scenes(4, 10, top, dtype, 8)
    images[:, 4:, :, 3] = 0
    if spots != "varied":
        images[:, :4, :, 3] = np.iinfo(dtype).max if spots == "saturated" else 0
    files = [tiff(image, photometric="rgb") for image in images]
    expected = model_inputs(images)
    assert expected.shape[1] == 4 and expected[:, :3].std() > 0.5
    for settings in ({}, {"data.bands": [0, 1, 2, 3]}):
        assert np.array_equal(model_inputs(files, settings), expected)
    assert checked([packed(file, 16)[1] for file in files]).spec.pixels.channels == 4


def test_a_mask_is_transparency_unless_data_bands_names_it():
    images = scenes(4, 100, 60000, count=8)
    images[..., 3] = 65535
    images[:, :8, :, 3] = 0
    for files in ([tiff(image, photometric="rgb") for image in images], list(map(png, images))):
        inputs = model_inputs(files)
        assert (
            inputs.shape[1] == 3 and np.ptp(inputs[:, 0, :4]) == 0 and inputs[:, 0, 8:].std() > 0.5
        )
        assert model_inputs(files, {"data.bands": [3, 0]}).shape[1] == 2


def png(values):
    return bytes(imagecodecs.png_encode(values))


@pytest.mark.parametrize("max_side", [None, 18])
def test_a_saturated_spot_stays_bright(max_side):
    images = scenes(1, 500, 6000)
    images[::2, 8:14, 8:14] = 65535
    files = [packed(bands_tiff(image), max_side)[1] for image in images]
    preprocess = checked(files)
    assert preprocess.spec.pixels.ranges[0] == pytest.approx((500, 6000), abs=400)
    view = preprocess(files[0])[0]
    assert view[7, 7] == view.max() > 1 and view.std() > 0.5
    as_gap = checked(files, {"data.no_data": [65535]})(files[0])[0]
    assert as_gap[7, 7] == as_gap.min()


@pytest.mark.parametrize(
    ("gap", "tag"), [(-32767, None), (np.finfo("f4").min, "-3.40282e+38"), (9.97e36, None)]
)
def test_gaps_come_through_shrinking_as_gaps(gap, tag):
    images = scenes(2, 0, 100, "f4").repeat(2, 1).repeat(2, 2)
    images[::2, :17], images[1, 30, 30], images[3, 1:] = gap, gap, gap
    files = [bands_tiff(image, no_data=tag) for image in images]
    shrunk = [packed(content, 24)[1] for content in files]
    assert np.array(checked(shrunk).spec.pixels.ranges) == pytest.approx(
        np.array([[0, 100]] * 2), abs=5
    )
    assert np.abs(model_inputs(shrunk) - model_inputs(files)).mean() < 0.08


def test_the_dark_around_a_sparse_signal_is_no_gap():
    images = scenes(1, 3000, 4000) * (np.arange(24) % 4 == 0)[:, None]
    files = list(map(bands_tiff, images))
    assert checked(files).spec.pixels.ranges[0][0] == 0
    assert Photo(packed(files[0], 6)[1]).values().mean() == pytest.approx(images[0].mean(), abs=1)


def test_no_data_may_be_named_or_turned_off():
    images = scenes(1, 0, 100, "i2")
    images[:, :4] = -9999
    assert checked(list(images)).spec.pixels.no_data == (-9999,)
    pixels = checked(list(images), {"data.no_data": [], "data.allow_flat": True}).spec.pixels
    assert pixels.no_data == () and pixels.ranges[0][0] == -9999


def volumes():
    images = scenes(1, 0, 5400, "f4", 40)
    images[7] *= 358000 / 5400
    return list(images)


def test_one_odd_volume_does_not_flatten_the_others():
    with pytest.raises(UserError, match=r"39 of 40 .* flat .*dataset\[7\] has .*range=per_file"):
        checked(volumes())
    inputs = model_inputs(volumes(), {"data.value_range": "per_file"})
    assert inputs.std((1, 2, 3)).min() > 0.6
    assert model_inputs(volumes(), {"data.allow_flat": True})[0].std() < 0.1


def test_per_file_takes_any_scale_type_and_gap():
    preprocess = checked(volumes(), {"data.value_range": "per_file"})
    image = scenes(1, 0, 250, "u1")[0]
    for other in (image.astype("u2") * 200, image / 77 - 3, image.astype("i4") * 9999):
        assert (preprocess(other) - preprocess(image)).abs().max() < 1e-4
    gaps = image.astype("f4")
    gaps[0, :3, 0], gaps[1, 0] = [-9999, np.nan, np.inf], 1e6
    assert (preprocess(gaps) - preprocess(image)).abs()[0, 4:].max() < 0.1
    assert preprocess(np.full((9, 9), np.nan)).isfinite().all()


@pytest.mark.parametrize(
    ("images", "settings"),
    [
        (scenes(3, 0, 12, "u1"), {}),
        (scenes(2) * 0, {}),
        (scenes(2), {"data.value_range": [0, 1]}),
        ([*scenes(1), *~scenes(1)], {"data.value_range": [0, 4095]}),
        (scenes(1, 0, 20, "f4") + np.arange(16, dtype="f4")[:, None, None, None] * 200, {}),
    ],
    ids=["class-numbers", "blank", "clipped", "half-clipped", "heights"],
)
def test_flat_views_are_refused_with_the_settings(images, settings):
    with pytest.raises(UserError, match=r"flat.*data\.value_range=.*data\.allow_flat"):
        checked(list(images), settings)


def test_a_minority_on_another_scale_is_refused():
    with pytest.raises(UserError, match="8 of 40 images are flat"):
        checked([*scenes(1, count=32), *scenes(1, 0, 50, count=8)])


def test_empty_slices_open_sea_noise_and_drizzle_are_no_fault():
    images = scenes(1, count=40).repeat(4, 1).repeat(4, 2)
    images[:8], images[8:16] = 0, 700 + images[8:16] // 100
    images[16:22] = np.random.default_rng(0).rayleigh(20, images[:6].shape)
    images[22:28] = 30 * (images[22:28] > 3600)
    assert checked(list(images), {"views.size": 64}).spec.pixels.channels == 1


@pytest.mark.parametrize("dtype", ["f4", "u2"])
def test_optical_beside_radar_is_refused(dtype):
    images = [*scenes(3, 0, 3000, dtype), *scenes(1, 0, 30, dtype, 8)]
    with pytest.raises(UserError, match=r"has 1 channel.* has 3 channel"):
        checked(list(map(bands_tiff, images)))
