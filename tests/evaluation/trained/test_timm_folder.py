"""Exported folders, as timm opens them."""

import re
from dataclasses import replace

import pytest
import timm
import torch
from torch.testing import assert_close

from dist_ssl import UserError, export, load_backbone
from dist_ssl.config.pixel_format import PixelFormat
from dist_ssl.evaluation.trained.export import write_safetensors
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from dist_ssl.models.weights import Weights
from tests.rigs.files import picture
from tests.rigs.jobs import ROOT, Job
from tests.rigs.runs import contents

VIT = BackboneSpec(
    "timm/vit_tiny_patch16_224.augreg_in21k",
    32,
    {"num_heads": 8, "depth": 3, "embed_dim": 32},
    mean=(0.1, 0.2, 0.3),
)


def saved(spec, tmp_path):
    module = build_backbone(spec).eval()
    write_safetensors(Weights(module.state_dict(), spec), tmp_path / "a.safetensors")
    return module, tmp_path / "a.safetensors"


def snippet(heading):
    text = (ROOT / "docs/features.md").read_text().partition(f"### {heading}\n")[2]
    names = {}
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], names)
    return names


@pytest.mark.parametrize(
    ("spec", "strides"),
    [(VIT, [16] * 3), (BackboneSpec("resnet18", 82, {"zero_init_residual": False}), [8, 16, 32])],
)
def test_timm_gives_our_features_and_maps_as_the_docs_say(tmp_path, monkeypatch, spec, strides):
    monkeypatch.chdir(tmp_path)
    ours, file = saved(spec, tmp_path)
    export(file, "exported/")
    opened, image = snippet("A folder"), picture(0, (131, 100))
    again, preprocess = load_backbone("exported")
    images = preprocess(image)[None]
    assert_close(opened["transform"](image)[None], images)
    for model in (opened["model"], again):
        assert_close(model(images), ours(images))
    found = snippet("Feature maps for a detector")
    assert found["strides"] == strides
    assert [feature_map.shape[1:] for feature_map in found["maps"]] == [
        (width, 320 // stride, 480 // stride)
        for width, stride in zip(found["channels"], strides, strict=True)
    ]
    assert timm.create_model("local-dir:exported", True, num_classes=7)(images).shape == (1, 7)


def test_an_exported_vit_takes_any_size(tmp_path):
    _, file = saved(VIT, tmp_path)
    Job("export", file, f"{tmp_path}/v1.0/").succeeds()
    stock = timm.create_model(f"local-dir:{tmp_path}/v1.0", pretrained=True).eval()
    odd, large = torch.randn(2, 3, 50, 77), torch.randn(2, 3, 64, 64)
    assert_close(load_backbone(file)[0](odd), stock(odd))
    resized, preprocess = load_backbone(
        export(file, tmp_path / "b.safetensors", {"views.size": 64})
    )
    assert resized.pos_embed.shape[1] == 17 and preprocess.spec.size == 64
    assert_close(resized(large), stock(large))


@pytest.mark.parametrize(
    "spec",
    [
        # Released runs may have such a size, of which the last pixels are dropped.
        replace(VIT, size=40),
        BackboneSpec("timm/swin_tiny_patch4_window7_224", 32, {"embed_dim": 6, "depths": [1] * 4}),
        BackboneSpec(
            "timm/test_resnet",
            32,
            {},
            (0,) * 5,
            (1,) * 5,
            (),
            PixelFormat(False, ranges=((0, 9),) * 5),
        ),
    ],
)
def test_unusual_backbones_keep_their_features(tmp_path, spec):
    ours, file = saved(spec, tmp_path)
    stock = timm.create_model(f"local-dir:{export(file, tmp_path / 'out')}", pretrained=True)
    images = torch.randn(2, spec.pixels.channels, spec.size, spec.size)
    for model in (stock.eval(), load_backbone(file)[0]):
        assert_close(model(images), ours(images))


def test_nothing_is_overwritten_and_no_secret_is_written(tmp_path):
    private = PixelFormat(example="patient-17.png")
    spec = BackboneSpec("timm/test_resnet", 32, pixels=private)
    file, out = tmp_path / "a.safetensors", tmp_path / "out"
    meta = {**spec.saved(), "fit": "crop", "args": {"hf_token": "a-secret-word"}}
    file.write_bytes(Weights(build_backbone(spec).state_dict()).as_bytes(meta))
    export(file, out)
    whole = {path.name: content for path, (content, _) in contents(out).items()}
    assert whole.keys() == {"config.json", "model.safetensors", "README.md"}
    assert not re.search(b"a-secret-word|patient|" + bytes(tmp_path), b"".join(whole.values()))
    (out / "config.json").unlink()
    assert (export(file, out) / "config.json").read_bytes() == whole["config.json"]
    (out / "model.safetensors").unlink()
    (out / "README.md").write_text("Mine")
    before = contents(out)
    with pytest.raises(UserError, match=r"README\.md exists"):
        export(file, out)
    assert contents(out) == before


@pytest.mark.parametrize(
    "spec",
    [
        BackboneSpec("convnet", 32),
        BackboneSpec("resnet18_cifar", 32),
        BackboneSpec("resnet50", 32, {"replace_stride_with_dilation": [False, True, True]}),
    ],
)
def test_what_timm_cannot_build_is_refused(tmp_path, spec):
    write_safetensors(Weights({}, spec), tmp_path / "a.safetensors")
    with pytest.raises(UserError, match=rf"timm cannot build {spec.name}.*\.safetensors"):
        export(tmp_path / "a.safetensors", tmp_path / "out")
    assert not (tmp_path / "out").exists()
