import timm
import torch

from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.blocks import block_depths


def depths_of(name, **args):
    with torch.device("meta"):
        return block_depths(timm.create_model(name, num_classes=0, **args))


def test_resnets_of_both_libraries_agree():
    depths = block_depths(build_backbone(BackboneSpec("resnet18", 32)))
    assert depths == depths_of("resnet18")
    names = ("conv1.weight", "bn1.bias", "layer1.0.bn2.bias", "layer4.0.downsample.0.weight")
    assert [depths[name] for name in names] == [8, 8, 7, 1]


def test_a_vits_tokens_go_with_its_stem_and_its_norm_with_its_last_block():
    depths = depths_of("test_vit")
    names = ("cls_token", "patch_embed.proj.bias", "blocks.0.norm1.weight", "norm.bias")
    assert [depths[name] for name in names] == [6, 6, 5, 0]


def test_convnext_and_swin_decay_by_block_not_by_stage():
    for name, block in (
        ("convnext_tiny", "stages.2.blocks.{}.conv_dw.weight"),
        ("swin_tiny_patch4_window7_224", "layers.2.blocks.{}.attn.qkv.weight"),
    ):
        depths = depths_of(name)
        first = depths[block.format(0)]
        assert [depths[block.format(n)] for n in range(6)] == [first - n for n in range(6)]
        assert list(depths.values())[-1] == 0
