"""`eval`, `embed`, `export` and `load_backbone` on names, exports and other people's files."""

import json
import shutil
import sys

import numpy as np
import pyarrow.parquet as pq
import pytest
import timm
import torch
from huggingface_hub import constants
from torch.testing import assert_close

import dist_ssl
from dist_ssl import Failure, UserError, load_backbone
from dist_ssl.evaluation.trained.export import write_safetensors
from dist_ssl.evaluation.trained.sources import find_source
from dist_ssl.models.backbones import BackboneSpec, ConvNet
from dist_ssl.models.weights import Weights
from tests.models.hub import publish
from tests.models.test_models import with_offline_hub
from tests.models.their_names import resnet_of_transformers
from tests.rigs.jobs import Job
from tests.rigs.plugins import Small
from tests.rigs.runs import TINY

VIT = "timm/test_vit.r160_in1k"
QUICK = {"eval.probe_epochs": 1, "views.size": 32}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.chdir(tmp_path)
    publish(tmp_path / "hub", VIT, timm.create_model(VIT.removeprefix("timm/")).state_dict())
    return tmp_path / "hub"


def embedded(folder):
    return torch.tensor(pq.read_table(folder)["embedding"].to_pylist())


def test_a_name_gives_timms_features_on_any_number_of_ranks(hub, test_photos):
    before = torch.get_rng_state()
    assert load_backbone(VIT)[1].spec.size == 160
    model, preprocess = load_backbone(VIT, {"views.size": 32})
    assert torch.equal(torch.get_rng_state(), before) and preprocess.spec.mean == (0.5,) * 3
    options = {"target": with_offline_hub, "env": {"HUB": hub}, "ranks": 2}
    Job("embed", VIT, test_photos, "out", "views.size=32", "eval.part_size=9", **options).succeeds()
    paths = pq.read_table("out")["path"].to_pylist()
    images = torch.stack([preprocess(test_photos / path) for path in paths])
    stock = timm.create_model(VIT.removeprefix("timm/"), True, img_size=32, num_classes=0)
    for features in (model(images), embedded("out")):
        assert_close(features, stock.eval()(images), rtol=1e-4, atol=1e-4)

    settings = {"views.size": 32, "eval.part_size": 9}
    assert dist_ssl.embed(VIT, test_photos, "out", settings).rows == 45
    for other in ({"views.size": 48}, {"views.mean": [0, 0, 0]}):
        with pytest.raises(UserError, match=rf"those of {VIT} at views\.size=32"):
            dist_ssl.embed(VIT, test_photos, "out", settings | other)


def test_a_name_and_its_exports_score_alike(hub, test_photos):
    settings = QUICK | {"eval.train": test_photos}
    scores = dist_ssl.evaluate(VIT, settings)
    assert scores["step"] is None and scores["test_samples"] == 45
    assert dist_ssl.evaluate(dist_ssl.export(VIT, "folder/"), settings) == scores
    with pytest.raises(UserError, match=r"data\.bands is fixed"):
        dist_ssl.evaluate("folder", settings | {"data.bands": [0]})


def test_deep_data_gets_the_pixels_of_a_new_run(hub, tmp_path):
    for number in range(16):
        (tmp_path / f"deep/{number % 2}").mkdir(parents=True, exist_ok=True)
        values = np.random.default_rng(number).integers(100, 9000, (20, 20, 5), np.uint16)
        np.save(tmp_path / f"deep/{number % 2}/{number}.npy", values)
    settings = {"views.size": 32, "data.bands": [0, 1, 2, 4]}
    start = {"model.backbone": VIT, "model.init": "pretrained", "data.train": "deep"}
    still = {"run_dir": "run", "train.steps": 1, "optim.lr": 1e-20, "log.pictures": False}
    dist_ssl.embed(dist_ssl.train(TINY, settings | start | still).path, "deep", "of-run")
    dist_ssl.embed(VIT, "deep", "of-name", settings)
    assert_close(embedded("of-name"), embedded("of-run"))


def test_models_of_transformers_by_name_by_folder_and_by_file(hub, shards):
    ours = timm.create_model("resnet18", num_classes=0).state_dict()
    config = {"model_type": "resnet", "layer_type": "basic", "depths": [2, 2, 2, 2]}
    folder = publish(hub, "microsoft/resnet-18", resnet_of_transformers(ours), config)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.1, 0.2, 0.3]}))
    model, preprocess = load_backbone("microsoft/resnet-18", {"views.size": 32})
    assert_close(model.state_dict(), ours)
    assert preprocess.spec.mean == (0.1, 0.2, 0.3)
    start = {"model.backbone": "microsoft/resnet-18", "model.init": "pretrained", "run_dir": "run"}
    still = {"train.steps": 1, "optim.lr": 1e-20, "model.freeze_batch_norm": True}
    run = dist_ssl.train(TINY, start | still | {"data.train": shards, "eval.every_epochs": 0})
    assert_close(load_backbone(run)[0].state_dict(), ours)
    assert load_backbone(run)[1].spec.mean == (0.1, 0.2, 0.3)
    # With its strides elsewhere, it has the same shapes and other features.
    (folder / "config.json").write_text(json.dumps(config | {"downsample_in_first_stage": True}))
    for unknown in (folder, folder / "model.safetensors"):
        with pytest.raises(UserError, match=r"Name it with the setting model\.backbone"):
            load_backbone(unknown)
    named = {"model.backbone": "resnet18", "views.size": 32}
    assert_close(load_backbone(folder / "model.safetensors", named)[0].state_dict(), ours)

    config = {"model_type": "dinov2", "hidden_size": 768, "num_attention_heads": 12}
    publish(hub, "facebook/dinov2-base", {}, config | {"image_size": 518})
    found = find_source("facebook/dinov2-base").config({})
    assert (found.model.backbone, found.views.size) == ("timm/vit_base_patch14_dinov2", 224)


def test_a_folder_that_timm_saved(tmp_path):
    args = {"num_heads": 8, "global_pool": "max", "fc_norm": False}
    stock = timm.create_model("test_vit", **args).eval()
    timm.models._hub.save_for_hf(stock, tmp_path, model_args=args, safe_serialization=True)
    stock.reset_classifier(0)
    images = torch.randn(2, 3, 160, 160)
    assert_close(load_backbone(tmp_path)[0](images), stock(images))


def test_a_runs_files_are_models(tmp_path, shards, test_photos):
    settings = {"eval.train": test_photos, "eval.probe_epochs": 1}
    own = {"run_dir": tmp_path, "data.train": shards, "train.steps": 1, "log.pictures": False}
    dist_ssl.train(TINY, settings | own | {"eval.fit": "pad", "eval.k": None})
    expected = dist_ssl.evaluate(tmp_path) | {"step": None}
    assert dist_ssl.evaluate(tmp_path / "backbone.safetensors", settings) == expected
    best = tmp_path / "best.safetensors"
    assert dist_ssl.evaluate(best, settings)["step"] in (0, 1)
    with pytest.raises(UserError, match="the model itself"):
        dist_ssl.export(best, best)


def test_a_path_wins_over_a_name(hub, tmp_path, unbroken):
    for name in (VIT, "facebook/dinov2-small"):
        shutil.copytree(unbroken, tmp_path / name)
        assert isinstance(load_backbone(name)[0], ConvNet)


def test_only_the_user_names_a_class_to_import(tmp_path, test_photos, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    file = tmp_path / "a.safetensors"
    write_safetensors(Weights(Small().state_dict(), BackboneSpec("trap:Model", 16)), file)
    with pytest.raises(UserError, match="never cause an import"):
        dist_ssl.evaluate(file, QUICK | {"eval.train": test_photos})
    with pytest.raises(UserError, match="never cause an import"):
        dist_ssl.export(file, tmp_path / "a.onnx")
    with pytest.raises(UserError, match="timm cannot build"):
        dist_ssl.export(file, tmp_path / "folder")
    assert "trap" not in sys.modules
    name = "tests.rigs.plugins:Small"
    write_safetensors(Weights(Small().state_dict(), BackboneSpec(name, 16)), file)
    assert isinstance(load_backbone(file, {"model.backbone": name})[0], Small)


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("runs/typo", {}, "runs/typo does not exist"),
        ("timm/test_vot", {}, "^timm has no model test_vot. The nearest is timm/test_vit"),
        ("facebook/dino-vitb8", {}, r"timm/vit_base_patch8_224\.dino"),
        ("facebook/vit-mae-large", {}, r"timm/vit_large_patch16_224\.mae"),
        (VIT, {"views.size": 40}, "views.size to 32 or 48"),
        (VIT, {"optim.lr": 1}, "optim.lr is fixed"),
        (VIT, {"model.backbone": "resnet18"}, "model.backbone is fixed"),
    ],
)
def test_mistakes(hub, model, settings, words):
    with pytest.raises(UserError, match=words):
        load_backbone(model, settings)


@pytest.mark.parametrize("name", ["timm/test_resnet", "facebook/dinov2-small"])
def test_a_hub_out_of_reach(hub, name):
    with pytest.raises(Failure, match=f"dist-ssl export {name} FOLDER/"):
        load_backbone(name)
