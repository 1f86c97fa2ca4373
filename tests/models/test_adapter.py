"""What a method can ask of a backbone, and the draws inside it."""

import copy

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import DropPath
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.releases import Behaviour
from dist_ssl.distributed.normalising import Rows
from dist_ssl.errors import UserError
from dist_ssl.models.adapter import Backbone, Crops, Handling
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.draws import KeyedDraws, Keys, keyed_uniform
from dist_ssl.models.tiny_maps import shorten_tiny_convolutions
from dist_ssl.models.tokens import Mask
from dist_ssl.models.traits import Traits, observe


def crops_of(images, depth_draws=None):
    numbers = torch.arange(len(images))
    draws = torch.zeros(len(images), 9) if depth_draws is None else depth_draws
    return Crops(images, *[numbers] * 4, draws, Rows(1, None, (len(images),)), (0,))


def adapted(module):
    return Backbone(module, Handling(observe(module, 3, 32), Behaviour()), torch.manual_seed)


@pytest.mark.parametrize(
    ("name", "args", "shape"),
    [
        ("convnet", {}, (16, 128)),
        ("resnet18", {}, (1, 512)),
        ("timm/test_vit", {"reg_tokens": 2}, (4, 64)),
        ("timm/test_convnext", {}, (1, 64)),
        ("timm/swin_tiny_patch4_window7_224", {"depths": [1, 1], "embed_dim": 12}, (16, 24)),
    ],
)
def test_tokens_come_with_the_stock_features(name, args, shape):
    module, images = build_backbone(BackboneSpec(name, 32, args)).eval(), torch.randn(3, 3, 32, 32)
    expected = module(images)
    features = adapted(module)(crops_of(images), tokens=True)
    assert_close(features.pooled, expected)
    assert features.tokens.shape == (3, *shape)


def test_hidden_and_dropped_patches_play_no_part():
    backbone = adapted(timm.create_model("test_vit", img_size=32, num_classes=0))
    images = torch.randn(2, 3, 32, 32)
    changed = images.clone()
    changed[:, :, :16, 16:] = 0  # the second patch
    mask = Mask(torch.tensor([[False, True, False, False]] * 2), torch.ones(64))
    for options in ({"mask": mask}, {"keep": torch.tensor([[3, 0], [2, 3]])}):
        first, second = (backbone(crops_of(batch), **options) for batch in (images, changed))
        assert_close(first, second)
    assert first.tokens.shape == (2, 2, 64)
    assert not torch.allclose(*(backbone(crops_of(batch)).pooled for batch in (images, changed)))
    with pytest.raises(UserError, match="timm ViT"):
        adapted(build_backbone(BackboneSpec("convnet", 32)))(crops_of(images), mask=mask)


def test_stochastic_depth_follows_each_samples_draws():
    backbone = adapted(
        timm.create_model("test_vit", img_size=32, num_classes=0, drop_path_rate=0.5)
    )
    draws = torch.tensor([[0.0], [0.9], [0.0]]).expand(3, backbone.depth_draws)
    dropped, kept, dropped_too = backbone(crops_of(torch.ones(3, 3, 32, 32), draws)).pooled
    assert backbone.depth_draws == 10 and torch.allclose(dropped, dropped_too, atol=1e-6)
    assert not torch.allclose(dropped, kept, atol=1e-3)


class TwoBranches(nn.Module):
    def __init__(self, drop_path):
        super().__init__()
        self.drop_path = drop_path

    def forward(self, images):
        return torch.cat([self.drop_path(images.new_ones(len(images), 1)) for _ in range(2)], 1)


@pytest.mark.parametrize("layer", [DropPath(0.5), torchvision.ops.StochasticDepth(0.5, "row")])
def test_one_drop_path_drops_two_branches_apart(layer):
    module = TwoBranches(layer)
    teacher = Backbone(
        copy.deepcopy(module),
        Handling(Traits(False, True), Behaviour()),
        torch.manual_seed,
        is_teacher=True,
    )
    crops = crops_of(torch.zeros(4000, 3, 1, 1))
    first, second = adapted(module)(crops).pooled.T
    assert (first != second).float().mean() == pytest.approx(0.5, abs=0.03)
    assert first.mean() == pytest.approx(1, abs=0.05) and (teacher(crops).pooled == 1).all()


def test_keyed_values_are_uniform_and_unrelated():
    first, other_call = (keyed_uniform(torch.arange(500), call, 400) for call in (0, 1))
    assert 0 < first.min() < first.max() < 1
    assert first.histc(10, 0, 1).div(first.numel()).tolist() == pytest.approx([0.1] * 10, abs=0.003)
    for one, other in ((first, other_call), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(torch.stack([one.flatten(), other.flatten()]).corrcoef()[0, 1]) < 0.01


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [
        (lambda x: F.dropout(x, 0.2), 1, 0.5),
        (lambda x: nn.Dropout(0.2, inplace=True)(x.clone()), 1, 0.5),
        (lambda x: F.dropout2d(x, 0.5), 1, 1),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2), 1, 0.25),
        (lambda x: x.clone().bernoulli_(0.5), 0.5, 0.5),
        (lambda x: torch.rand(x.shape, dtype=x.dtype, device=x.device), 0.5, 12**-0.5),
        (torch.rand_like, 0.5, 12**-0.5),
        (torch.randn_like, 0, 1),
    ],
)
def test_draws_follow_the_key_and_have_the_stock_distribution(draw, mean, deviation):
    keys, ones = torch.arange(400), torch.ones(400, 30, 4, 2, dtype=torch.float64)
    with KeyedDraws(Keys(keys)):
        whole, again = draw(ones), draw(ones)
    with KeyedDraws(Keys(keys[7:9])):
        assert torch.equal(draw(ones[:2]), whole[7:9]) and not torch.equal(whole, again)
    assert (whole.mean(), whole.std()) == pytest.approx((mean, deviation), abs=0.02)


@given(st.integers(1, 3), st.integers(1, 3), st.sampled_from([1, 2, (1, 2)]), st.booleans())
def test_a_convolution_on_a_tiny_map_is_the_stock_one(height, width, stride, bias):
    stock = nn.Conv2d(3, 5, 3, stride, padding=1, bias=bias).double()
    ours, maps = copy.deepcopy(stock), torch.randn(4, 3, height, width).double().requires_grad_()
    shorten_tiny_convolutions(ours)
    results = [
        (
            output := layer(maps),
            torch.autograd.grad(output.sin().sum(), [maps, *layer.parameters()]),
        )
        for layer in (ours, stock)
    ]
    assert type(ours) is not nn.Conv2d
    assert_close(*results)
