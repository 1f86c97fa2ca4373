"""Opening and exporting from Python, on checkpoints that the tests write themselves."""

import hashlib
import json
import logging
import random

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from dist_ssl import load_backbone
from dist_ssl.config.changes import check_changes
from dist_ssl.config.loading import load_config
from dist_ssl.errors import UserError
from dist_ssl.evaluation.trained import export as exporting
from dist_ssl.evaluation.trained.export import export
from dist_ssl.evaluation.trained.opening import Preprocess
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.own_module import own_backbone_settings


def net(stride=2):
    return nn.Sequential(nn.Conv2d(3, 64, 3, stride), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Gated(nn.Sequential):
    def __init__(self, hf_token=None):
        if hf_token != "the-right-one":
            raise PermissionError(f"{hf_token} is not valid")
        super().__init__(*net())


def run_with(folder, module, backbone):
    """A run in format version 1."""
    state = {"version": 1, "step": 1, "evaluated": "backbone", "backbone": backbone}
    state["config"] = load_config({}).saved()
    tensors = {f"backbone.{key}": tensor for key, tensor in module.state_dict().items()}
    files = {"state.json": json.dumps(state).encode()}
    files["model.safetensors"] = safetensors.torch.save(tensors)
    step = folder / "checkpoints/step-00000001"
    step.mkdir(parents=True)
    for name, content in files.items():
        (step / name).write_bytes(content)
    sums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    (step / "checksums.json").write_text(json.dumps(sums))
    return folder


@pytest.fixture
def own(tmp_path):
    module = net()
    spec = BackboneSpec(own_backbone_settings(module)["model.backbone"], 16)
    return module, run_with(tmp_path / "run", module, spec.saved())


def test_a_run_on_a_module_object_opens_with_its_like(tmp_path, own):
    module, run = own
    export(str(run), str(tmp_path / "a.safetensors"))
    for source in (run, tmp_path / "a.safetensors"):
        assert_close(load_backbone(source, backbone=net())[0].state_dict(), module.state_dict())
        with pytest.raises(UserError, match=r"object of class Sequential.*backbone="):
            load_backbone(source)
        with pytest.raises(UserError, match="other layers"):
            load_backbone(source, backbone=net(stride=1))
    with pytest.raises(UserError, match="backbone="):
        export(run, tmp_path / "a.onnx")
    with pytest.raises(UserError, match="on a disk"):
        export(run, "https://host/a.safetensors")


def test_a_resume_with_another_module_is_refused():
    first, same, other = (
        load_config({}, own_backbone_settings(net(number))) for number in (2, 2, 1)
    )
    assert check_changes(first, same) == []
    with pytest.raises(UserError, match=r"model\.backbone was 'an object of class Sequential"):
        check_changes(first, other)


def globals_now():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        Image.MAX_IMAGE_PIXELS,
        logging.getLogger("torch.onnx").level,
        logging.getLogger().level,
    )


def test_large_onnx_weights_go_to_a_second_file(tmp_path, own, monkeypatch):
    module, run = own
    monkeypatch.setattr(exporting, "_MOST_BYTES_IN_ONE_ONNX_FILE", 1000)
    given = net()
    weights, before = given[0].weight.clone(), globals_now()
    export(run, tmp_path / "out/a.onnx", backbone=given)
    assert globals_now() == before and given.training and torch.equal(given[0].weight, weights)
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(entry.name for entry in moved.iterdir()) == ["a.onnx", "a.onnx.data"]
    assert (moved / "a.onnx").stat().st_size < weights.nbytes
    images = torch.randn(3, 3, 16, 16)
    session = onnxruntime.InferenceSession(moved / "a.onnx", providers=["CPUExecutionProvider"])
    assert_close(torch.tensor(session.run(None, {"images": images.numpy()})[0]), module(images))


def test_a_class_that_needs_a_credential_says_what_to_pass(tmp_path):
    spec = BackboneSpec(f"{__name__}:Gated", 16, {"hf_token": "the-right-one"})
    run = run_with(tmp_path / "run", net(), spec.saved())
    with pytest.raises(UserError, match=r"Give model\.args\.hf_token again"):
        load_backbone(run)
    assert isinstance(load_backbone(run, {"model.args": spec.args})[0], Gated)
    with pytest.raises(UserError, match=r"\*\*\* is not valid"):
        load_backbone(run, {"model.args.hf_token": "an-expired-one"})
    with pytest.raises(UserError, match="width is fixed by the run"):
        load_backbone(run, {"model.args.width": 3})


def test_a_secret_that_an_old_run_holds_opens_it_and_goes_no_further(tmp_path):
    old = {"name": f"{__name__}:Gated", "size": 16, "args": {"hf_token": "the-right-one"}}
    run = run_with(tmp_path / "run", net(), old | {"mean": [0, 0, 0], "std": [1, 1, 1]})
    before = globals_now()
    assert isinstance(load_backbone(run)[0], Gated) and globals_now() == before
    export(run, tmp_path / "a.safetensors")
    assert b"the-right-one" not in (tmp_path / "a.safetensors").read_bytes()


@pytest.mark.parametrize("fit", ["crop", "pad"])
def test_preprocessing_takes_every_form_of_an_image(tmp_path, fit):
    array = np.random.default_rng(0).integers(0, 256, (30, 41, 3), np.uint8)
    Image.fromarray(array).save(path := tmp_path / "a.png")
    preprocess = Preprocess(BackboneSpec("convnet", 16), fit)
    for image in (array, Image.fromarray(array), path.read_bytes()):
        assert torch.equal(preprocess(image), preprocess(path))
    path.write_text("no image")
    with pytest.raises(UserError, match=r"a\.png cannot be used"):
        preprocess(path)
