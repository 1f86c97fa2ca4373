"""Published two-tower models come in with their features, and exports go out with ours."""

import numpy as np
import onnxruntime
import open_clip
import pytest
import tokenizers
import torch
import transformers

import dist_ssl
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.evaluation.trained.opening import open_model
from tests.rigs.runs import TINY
from tests.rigs.towers import write_bert, write_captioned, write_published

TEXTS = ["a dog", "a caption that is too long", "é"]
IMAGES = torch.randn(3, 3, 16, 16, generator=torch.Generator().manual_seed(0))
SHORT = {"train.steps": 2, "eval.every_epochs": 0, "method.hidden_dim": None}


@torch.no_grad()
def our_features(model):
    opened = open_model(model)
    encoder = opened.text_encoder(Hardware(Train(precision="fp32"), torch.device("cpu")))
    return opened.build()(IMAGES), encoder.encode(TEXTS)


@torch.no_grad()
def in_transformers(model, tokens):
    images = model.get_image_features(pixel_values=IMAGES)
    return images.pooler_output, model.get_text_features(input_ids=tokens).pooler_output


@pytest.mark.parametrize(("kind", "timm"), [("siglip", "siglip"), ("clip", "clip_quickgelu")])
def test_a_published_model_is_fine_tuned_and_goes_back_to_transformers(tmp_path, kind, timm):
    theirs = write_published(start := tmp_path / "published", kind)
    tokens = torch.from_numpy(open_model(start).weights.text.spec.tokenizer(TEXTS).ids)
    torch.testing.assert_close(our_features(start), in_transformers(theirs, tokens))

    settings = {"model.backbone": f"timm/vit_base_patch16_{timm}_224", "model.init": start}
    settings |= {"method.name": kind, "method.out_dim": None, "run_dir": tmp_path / "run"}
    settings |= {"data.train": write_captioned(tmp_path / "data"), **SHORT}
    run = dist_ssl.train(TINY, settings)
    assert run.metrics[0]["scale"] == pytest.approx(theirs.logit_scale.exp().item())
    ours = our_features(run.path)
    for before, after in zip(our_features(start), ours, strict=True):
        assert 0 < (before - after).norm() < 0.5 * before.norm()

    exported = dist_ssl.export(run.path, f"{tmp_path}/out/")
    model, report = transformers.AutoModel.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    processor = transformers.AutoProcessor.from_pretrained(exported)
    inputs = processor(text=TEXTS, padding="max_length", truncation=True, return_tensors="pt")
    torch.testing.assert_close(in_transformers(model, inputs["input_ids"]), ours)
    torch.testing.assert_close(our_features(exported), ours)
    with pytest.raises(dist_ssl.UserError, match=r"method\.out_dim is 5"):
        dist_ssl.train(TINY, settings | {"method.out_dim": 5, "run_dir": tmp_path / "other"})


def test_open_clip_and_onnx_give_our_features(tmp_path):
    settings = {"model.backbone": "timm/test_vit", "method.name": "siglip", **SHORT}
    settings["model.args"] = {"depth": 1, "patch_size": 8, "embed_dim": 16}
    text_model = write_bert(tmp_path / "text", "mpnet")
    settings |= {"method.text_model": text_model, "method.context_length": 12}
    settings |= {"data.train": write_captioned(tmp_path / "data"), "run_dir": tmp_path / "run"}
    run = dist_ssl.train(TINY, settings).path
    ours = our_features(run)

    exported = dist_ssl.export(run, f"{tmp_path}/out/")
    model = open_clip.create_model(f"local-dir:{exported}").eval()
    tokens = open_clip.get_tokenizer(f"local-dir:{exported}")(TEXTS)
    with torch.no_grad():
        torch.testing.assert_close((model.encode_image(IMAGES), model.encode_text(tokens)), ours)
    for other in (exported, run / "backbone.safetensors"):
        torch.testing.assert_close(our_features(other), ours, rtol=0, atol=0)

    dist_ssl.export(run, tmp_path / "a.onnx")
    encodings = tokenizers.Tokenizer.from_file(f"{tmp_path}/a.tokenizer.json").encode_batch(TEXTS)
    inputs = {"a": {"images": IMAGES.numpy()}}
    inputs["a.text"] = {"tokens": np.array([encoding.ids for encoding in encodings])}
    for (name, given), wanted in zip(inputs.items(), ours, strict=True):
        (found,) = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx").run(None, given)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    (tmp_path / "b.tokenizer.json").write_text("mine")
    with pytest.raises(dist_ssl.UserError, match=r"b\.tokenizer\.json exists"):
        dist_ssl.export(run, tmp_path / "b.onnx")
