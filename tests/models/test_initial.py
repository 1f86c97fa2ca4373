"""How a new run's backbone starts."""

import pytest
import timm
import torch

from dist_ssl.config.loading import load_config
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained.export import write_safetensors
from dist_ssl.job.checks import check_new_run
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.initial import initial_weights
from dist_ssl.models.own_module import own_backbone_settings
from dist_ssl.models.weights import Weights

VIT = {"model.backbone": "timm/test_vit", "views.size": 32}


def start(preset, settings):
    return initial_weights(load_config(preset, settings))[0]


def test_weights_bring_the_arguments_that_give_them_meaning(tmp_path):
    def exported(**args):
        spec = BackboneSpec("timm/test_vit", 32, args)
        write_safetensors(
            Weights(build_backbone(spec).state_dict(), spec), tmp_path / "a.safetensors"
        )
        return VIT | {"model.init": tmp_path / "a.safetensors"}

    settings = exported(num_heads=8, drop_path_rate=0.1)
    assert start({}, settings).args == {"num_heads": 8}
    assert start({}, settings | {"model.args.drop_rate": 0.2}).args["num_heads"] == 8
    with pytest.raises(UserError, match=r"num_heads is 4, and model\.init was trained with 8"):
        start({}, settings | {"model.args.num_heads": 4})
    with pytest.raises(UserError, match=r"num_heads is 8, .* trained with the default"):
        start({}, exported() | {"model.args.num_heads": 8})


def test_views_must_be_whole_patches():
    vit = {"model.backbone": "timm/vit_small_patch14_dinov2", "method.name": "dino"}
    assert start({}, vit).size == 224
    with pytest.raises(UserError, match=r"views\.size to 84 or 98"):
        start({}, vit | {"views.size": 96})
    with pytest.raises(UserError, match=r"views\.small_size to 84 or 98"):
        start({}, vit | {"views.small_size": 96})
    assert start({}, vit | {"views.size": 96, "model.args.dynamic_img_pad": True}).size == 96


@pytest.mark.parametrize("preset", ["imagenet/simclr", "imagenet/byol"])
def test_residual_branches_start_at_zero_on_any_backbone_that_has_them(preset):
    resnet = build_backbone(start(preset, {"model.backbone": "resnet18"}))
    assert not resnet.layer3[1].bn2.weight.any() and resnet.layer3[1].bn1.weight.all()
    assert start(preset, {"model.backbone": "convnet"}).args == {}


def test_pretrained_weights_do_not_take_the_blame_for_arguments(monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, *_, **args: create(name, **args))
    settings = {"model.backbone": "resnet18", "model.init": "pretrained"}
    for preset in ("imagenet/simclr", "imagenet/simsiam"):
        spec, weights = initial_weights(load_config(preset, settings))
        weights.load_into(build_backbone(spec), "the hub")
    with pytest.raises(UserError, match=r"model\.args\.num_heads"):
        start({}, VIT | {"model.init": "pretrained", "model.args.num_heads": 7})


def test_mocos_vit_starts_as_its_source_does():
    torch.manual_seed(0)
    vit = build_backbone(start("imagenet/mocov3-vit", {"model.args.depth": 1}))
    for layer, fans in ((vit.blocks[0].attn.qkv, 384 + 384), (vit.patch_embed.proj, 768 + 384)):
        assert layer.weight.max().item() == pytest.approx((6 / fans) ** 0.5, rel=1e-3)
        assert not layer.bias.any()


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("timm/test_vit", {"num_heads": 7}),
        ("timm/test_vit", {"embed_dim": 2**60}),
        ("resnet18", {"groups": 2}),
        ("tests.rigs.plugins:Small", {"dropout": 5}),
    ],
)
def test_any_fault_of_a_constructor_names_the_argument(name, args):
    with pytest.raises(UserError, match=f"model.args.{next(iter(args))}"):
        build_backbone(BackboneSpec(name, 32, args))


def test_a_timm_module_is_normalised_as_by_its_name():
    module = timm.create_model("test_vit.r160_in1k", img_size=32)
    settings = {"views.size": 32} | own_backbone_settings(module)
    spec = initial_weights(load_config({}, settings), module)[0]
    assert spec.mean == spec.std == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("name", "architecture"),
    [
        ("facebook/dinov2-small", "timm/vit_small_patch14_dinov2"),
        ("facebook/dinov2-with-registers-base", "timm/vit_base_patch14_reg4_dinov2"),
        ("microsoft/resnet-18", "timm/resnet18"),
    ],
)
def test_the_names_that_eval_takes_are_backbones(name, architecture):
    config = load_config({"data": {"train": "."}}, {"model.backbone": name, "method.name": "dino"})
    check_new_run(config)
    assert initial_weights(config)[0].name == architecture
    with pytest.raises(UserError, match=r"timm/vit_small_patch16_224\.dino"):
        start({}, {"model.backbone": "facebook/dino-vits16"})


def test_the_readmes_three_ways_follow_one_model():
    named = {load_config(preset).model.backbone for preset in ("adapt", "adapt-dinov2")}
    assert named == {load_config("distill").method.teacher} == {"facebook/dinov2-small"}
    assert load_config("adapt").meanings()[-1].model.backbone == "timm/resnet18.a1_in1k"
