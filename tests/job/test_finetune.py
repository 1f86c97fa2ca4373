"""`finetune`'s scores, predictions and exports, against scikit-learn, timm and onnxruntime."""

import json
import shutil
from unittest.mock import patch

import numpy as np
import onnxruntime
import polars
import pyarrow.parquet as pq
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics
from torch import nn

import dist_ssl
from dist_ssl.job import classes as survey
from tests.rigs import files, masked
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import TEACHER

QUICK = {"train.batch_size": 12, "train.steps": 6, "train.precision": "fp32", "data.workers": 0}
QUICK |= {"wandb.mode": "disabled", "checkpoint.milestones": 0, "eval.every_epochs": 100}
# Names that a page must show as text, and that sort differently as numbers.
NAMES = ("10", "9", "<b>cat")
GREYS = np.uint8([0, 100, 200])


def finetune(run_dir, data, **settings):
    own = {"run_dir": run_dir, "data.train": data / "train", "eval.test": data / "test"}
    return dist_ssl.train("finetune", QUICK | own | settings)


def scored(run):
    return [row for row in run.metrics if "confusion" in row]


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    for split, seeds in (("train", range(36)), ("test", range(100, 130))):
        for seed in seeds:
            path = folder / split / NAMES[seed % 3] / f"{seed}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            files.picture(seed, label=seed).save(path)
    return folder


@pytest.fixture(scope="module")
def classifier(labelled):
    start = labelled / "start"
    torch.manual_seed(0)
    timm.models.save_for_hf(timm.create_model("test_resnet"), start, safe_serialization=True)
    return finetune(labelled / "run", labelled, **{"model.backbone": start, "views.size": 32})


@pytest.fixture(scope="module")
def with_masks(tmp_path_factory):
    """The masks hold greys, and not class numbers. The test images have two sizes."""
    folder = tmp_path_factory.mktemp("masked")
    masked.write_masked(folder / "train", 24)
    masked.write_masked(folder / "test", 7, first_seed=100, sizes=((32, 24), (20, 44)))
    for path in folder.glob("*/masks/*"):
        mask = np.asarray(Image.open(path))
        path.write_bytes(masked.png(np.where(mask == 255, mask, GREYS[mask % 3])))
    return folder


@pytest.fixture(scope="module")
def segmenter(with_masks):
    classes = dict(zip(GREYS.tolist(), ("red", "green", "blue"), strict=True))
    settings = {"model.init": TEACHER, "views.size": 48, "data.mask_classes": classes}
    return finetune(with_masks / "run", with_masks, **settings, **{"method.hidden_dim": 8})


def score_and_predict(world, jobs):
    scores = []
    for run, data, out in jobs:
        small = {"eval.batch_size": 3}
        scores.append(dist_ssl.evaluate(run, small))
        dist_ssl.predict(run, data, out, small | {"eval.part_size": 3})
    return scores


@pytest.fixture(scope="module")
def on_three_ranks(tmp_path_factory, labelled, classifier, with_masks, segmenter):
    """For each of the two models, its scores and the folder of its predictions."""
    classes, masks = (tmp_path_factory.mktemp(name) for name in ("classes", "masks"))
    jobs = [(classifier.path, labelled / "test", classes)]
    jobs += [(segmenter.path, with_masks / "test/images", masks)]
    return list(zip(on_ranks(3, score_and_predict, jobs)[0], (classes, masks), strict=True))


def from_onnx(file, paths):
    """With nothing but what the file says of itself."""
    session = onnxruntime.InferenceSession(file)
    meta = json.loads(session.get_modelmeta().custom_metadata_map["dist_ssl"])
    images = []
    for image in map(Image.open, paths):
        if side := meta.get("resize_both_sides"):
            image = image.resize((side, side), Image.Resampling.BILINEAR)
        else:
            shape = [side * meta["resize_short_side"] // min(image.size) for side in image.size]
            left, top = (round((side - meta["size"]) / 2) for side in shape)
            box = (left, top, left + meta["size"], top + meta["size"])
            image = image.resize(shape, Image.Resampling.BILINEAR).crop(box)
        images.append((np.asarray(image) / 255 - meta["mean"]) / meta["std"])
    images = np.float32(images).transpose(0, 3, 1, 2)
    return meta, images, session.run(["probabilities"], {"images": images})[0]


def test_a_classifier(tmp_path, labelled, classifier, on_three_ranks):
    scores, out = on_three_ranks[0]
    table = pq.read_table(out)
    names, rows = json.loads(table.schema.metadata[b"classes"]), table.to_pydict()
    truth, predicted = rows["class_name"], rows["prediction"]
    assert names == ["9", "10", "<b>cat"] and len(truth) == 30
    for found in (scores, scored(classifier)[-1]):
        assert found["head_top1"] == pytest.approx(100 * metrics.accuracy_score(truth, predicted))
        balanced = 100 * metrics.balanced_accuracy_score(truth, predicted)
        assert found["head_balanced"] == pytest.approx(balanced)
        counts = metrics.confusion_matrix(truth, predicted, labels=names)
        assert found["confusion"]["counts"] == counts.tolist()
    report = (classifier.path / "report.html").read_text()
    assert "Worst mistakes" in report and "&lt;b&gt;cat" in report and "<b>cat" not in report

    file = dist_ssl.export(classifier.path, tmp_path / "model.onnx")
    meta, images, probabilities = from_onnx(file, [labelled / "test" / p for p in rows["path"]])
    assert [meta["classes"][number] for number in probabilities.argmax(1)] == predicted
    np.testing.assert_allclose(probabilities, rows["probabilities"], atol=1e-4)
    folder = dist_ssl.export(classifier.path, f"{tmp_path}/timm/")
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert model.pretrained_cfg["label_names"] == names
    logits = model(torch.from_numpy(images)).detach()
    np.testing.assert_allclose(logits.softmax(1), probabilities, atol=1e-4)
    for number, export in enumerate((folder, classifier.path / "backbone.safetensors")):
        again = dist_ssl.predict(export, labelled / "test", tmp_path / str(number))
        assert pq.read_table(again.path)["prediction"].to_pylist() == predicted


def test_the_head_starts_as_the_probe(tmp_path, photos, test_photos):
    start = shutil.copytree(TEACHER, tmp_path / "start")  # `eval` leaves its scores in a run.
    probe = dist_ssl.evaluate(start, {"eval.train": photos, "eval.test": test_photos})
    data = {"data.train": photos, "eval.test": test_photos, "train.steps": 1}
    run = finetune(tmp_path / "run", tmp_path, **data, **{"model.backbone": start})
    assert scored(run)[0]["head_top1"] == pytest.approx(probe["linear_top1"])


def test_a_segmenter(tmp_path, with_masks, segmenter, on_three_ranks):
    scores, out = on_three_ranks[1]
    rows = pq.read_table(out).to_pydict()
    assert polars.read_parquet(out / "*.parquet").to_dict(as_series=False) == rows
    assert rows["mask"] == [f"_masks/{number:03d}.png" for number in range(7)]
    masks = [np.asarray(Image.open(out / name)) for name in rows["mask"]]
    truths = [np.asarray(Image.open(with_masks / "test" / name[1:])) for name in rows["mask"]]
    truth, predicted = (np.concatenate(each, axis=None) for each in (truths, masks))
    truth, predicted = truth[truth != 255], predicted[truth != 255]
    assert set(predicted) == set(GREYS)
    for found in (scores, scored(segmenter)[-1]):
        miou = 100 * metrics.jaccard_score(truth, predicted, average="macro")
        assert found["head_miou"] == pytest.approx(miou, abs=0.05)
        accuracy = 100 * metrics.accuracy_score(truth, predicted)
        assert found["head_pixel_accuracy"] == pytest.approx(accuracy, abs=0.05)
    assert list(scores["head_per_class"]) == ["red", "green", "blue"]
    assert "its true mask and the predicted one" in (segmenter.path / "report.html").read_text()

    file = dist_ssl.export(segmenter.path, tmp_path / "model.onnx")
    meta, _, probabilities = from_onnx(file, sorted(with_masks.glob("test/images/*")))
    for maps, mask in zip(torch.from_numpy(probabilities), masks, strict=True):
        numbers = F.interpolate(maps[None], mask.shape, mode="bilinear")[0].argmax(0)
        assert (np.array(meta["mask_values"])[numbers] != mask).sum() <= 1  # but for a tie


def test_predicting_into_a_bucket(tmp_path, s3, with_masks, segmenter):
    for out in ("s3://bucket/out", tmp_path / "out"):
        dist_ssl.predict(segmenter.path, with_masks / "test/images", out)
    theirs, ours = (
        {path.name: path.read_bytes() for path in folder.glob("_masks/*")}
        for folder in (s3.copy("out"), tmp_path / "out")
    )
    assert theirs == ours and len(ours) == 7


def test_predicting_goes_on_and_harms_nothing(tmp_path, with_masks, segmenter, classifier):
    images, out, small = tmp_path / "images", tmp_path / "out", {"eval.part_size": 2}
    images.mkdir()
    for seed, name in enumerate(("a.png", "A.jpg", "b.png", "c.png")):
        masked.sample(seed)[0].save(images / name)
    dist_ssl.predict(segmenter.path, images, out, small)
    written = {path.name: path.read_bytes() for path in out.glob("_masks/*")}
    assert sorted(written) == ["A~0.png", "a~1.png", "b.png", "c.png"]
    first, last = sorted(out.glob("part-*"))
    made_at = first.stat().st_mtime_ns
    for path in (last, out / "_masks/c.png"):
        path.unlink()
    assert dist_ssl.predict(segmenter.path, images, out, small).rows == 4
    assert first.stat().st_mtime_ns == made_at
    assert {path.name: path.read_bytes() for path in out.glob("_masks/*")} == written

    shutil.copytree(out / "_masks", tmp_path / "taken/_masks")
    for call, model, folder, words in (
        (dist_ssl.embed, segmenter.path, out, "begun by dist-ssl predict"),
        (dist_ssl.predict, classifier.path, out, "begun with other weights"),
        (dist_ssl.predict, segmenter.path, tmp_path / "taken", "would be overwritten"),
        (dist_ssl.predict, segmenter.path, images / "out", "would become part of that data"),
        (dist_ssl.predict, TEACHER, tmp_path / "none", "has no head"),
    ):
        with pytest.raises(dist_ssl.UserError, match=words):
            call(model, images, folder, small)
    with pytest.raises(dist_ssl.UserError, match="no place for the head of a segmenter"):
        dist_ssl.export(segmenter.path, f"{tmp_path}/timm/")


def test_a_run_keeps_its_classes_and_its_start(tmp_path, labelled, classifier):
    start = {"model.backbone": labelled / "start", "views.size": 32}
    assert finetune(classifier.path, labelled, **start).step == 6
    other = shutil.copytree(labelled / "train", tmp_path / "data/train").parent
    shutil.copytree(other / "train/9", other / "test/9")
    with pytest.raises(dist_ssl.UserError, match="trains with the labels of images"):
        finetune(tmp_path / "leak", other, **start)
    (other / "train/10").rename(other / "train/dog")
    goes_on = {"train.continue_from": classifier.path, "eval.test": None}
    with pytest.raises(dist_ssl.UserError, match="the class dog, which the head"):
        finetune(tmp_path / "more", other, **start, **goes_on)
    with pytest.raises(dist_ssl.UserError, match="classes that the model's head lacks: 10"):
        finetune(tmp_path / "new", other, **start, **{"eval.test": labelled / "test"})


def test_a_module_and_items_from_python(tmp_path):
    items = [masked.sample(seed) for seed in range(12)]
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    settings = QUICK | {"run_dir": tmp_path / "run", "views.size": 16, "train.steps": 1}
    run = dist_ssl.train("finetune", settings, backbone=module, dataset=items)
    images = [image for image, _ in items]
    dist_ssl.predict(run.path, out=tmp_path / "out", backbone=module, dataset=images)
    predicted, truth = np.asarray(Image.open(tmp_path / "out/_masks/3.png")), items[3][1]
    assert (predicted == truth).mean() > 0.7


@given(st.lists(st.integers(0, 2**40), unique=True), st.integers(1, 5))
def test_the_probes_sample_is_the_same_on_any_number_of_ranks(indices, ranks):
    with patch.object(survey, "_IMAGES_FOR_THE_PROBE", 4):
        whole = np.array(indices, np.int64)
        parts = [survey._fixed_sample(part) for part in np.array_split(whole, ranks)]
        sample = survey._fixed_sample(np.concatenate(parts)).tolist()
        assert sample == survey._fixed_sample(whole).tolist()
    assert len(sample) == min(4, len(indices))
