"""Weights in the layouts that people have."""

import argparse
import pathlib
import re

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import nn
from torch.testing import assert_close

from dist_ssl.errors import UserError
from dist_ssl.models.backbones import ConvNet
from dist_ssl.models.weights import Weights
from tests.models.their_names import dinov2_of_transformers, resnet_of_transformers

TINY = {"num_classes": 0, "depth": 2, "embed_dim": 24, "num_heads": 2}


def vit(name="vit_small_patch14_dinov2", size=56, **args):
    return scrambled(timm.create_model(name, img_size=size, **TINY, **args))


def scrambled(module):
    """No two tensors are alike, so a swap of names shows."""
    for tensor in module.state_dict().values():
        tensor.copy_(torch.rand(tensor.shape))
    return module


def loaded(tensors, backbone, prefix=None):
    Weights(tensors).load_into(backbone, "the file", prefix)
    return backbone.state_dict()


@settings(max_examples=12)
@given(st.integers(1, 6), st.integers(1, 6), st.booleans(), st.integers(0, 2))
def test_positions_are_resampled_as_timm_does_it(before, after, no_embed_class, registers):
    source, target = (
        vit(size=14 * side, no_embed_class=no_embed_class, reg_tokens=registers)
        for side in (before, after)
    )
    expected = checkpoint_filter_fn(source.state_dict(), target)
    assert_close(loaded(source.state_dict(), target), expected, rtol=0, atol=0)


def test_positions_of_no_square_grid_are_refused():
    with pytest.raises(UserError, match=r"another shape \(pos_embed\)"):
        loaded(vit(size=(28, 42)).state_dict(), vit())


@pytest.mark.parametrize("name", ["small_patch14", "small_patch14_reg4", "giant_patch14"])
def test_metas_dinov2(name):
    target, ours = vit(f"vit_{name}_dinov2", 28), vit(f"vit_{name}_dinov2").state_dict()
    theirs = {**ours, "mask_token": torch.rand(1, 24), "pos_embed": torch.rand(1, 17, 24)}
    if "reg" in name:
        theirs["register_tokens"] = theirs.pop("reg_token")
    if "giant" in name:
        theirs = {
            k.replace("fc1", "w12").replace("fc2", "w3"): tensor for k, tensor in theirs.items()
        }
    expected = checkpoint_filter_fn(dict(theirs), target)
    assert_close(loaded(theirs, target), expected)
    in_training = {
        "teacher.backbone." + re.sub(r"blocks\.(\d)", r"blocks.\1.\1", key): tensor
        for key, tensor in theirs.items()
    }
    assert_close(loaded(in_training, scrambled(target)), expected)


def test_the_layouts_of_transformers_and_swav():
    ours = vit().state_dict()
    assert_close(loaded(dinov2_of_transformers(ours), vit()), ours)
    with pytest.raises(UserError, match="loads into timm/vit_SIZE_patch14_dinov2"):
        loaded(dinov2_of_transformers(ours), ConvNet())

    def resnet():
        return scrambled(timm.create_model("resnet26", num_classes=0, channels=(4, 4, 8, 8)))

    ours = resnet().state_dict()
    assert_close(loaded(resnet_of_transformers(ours | {"fc.bias": torch.ones(1)}), resnet()), ours)
    swav = ours | dict.fromkeys(("projection_head.0.weight", "prototypes.weight"), torch.ones(1))
    assert_close(loaded({f"module.{key}": tensor for key, tensor in swav.items()}, resnet()), ours)


def test_transformers_positions_are_resampled_as_it_does():
    ours = vit().state_dict()
    grid = ours["pos_embed"][:, 1:].mT.unflatten(2, (4, 4))
    expected = nn.functional.interpolate(grid, (2, 2), mode="bicubic").flatten(2).mT
    assert_close(loaded(dinov2_of_transformers(ours), vit(size=28))["pos_embed"][:, 1:], expected)


def test_a_class_with_their_names_keeps_them():
    source, target = (scrambled(nn.ModuleDict({"layernorm": nn.LayerNorm(3)})) for _ in range(2))
    assert_close(loaded(source.state_dict(), target), source.state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_dino_checkpoint_loads_and_no_code_runs(tmp_path, is_zip):
    student, teacher = ConvNet().state_dict(), ConvNet().state_dict()
    content = {
        "student": {f"module.backbone.{key}": tensor for key, tensor in student.items()},
        "teacher": {f"backbone.{key}": tensor for key, tensor in teacher.items()},
        "optimizer": {"param_groups": [{"lr": np.float64(0.1)}], "schedule": np.ones(3)},
        "args": argparse.Namespace(arch="convnet", output_dir=tmp_path),
    }
    allowed = torch.serialization.get_safe_globals()
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    tensors = Weights.read(tmp_path / "a.pth").tensors
    assert_close(loaded(tensors, ConvNet(), "teacher.backbone."), teacher)
    content["args"].trap = Trap(tmp_path / "ran")
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UserError, match="would run code"):
        Weights.read(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()
    assert set(torch.serialization.get_safe_globals()) == set(allowed)
