"""Backbones and their starting weights."""

import argparse
import os

import pytest
import timm
import torch
import torchvision
from huggingface_hub import constants
from torch.testing import assert_close

from dist_ssl import load_backbone
from dist_ssl.errors import UserError
from dist_ssl.models.backbones import BackboneSpec, ConvNet, build_backbone, feature_width
from dist_ssl.models.weights import Weights
from tests.models.hub import publish
from tests.rigs.jobs import Job, run_cli
from tests.rigs.runs import final_state, train


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("convnet", 128),
        ("resnet18_cifar", 512),
        ("resnet50", 2048),
        ("timm/test_efficientnet", 256),
        ("timm/test_vit", 64),
    ],
)
def test_backbones(name, width):
    assert (
        feature_width(build_backbone(BackboneSpec(name, 32), several_sizes=True), name, [32, 16])
        == width
    )


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("timm/vit_smal_patch16_224", "nearest is timm/vit_small_patch16_224"),
        ("nowhere:Model", "cannot load"),
        ("os:getcwd", "subclass of Module"),
        ("torch.nn:Linear", "arguments do not fit"),
        ("torch.nn:Identity", r"\(N, D\)"),
    ],
)
def test_wrong_backbones(name, words):
    with pytest.raises(UserError, match=words):
        feature_width(build_backbone(BackboneSpec(name, 32)), name, [32])


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module.encoder_q."])
def test_prefixes_are_understood_and_a_classifier_is_dropped(tmp_path, prefix):
    source = torchvision.models.resnet18().state_dict()
    torch.save(
        {"epoch": 3, "state_dict": {prefix + key: tensor for key, tensor in source.items()}},
        tmp_path / "a.pth",
    )
    backbone = build_backbone(BackboneSpec("resnet18", 32))
    Weights.read(tmp_path / "a.pth").load_into(backbone, "a.pth")
    assert_close(
        backbone.state_dict(), {k: v for k, v in source.items() if not k.startswith("fc.")}
    )


def test_weights_that_do_not_match_are_an_error(tmp_path):
    good = ConvNet().state_dict()
    both = {
        f"{side}.{key}": tensor for side in ("student", "teacher") for key, tensor in good.items()
    }
    for tensors, words in (
        (
            {key: tensor for key, tensor in good.items() if key != "3.weight"},
            r"1 missing \(3.weight\)",
        ),
        ({**good, "12.weight": torch.ones(1)}, "1 unexpected"),
        ({**good, "3.weight": torch.ones(1)}, "1 of another shape"),
        (both, "model.init_prefix"),
    ):
        with pytest.raises(UserError, match=words):
            Weights(tensors).load_into(ConvNet(), "file")
    Weights(both).load_into(ConvNet(), "file", "teacher.")
    torch.save({"model": good, "args": argparse.ArgumentParser}, tmp_path / "code.pt")
    with pytest.raises(UserError, match="would run code"):
        Weights.read(tmp_path / "code.pt")


def test_starting_from_a_run_with_heads_first(tmp_path, shards):
    source, run = tmp_path / "source", tmp_path / "run"
    train(source, shards, "views.mean=[0.1,0.2,0.3]", "train.steps=2").succeeds()
    settings = [
        f"model.init={source}",
        "method.name=byol",
        "optim.freeze_backbone_epochs=1",
        "train.precision=fp64",
    ]
    train(run, shards, *settings, "train.stop_at_step=4", ranks=2).succeeds()
    start = load_backbone(source)[0].state_dict()
    frozen, preprocess = load_backbone(run)
    assert_close(frozen.state_dict(), start, rtol=0, atol=0)
    assert preprocess.spec.mean == (0.1, 0.2, 0.3)
    train(tmp_path / "whole", shards, *settings, ranks=3).succeeds()
    source.rename(tmp_path / "a-resume-does-not-need-it")
    train(run, shards, *settings).succeeds()
    assert not torch.equal(load_backbone(run)[0][0].weight, start["0.weight"])
    assert_close(final_state(run), final_state(tmp_path / "whole"), rtol=0, atol=1e-8)


def test_frozen_batch_norm_keeps_its_statistics_and_frees_the_chunk_size(tmp_path, shards):
    settings = ["model.freeze_batch_norm=true", "method.name=byol", "train.precision=fp64"]
    train(tmp_path / "whole", shards, *settings).succeeds()
    train(tmp_path / "chunked", shards, *settings, "train.chunk_size=3", ranks=2).succeeds()
    state = final_state(tmp_path / "whole")
    assert_close(final_state(tmp_path / "chunked"), state, rtol=0, atol=1e-8)
    assert not state["backbone.1.running_mean"].any() and not state["teacher.1.running_mean"].any()
    assert state["backbone.1.bias"].any()


def test_pretrained_weights_bring_their_normalisation(tmp_path, shards):
    """The hub's client reads this model from a cache that we fill, so no network is needed."""
    name = "test_vit.r160_in1k"
    published = timm.create_model(name).state_dict()
    publish(tmp_path / "hub", f"timm/{name}", published)
    settings = [f"model.backbone=timm/{name}", "views.size=32", "model.freeze_patch_embedding=true"]
    settings += [
        "train.batch_size=14",
        "train.steps=6",
        "wandb.mode=disabled",
        f"data.train={shards}",
    ]
    Job(
        "train",
        "adapt",
        f"run_dir={tmp_path}/run",
        *settings,
        target=with_offline_hub,
        env={"HUB": tmp_path / "hub"},
    ).succeeds()
    model, preprocess = load_backbone(tmp_path / "run")
    assert preprocess.spec.mean == (0.5, 0.5, 0.5)
    assert torch.equal(model.patch_embed.proj.weight, published["patch_embed.proj.weight"])
    assert (
        0
        < (model.blocks[5].mlp.fc1.weight - published["blocks.5.mlp.fc1.weight"]).abs().max()
        < 0.01
    )


def with_offline_hub(*args):
    constants.HF_HUB_OFFLINE, constants.HF_HUB_CACHE = True, os.environ["HUB"]
    run_cli(*args)
