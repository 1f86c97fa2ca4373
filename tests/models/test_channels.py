import pytest
import torch
from torch.testing import assert_close

from dist_ssl.config.loading import load_config
from dist_ssl.evaluation.trained.export import write_safetensors
from dist_ssl.models.backbones import (
    IMAGENET_MEAN,
    IMAGENET_STD,
    BackboneSpec,
    build_backbone,
    feature_width,
)
from dist_ssl.models.first_layer import keep_input_precision
from dist_ssl.models.initial import PixelStatistics, initial_weights
from dist_ssl.models.weights import Weights
from tests.data.views.test_deep_views import deep
from tests.rigs.runs import TINY


@pytest.mark.parametrize("name", ["convnet", "resnet18", "resnet18_cifar", "timm/test_vit"])
def test_weights_for_photos_answer_grey_as_before_on_any_channels(name):
    photos, grey = build_backbone(BackboneSpec(name, 32)).eval(), torch.randn(2, 1, 32, 32)
    expected = photos(grey.repeat(1, 3, 1, 1))
    for channels in (1, 13):
        ours = build_backbone(BackboneSpec(name, 32, pixels=deep(channels))).eval()
        Weights(photos.state_dict()).load_into(ours, "photos", channels=channels)
        assert feature_width(ours, name, [32], channels) == expected.shape[1]
        assert_close(ours(grey.repeat(1, channels, 1, 1)), expected, atol=1e-4, rtol=1e-3)


def test_weights_for_photos_get_inputs_with_the_moments_that_photos_had(tmp_path):
    file, spec = (
        tmp_path / "init.safetensors",
        BackboneSpec("convnet", 16, {}, (0.5,) * 3, (0.5,) * 3),
    )
    write_safetensors(Weights(build_backbone(spec).state_dict(), spec), file)
    found = PixelStatistics(deep(3, colour=True), (0.1,) * 3, (0.05,) * 3)
    ours, _ = initial_weights(load_config(TINY, {"model.init": file}), found=found)
    mean, std = torch.tensor(ours.mean), torch.tensor(ours.std)
    assert_close((0.1 - mean) / std, (torch.tensor(IMAGENET_MEAN) - 0.5) / 0.5, atol=1e-3, rtol=0)
    assert_close(0.05 / std, torch.tensor(IMAGENET_STD) / 0.5, atol=1e-3, rtol=0)


def test_under_bf16_the_first_layer_sees_a_step_of_one_level_in_4096():
    edge = torch.nn.Conv2d(1, 1, (1, 2), bias=False)
    edge.weight.data = torch.tensor([[[[-1.0, 1.0]]]])
    keep_input_precision(edge, 1)
    with torch.autocast("cpu", torch.bfloat16):
        output = edge(torch.tensor([[[[1, 1 + 2**-12]]]]))
    assert output.dtype == torch.bfloat16 and output.item() == 2**-12


@pytest.mark.parametrize(
    ("trained", "bands"), [(None, (3, 4, 5)), (None, (5, 4, 3, 2, 1, 0)), ((4, 1), (0, 1, 4, 4))]
)
def test_each_band_starts_with_its_own_filters_and_levels(tmp_path, trained, bands):
    def pixels(chosen, top):
        ranges = tuple((0, top + band) for band in chosen or range(6))
        return deep(6, bands=chosen, ranges=ranges)

    known = list(trained or range(6))
    moments = tuple(0.1 + band / 10 for band in known)
    theirs = BackboneSpec("convnet", 16, {}, moments, moments, pixels=pixels(trained, 1000))
    before, file = build_backbone(theirs).eval(), tmp_path / "init.safetensors"
    write_safetensors(Weights(before.state_dict(), theirs), file)
    found = PixelStatistics(pixels(bands, 50), (0.9,) * len(bands), (0.9,) * len(bands))
    ours, weights = initial_weights(load_config(TINY, {"model.init": file}), found=found)
    after = build_backbone(ours).eval()
    weights.load_into(after, "the file", channels=len(bands))
    assert ours.pixels.ranges == tuple(
        (0, (1000 if band in known else 50) + band) for band in bands
    )
    assert (
        ours.mean == ours.std == tuple(0.1 + band / 10 if band in known else 0.9 for band in bands)
    )
    # A band that is left out is at its mean.
    images = torch.randn(2, 6, 16, 16) * torch.tensor([band in bands for band in range(6)]).view(
        6, 1, 1
    )
    assert_close(after(images[:, bands]), before(images[:, known]))
