"""Exported and embedded features against those of the stock model, fed by torchvision."""

import json
import sys

import onnxruntime
import pyarrow.parquet as pq
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import v2

from dist_ssl import load_backbone
from dist_ssl.errors import UserError
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.weights import Weights
from tests.rigs.jobs import Job
from tests.rigs.plugins import Small
from tests.rigs.runs import train


def stock_resnet():
    model = torchvision.models.resnet18()
    model.fc = torch.nn.Identity()
    return model


@pytest.mark.parametrize(
    ("backbone", "size", "stock"),
    [
        ("resnet18", 70, stock_resnet),
        ("timm/test_vit", 32, lambda: timm.create_model("test_vit", img_size=32, num_classes=0)),
    ],
)
def test_all_features_are_the_stock_models(tmp_path, shards, test_photos, backbone, size, stock):
    run = tmp_path / "run"
    train(
        run, shards, f"model.backbone={backbone}", f"views.size={size}", "train.steps=2", ranks=2
    ).succeeds()
    for name in ("model.safetensors", "model.onnx"):
        Job("export", run, tmp_path / "out" / name).succeeds()
    assert len(list((tmp_path / "out").iterdir())) == 2
    model = stock().eval()
    model.load_state_dict(
        safetensors.torch.load_file(tmp_path / "out/model.safetensors"), strict=True
    )
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "pt") as file:
        meta = json.loads(file.metadata()["dist_ssl"])
    assert meta["resize_short_side"] == {70: 80, 32: 32}[size] and meta["mean"] == [
        0.485,
        0.456,
        0.406,
    ]
    resize = [v2.Resize(meta["resize_short_side"]), v2.CenterCrop(meta["size"]), v2.ToImage()]
    transform = v2.Compose(
        [*resize, v2.ToDtype(torch.float32, scale=True), v2.Normalize(meta["mean"], meta["std"])]
    )

    Job("embed", run, test_photos, tmp_path / "vectors").succeeds()
    table = pq.read_table(tmp_path / "vectors").to_pydict()
    paths = [test_photos / path for path in table["path"]]
    images = torch.stack([transform(Image.open(path)) for path in paths])
    expected, close = model(images), {"rtol": 1e-4, "atol": 1e-4}
    assert_close(torch.tensor(table["embedding"]), expected, **close)
    loaded, preprocess = load_backbone(tmp_path / "out/model.safetensors")
    assert_close(loaded(torch.stack(list(map(preprocess, paths)))), expected, **close)
    session = onnxruntime.InferenceSession(
        tmp_path / "out/model.onnx", providers=["CPUExecutionProvider"]
    )
    for count in (1, 5):
        (features,) = session.run(None, {"images": images[:count].numpy()})
        assert_close(torch.from_numpy(features), expected[:count], **close)


def test_a_weights_file_causes_no_import(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    path, trained = tmp_path / "model.safetensors", Small()
    for spec in (
        BackboneSpec("timm/hf-hub:someone/model", 16),
        BackboneSpec("timm/resnet18", 16, {"checkpoint_path": "x.pt"}),
        BackboneSpec("trap:Model", 16),
    ):
        path.write_bytes(Weights(trained.state_dict()).as_bytes({**spec.saved(), "fit": "crop"}))
        with pytest.raises(UserError):
            load_backbone(path)
    assert_close(load_backbone(path, backbone=Small())[0].state_dict(), trained.state_dict())
    assert "trap" not in sys.modules


def test_mistakes(tmp_path, unbroken):
    assert ".safetensors or .onnx" in Job("export", unbroken, tmp_path / "model.pt").fails()
    assert "no good checkpoint" in Job("export", tmp_path, tmp_path / "model.onnx").fails()
    assert "fixed by the run" in Job("eval", unbroken, "views.size=64").fails()
