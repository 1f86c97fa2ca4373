"""Our augmentations against torchvision's functional forms."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from dist_ssl.config.schema import Views
from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.views import colour
from dist_ssl.data.views.geometry import CentreCrop, RandomCrops, crop_box
from dist_ssl.randomness import Purpose, uniforms
from tests.rigs.files import encode, picture

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.25)


def by_torchvision(pixels, parameters):
    image = pixels.permute(2, 0, 1).double() / 255
    for factor, of_grey, of_mean in parameters[: colour.HUE].view(3, 3).tolist():
        adjust = (
            TF.adjust_saturation
            if of_grey
            else TF.adjust_contrast
            if of_mean
            else TF.adjust_brightness
        )
        image = adjust(image, factor)
    hue, grey, sigma, solarized = parameters[colour.HUE :].tolist()
    image = TF.adjust_hue(image, hue)
    image = TF.rgb_to_grayscale(image, 3) if grey else image
    image = (
        TF.gaussian_blur(image, 2 * colour.blur_radius(len(pixels)) + 1, sigma) if sigma else image
    )
    return TF.normalize(TF.solarize(image, 0.5) if solarized else image, MEAN, STD)


@pytest.mark.parametrize("size", [8, 130])
def test_each_image_gets_its_own_colours(size):
    views = Views(solarize=(0.3, 0.3), jitter=(0.8, 0.8, 0.8, 0.5))
    pixels = torch.randint(
        256, (40, size, size, 3), dtype=torch.uint8, generator=torch.manual_seed(0)
    )
    pixels[:, :3] = pixels[:, :3] // 128 * 255  # black, white and pure colours
    parameters = torch.from_numpy(colour.draw_parameters(views, 0, np.arange(40)))
    normalise = colour.Normalise(MEAN, STD, torch.device("cpu"), torch.float64)
    augment = colour.Augment(views, normalise)
    expected = torch.stack(list(map(by_torchvision, pixels, parameters)))
    as_on_a_gpu = normalise.in_place(augment.colours(pixels, parameters))
    for ours in (augment(pixels, parameters), as_on_a_gpu):
        assert_close(ours, expected, rtol=0, atol=2e-5)
    assert augment(pixels, parameters).is_contiguous(memory_format=torch.channels_last)


def test_draws_follow_the_settings():
    views = Views(jitter=(0.4, 0, 0, 0.1), grey=0.3, blur=(1, 0.1), solarize=(0, 0.2))
    first, second = (colour.draw_parameters(views, view, np.arange(20000)) for view in (0, 1))
    assert (second[:, colour.HUE :] != 0).mean(0) == pytest.approx([0.8, 0.3, 0.1, 0.2], abs=0.01)
    assert first[:, colour.SIGMA].min() >= 0.1 and not first[:, colour.SOLARIZE].any()
    brightness = first[:, : colour.HUE : 3]
    assert (brightness.min(), brightness.max()) == pytest.approx((0.6, 1.4), abs=0.01)
    assert (brightness != 1).mean(0) == pytest.approx([0.8 / 3] * 3, abs=0.015)


@pytest.mark.parametrize("size", [(50, 40), (200, 10)])
def test_crops_are_distributed_as_torchvisions(size):
    torch.manual_seed(0)
    image = torch.zeros(3, size[1], size[0])
    theirs = [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(3000)]
    theirs = np.array([(left, top, left + w, top + h) for top, left, h, w in theirs])
    draws = np.random.default_rng(0).random((3000, 22)).tolist()
    ours = np.array([crop_box(*size, (0.2, 1), drawn) for drawn in draws])
    assert ours.mean(0) == pytest.approx(theirs.mean(0), abs=0.7)
    assert ours.std(0) == pytest.approx(theirs.std(0), abs=0.7)


@pytest.mark.parametrize("size", [16, 80])
def test_a_view_is_a_resized_crop_flipped_and_turned(size):
    cutter, image = (
        RandomCrops(Views(size=size, min_scale=0.3, vertical_flip=0.5, quarter_turns=True)),
        picture(0, (60, 50)),
    )
    seeds = np.arange(40).reshape(20, 2)
    all_numbers = uniforms(seeds[:, 0], Purpose.CROP, 25).tolist()
    for draws, numbers in zip(cutter.draws(seeds), all_numbers, strict=True):
        left, top, right, bottom = crop_box(60, 50, (0.3, 1), numbers[3:])
        expected = TF.resized_crop(image, top, left, bottom - top, right - left, [size, size])
        expected = TF.horizontal_flip(expected) if numbers[0] < 0.5 else expected
        expected = TF.vertical_flip(expected) if numbers[1] < 0.5 else expected
        expected = np.rot90(expected, int(4 * numbers[2]))
        ours = cutter.cut(Photo(encode(image)), draws)[0]
        # At the very edge, ours also filters in the pixels just outside the crop.
        assert np.abs(ours.astype(int) - expected)[1:-1, 1:-1].max() <= 1


def test_reduced_jpeg_decoding_gives_the_same_view():
    image, cutter = picture(1, (803, 601)), RandomCrops(Views(size=32))
    for draws in cutter.draws(np.arange(10).reshape(5, 2)):
        reduced, full = (
            cutter.cut(Photo(encode(image, kind)), draws)[0] for kind in ("JPEG", "PNG")
        )
        assert np.abs(np.asarray(reduced).astype(int) - full).mean() < 3


@pytest.mark.parametrize(("size", "short"), [(32, 32), (64, 64), (224, 256)])
@pytest.mark.parametrize("shape", [(333, 250), (41, 90)])
def test_evaluation_resizes_then_takes_the_centre(size, short, shape):
    image = picture(2, shape)
    (ours,) = CentreCrop(size).cut(Photo(encode(image)))
    assert np.array_equal(ours, TF.center_crop(TF.resize(image, [short]), [size]))


def test_padding_keeps_the_whole_image_and_strips_are_cheap():
    image = picture(3, (64, 16))
    padded = np.asarray(CentreCrop(32, "pad", (1, 2, 3)).cut(Photo(encode(image)))[0])
    assert (
        np.array_equal(padded[12:20], TF.resize(image, [8, 32]))
        and (padded[:12] == (1, 2, 3)).all()
    )
    strip = encode(picture(4, (60000, 1)))
    assert [CentreCrop(224, fit).cut(Photo(strip))[0].shape for fit in ("crop", "pad")] == [
        (224, 224, 3)
    ] * 2


def test_colours_compile_as_one_graph():
    views = Views(solarize=(0.5, 0.5))
    augment = colour.Augment(views, colour.Normalise(MEAN, STD, torch.device("cpu"), torch.float64))
    pixels = torch.randint(256, (8, 8, 8, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    parameters = torch.from_numpy(colour.draw_parameters(views, 0, np.arange(8)))
    compiled = torch.compile(augment.__call__, backend="aot_eager", fullgraph=True)
    assert_close(compiled(pixels, parameters), augment(pixels, parameters))
