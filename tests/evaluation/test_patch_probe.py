"""The patch probe: its counts against scikit-learn's, on any ranks, in `eval` and in a run."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

import dist_ssl
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import confusion, embed, patch_probe
from dist_ssl.evaluation.mask_survey import Masked
from dist_ssl.evaluation.opening import find_model, open_extractor
from dist_ssl.evaluation.sets import masked_sets, open_sets
from dist_ssl.runs.best import find_best
from dist_ssl.runs.metrics import read_rows
from tests.rigs import files, masked, runs
from tests.rigs.jobs import Job

SIZES = ((32, 24), (20, 40), (48, 48))
VIT = {
    "model.backbone": "timm/test_vit",
    "model.args": {"depth": 1, "patch_size": 4, "embed_dim": 16},
    "views.size": 32,
}


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    return {
        "eval.train": masked.write_masked(folder / "train", 14, sizes=SIZES),
        "eval.test": masked.write_masked(folder / "test", 11, first_seed=50, sizes=SIZES),
        "eval.batch_size": 3,
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory, sets):
    run_dir = tmp_path_factory.mktemp("run")
    settings = {"run_dir": run_dir, "data.train": sets["eval.train"], "train.steps": 2}
    settings |= {"train.batch_size": 7, "log.pictures": True, "eval.every_epochs": 1}
    dist_ssl.train(runs.TINY, settings | sets | VIT)
    return run_dir


def test_scores_are_scikit_learns_of_predictions_made_by_hand_and_the_same_on_three_ranks(
    run, sets
):
    job = Job("eval", run, *(f"{key}={value}" for key, value in sets.items()), ranks=3)
    world = World(torch.device("cpu"))
    extractor, _ = open_extractor(*find_model(run, sets, world), None, world, None)
    data = masked_sets(open_sets(extractor.config, world), extractor.config, world)
    linear = patch_probe.fit_patch_probe(extractor, data.train).linear
    vit, preprocess = dist_ssl.load_backbone(run, {"eval.fit": "stretch"})
    truths, predictions = [], []
    for path in sorted((sets["eval.test"] / "images").iterdir()):
        mask = np.asarray(Image.open(sets["eval.test"] / "masks" / path.name))
        tokens = vit.forward_features(preprocess(path)[None])[0, 1:]
        logits = F.linear(tokens, linear.weight.float(), linear.bias.float()).T.view(1, 3, 8, 8)
        predicted = F.interpolate(logits, mask.shape, mode="bilinear")[0].argmax(0).numpy()
        truths.append(mask[mask != 255])
        predictions.append(predicted[mask != 255])
    pair = np.concatenate(truths), np.concatenate(predictions)
    scores = dist_ssl.evaluate(run, sets)
    assert scores["miou"] == pytest.approx(100 * metrics.jaccard_score(*pair, average="macro"))
    assert scores["pixel_accuracy"] == pytest.approx(100 * metrics.accuracy_score(*pair))
    each = 100 * metrics.jaccard_score(*pair, average=None)
    assert scores["iou_per_class"] == pytest.approx(dict(zip("012", each, strict=True)))
    assert scores["miou"] > 75
    assert json.loads(job.succeeds().stdout) == scores


def test_a_run_is_judged_by_miou_and_draws_its_patches(run, sets):
    rows = [row for row in read_rows(run) if "miou" in row]
    assert [row["step"] for row in rows] == [0, 2]
    assert rows[-1]["miou"] == pytest.approx(dist_ssl.evaluate(run, sets)["miou"], abs=0.1)
    _, best = find_best(run)
    assert (best.kind.key, best.score) == ("miou", max(row["miou"] for row in rows))
    assert "Patch mIoU went from" in (run / "report.html").read_text()
    sheets = [np.asarray(Image.open(path)) for path in sorted(run.glob("pictures/patches-*.jpg"))]
    assert len(sheets) == 2
    # Two steps change little, so the colours must be near each other too.
    assert np.abs(sheets[0][100:] - sheets[1][100:].astype(int)).mean() < 10 < sheets[0][100:].std()


def test_embed_adds_the_patches_of_the_view_that_it_embeds(run, sets, tmp_path, monkeypatch):
    data, settings = sets["eval.test"], {"eval.fit": "stretch"}
    monkeypatch.setattr(embed, "_BYTES_OF_A_PART", 4 * (4 * 8 * 8 * 16))
    dist_ssl.embed(run, data, tmp_path / "plain", settings | {"eval.part_size": 4})
    dist_ssl.embed(run, data, tmp_path / "patches", settings | {"eval.patches": True})
    plain, table = (pq.read_table(tmp_path / name) for name in ("plain", "patches"))
    assert table.drop_columns("patches").equals(plain)
    assert len(list(tmp_path.glob("patches/part-*"))) == 3  # of four images, for their size
    vit, preprocess = dist_ssl.load_backbone(run, {"eval.fit": "stretch"})
    images = torch.stack([preprocess(data / path) for path in table["path"].to_pylist()])
    grids = vit.forward_features(images)[:, 1:].view(11, 8, 8, 16).detach()
    np.testing.assert_allclose(table["patches"].to_pylist(), grids, atol=1e-5)


def test_a_convnet_on_partly_masked_sensor_images_with_no_test_set(tmp_path, monkeypatch):
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number in range(30):
        image, mask = masked.sample(number)
        bands = np.dstack([image, image]).astype(np.uint16)[..., :5] * 16
        np.save(tmp_path / f"images/{number}.npy", bands)
        if number % 3:
            (tmp_path / f"masks/{number}.png").write_bytes(masked.png((mask == 1) * np.uint8(255)))
    settings = {"run_dir": tmp_path / "run", "data.train": tmp_path, "train.steps": 1}
    settings |= {"model.backbone": "convnet", "views.size": 64, "eval.every_epochs": 0}
    dist_ssl.train(runs.TINY, settings)
    fitted, fit = [], patch_probe._fit
    monkeypatch.setattr(patch_probe, "MOST_IMAGES", 12)
    monkeypatch.setattr(patch_probe, "MOST_PATCHES", 600)
    monkeypatch.setattr(patch_probe, "_fit", lambda *args: fitted.append(args[0]) or fit(*args))
    names = {"data.mask_classes": {0: "rest", 255: "green"}}
    scores = dist_ssl.evaluate(tmp_path / "run", {"eval.train": tmp_path, **names})
    assert (scores["train_samples"], scores["test_samples"]) == (16, 4)
    assert fitted[0].shape == (600, 128)
    assert list(scores["iou_per_class"]) == ["rest", "green"]
    assert scores["miou"] > 60


def test_a_table_with_labels_and_masks_gives_both_scores(run, sets, tmp_path):
    folder = sets["eval.train"]
    rows = [f"{folder}/images/{n:03d}.png,{folder}/masks/{n:03d}.png,{n % 2}" for n in range(14)]
    (table := tmp_path / "both.csv").write_text("\n".join(["path,mask,label", *rows]))
    scores = dist_ssl.evaluate(
        run, {"eval.train": table, "eval.test": None, "eval.probe_epochs": 2}
    )
    assert {"miou", "knn_top1", "linear_top1"} <= scores.keys()


def blurred(mask):
    return files.encode(Image.fromarray((mask == 1) * np.uint8(255)).resize((100, 75)))


def reordered_palette(mask):
    order = np.random.default_rng(int(mask.sum())).permutation(3)
    image = Image.fromarray(order[mask % 3].astype(np.uint8))
    image.putpalette(masked.TINTS[order.argsort()].tobytes())
    return files.encode(image)


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (lambda mask: masked.png(masked.TINTS[mask % 3]), "colours.*#2828c8.*data.mask_classes"),
        (reordered_palette, "palettes that give one colour different numbers"),
        (blurred, "greys up to white.*as blurred edges give"),
        (lambda mask: masked.png(mask * 0), "fewer than two classes"),
        (lambda mask: masked.png(mask[:, :24]), "is 32 x 24 px and its mask 24 x 24"),
    ],
    ids=["colours", "palettes", "blurred", "one class", "shape"],
)
def test_unclear_masks_are_refused(run, tmp_path, saved, words):
    for path in (masked.write_masked(tmp_path, 5) / "masks").iterdir():
        path.write_bytes(saved(np.asarray(Image.open(path))))
    with pytest.raises(UserError, match=words):
        dist_ssl.evaluate(run, {"eval.train": tmp_path, "eval.test": None})


def test_sets_and_settings_that_give_no_score(run, sets, photos):
    for settings, words in [
        ({"eval.test": sets["eval.train"]}, "only images that the head was fitted on"),
        ({"eval.test": photos}, "eval.test has no masks"),
        ({"data.mask_classes": ["a", "b"]}, r"000.png has 2 in its mask"),
        ({"eval.train": photos, "eval.test": None, "data.mask_field": "x"}, "mask_field is x"),
        ({"eval.k": 3}, "eval.k would have no effect"),
    ]:
        with pytest.raises(UserError, match=words):
            dist_ssl.evaluate(run, sets | settings)


def test_the_fit_is_scikit_learns_logistic_regression():
    random = np.random.default_rng(0)
    features = random.normal(size=(500, 6)) @ random.normal(size=(6, 6)) + 5
    labels = (features[:, :3] + random.normal(size=(500, 3))).argmax(1)
    shares = F.one_hot(torch.from_numpy(labels)).float()
    weight, bias = patch_probe._fit(torch.from_numpy(features), shares, 100, 0, torch.device("cpu"))
    decay = 1e-3 * torch.special.entr(shares.mean(0)).sum().item()
    standard = (features - features.mean(0)) / features.std(0)
    theirs = LogisticRegression(C=1 / (500 * decay), tol=1e-9).fit(standard, labels)
    ours = F.linear(torch.from_numpy(features), weight, bias).softmax(1)
    np.testing.assert_allclose(ours, theirs.predict_proba(standard), atol=2e-3)


@pytest.mark.parametrize("seed", range(4))
def test_counts_are_scikit_learns_however_the_classes_are_split(seed, monkeypatch):
    random = np.random.default_rng(seed)
    classes, shape = (2, 5, 40, 255)[seed], tuple(random.integers(3, 30, 2).tolist())
    logits = torch.from_numpy(random.normal(size=(classes, 4, 4)))
    mask = random.choice([*range(classes - 1), 255], shape).astype(np.uint8)
    monkeypatch.setattr(confusion, "_LOGITS_AT_ONCE", 3 * mask.size)
    predicted = confusion.predicted_mask(logits, shape)
    assert (predicted == F.interpolate(logits[None], shape, mode="bilinear")[0].argmax(0)).all()
    table = confusion.confusion_table(torch.from_numpy(mask), predicted, classes)
    pair = mask[mask != 255], predicted.numpy()[mask != 255]
    np.testing.assert_array_equal(table, metrics.confusion_matrix(*pair, labels=range(classes)))
    ious = list(confusion.iou_by_class(table).values())
    np.testing.assert_allclose(ious, 100 * metrics.jaccard_score(*pair, average=None))


def test_the_error_is_the_spread_over_fresh_images():
    random, scores, errors = np.random.default_rng(0), [], []
    for _ in range(300):
        tables = random.integers(0, [[90, 20], [20, 40]], (32, 2, 2))
        scores.append(np.mean(list(confusion.iou_by_class(tables.sum(0)).values())))
        errors.append(confusion.miou_error(np.array(list(map(confusion.overlaps, tables)))))
    assert np.mean(errors) == pytest.approx(np.std(scores), rel=0.15)


def test_a_scene_stays_in_one_stretch_and_on_one_side():
    units = np.random.default_rng(0).permutation(np.arange(40) // 4 * -7)
    data = Masked("tiles", None, np.arange(40), units, None)
    stretches = data.stretches(5)
    assert np.bincount(stretches).tolist() == [8] * 5
    assert len(set(zip(units, stretches, strict=True))) == 10
    fitted, scored = data.split()
    assert len(scored.indices) == 8 and not set(fitted.units) & set(scored.units)
