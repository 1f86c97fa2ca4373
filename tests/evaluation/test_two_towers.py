"""Retrieval and zero-shot scores, from the formulas to the report."""

import csv
import json
import sys
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dist_ssl
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import nearest, retrieval
from dist_ssl.evaluation.trained.opening import open_model
from dist_ssl.runs.best import find_best
from dist_ssl.runs.reporting import wandb_client
from dist_ssl.runs.reporting.comparison import compare_runs
from dist_ssl.runs.reporting.comparison_views import as_text
from tests.rigs import files
from tests.rigs.jobs import Job
from tests.rigs.runs import TEACHER, TINY

CPU = torch.device("cpu")
CLIP = {"method.name": "clip", "method.text_model": "tiny", "method.tokenizer": "bytes"}
CLIP |= {"train.steps": 4, "train.batch_size": 6, "eval.batch_size": 4, "eval.every_epochs": 1}


def dense_recalls(images, texts, of_images):
    """`of_images` are each image's captions, and `texts` the features of all those in turn."""
    captions = [caption for own in of_images for caption in own]
    right = np.array([[caption in own for caption in captions] for own in of_images])
    unit = [rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in (images, texts)]
    cosines = (unit[0] @ unit[1].T).round(9)
    ways = {"image_to_text": (cosines, right), "text_to_image": (cosines.T, right.T)}
    return {
        f"{way}_r{k}": 100
        * np.take_along_axis(hits, np.argsort(-near, kind="stable")[:, :k], 1).any(1).mean()
        for way, (near, hits) in ways.items()
        for k in (1, 5)
    }


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=3), min_size=2, max_size=20))
def test_recalls_in_tiles_equal_those_of_the_whole_matrix(of_images):
    random = np.random.default_rng(len(of_images))
    words = [word for own in of_images for word in own]
    of_words = random.normal(size=(31, 3))
    images = np.array([of_words[own[0]] + random.normal(size=3) for own in of_images])
    part = retrieval.Captioned(
        torch.from_numpy(images),
        torch.from_numpy(of_words[words]),
        np.array(list(map(len, of_images))),
        list(map(str, words)),
        np.arange(len(images)),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retrieval, "_QUERIES_AT_ONCE", 7)
        patch.setattr(nearest, "_ROWS_AT_ONCE", 3)
        scores = retrieval.retrieve(part, World(CPU)).scores
    expected = dense_recalls(images, of_words[words], of_images)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


@pytest.mark.parametrize("value", [1.0, 0.0, float("nan")])
def test_collapsed_features_score_as_chance(value):
    same, numbers = torch.full((20, 4), value), np.arange(20)
    part = retrieval.Captioned(same, same, np.ones(20, int), list(map(str, numbers)), numbers)
    scores = retrieval.retrieve(part, World(CPU)).scores
    assert (scores["mean_recall_r1"], scores["image_to_text_r5"]) == (5, 25)


def write_table(folder, count, first_seed=0):
    """Return it, and each image's captions. Its sub-folders are classes."""
    paths = sorted(files.write_photos(folder, count, first_seed=first_seed).glob("*/*.png"))
    captions = [[f"<script>{path.stem} & co", f"an {path.parent.name}"] for path in paths]
    with (folder / "captions.csv").open("w", newline="") as file:
        rows = [(path, text) for path, own in zip(paths, captions, strict=True) for text in own]
        csv.writer(file).writerows([("path", "caption"), *rows])
    return folder / "captions.csv", captions


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-towers")
    train, _ = write_table(folder / "train", 12)
    test, captions = write_table(folder / "test", 10, first_seed=50)
    own = {"data.train": train, "eval.test": test, "run_dir": folder / "run"}
    return dist_ssl.train(TINY, CLIP | own), test, captions


def test_a_run_is_judged_by_its_recall(trained):
    run, _, _ = trained
    rows = [row for row in run.metrics if "loss" not in row]
    assert [row["step"] for row in rows] == [0, 2, 4]
    top = max(rows, key=lambda row: row["mean_recall_r1"])
    _, best = find_best(run.path)
    assert (best.step, best.score) == (top["step"], top["mean_recall_r1"])
    page = (run.path / "report.html").read_text()
    assert "Mean recall at 1 went from" in page and "Recall from text" in page
    assert "&lt;script&gt;" in page and "<script" not in page
    comparison = compare_runs([run.path])
    assert comparison.rows[0]["best"]["mean_recall_r1"] == best.score
    assert "mean recall at 1" in as_text(comparison)


def test_eval_and_search_agree_with_the_features(trained, tmp_path):
    run, table, captions = trained
    vectors = dist_ssl.embed(run, table, tmp_path / "vectors").path
    rows = pq.read_table(vectors)
    images = np.stack(rows["embedding"].to_numpy()).astype(float)
    encode = open_model(run).text_encoder(Hardware(Train(precision="fp32"), CPU)).encode
    texts = encode([caption for own in captions for caption in own]).numpy()
    scores = dist_ssl.evaluate(run)
    expected = dense_recalls(images, texts, captions)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert (scores["test_samples"], scores["captions"]) == (10, 20) and "knn_top1" not in scores

    cosines = images @ texts[0] / np.linalg.norm(images, axis=1) / np.linalg.norm(texts[0])
    (match,) = dist_ssl.search(
        run.path / "backbone.safetensors", vectors, text=captions[0][0], top=1
    )
    assert match.path == rows["path"][cosines.argmax()].as_py()
    assert match.cosine == pytest.approx(cosines.max(), abs=1e-5)

    prompts = ["an {}", "{} {0}"]
    scores = dist_ssl.evaluate(run, {"eval.test": table.parent, "eval.prompts": prompts})
    of_prompts = [
        encode([prompt.replace("{}", name) for name in files.CLASSES]) for prompt in prompts
    ]
    classes = torch.nn.functional.normalize(sum(map(torch.nn.functional.normalize, of_prompts)))
    predicted = np.array(files.CLASSES)[(images @ classes.numpy().T).argmax(1)]
    truth = [path.partition("/")[0] for path in rows["path"].to_pylist()]
    assert scores["zero_shot_top1"] == pytest.approx(100 * (predicted == truth).mean())


def test_all_scores_are_the_same_on_three_ranks(trained):
    """Two blocks of images, so one rank has none."""
    run, table, _ = trained
    own = [f"eval.train={table.parent}", "eval.batch_size=6", "eval.probe_epochs=1"]
    model = [run.path / "best.safetensors", f"eval.test={table}"]
    scores = dist_ssl.evaluate(model[0], [model[1], *own])
    assert scores.keys() >= {"text_to_image_r5", "zero_shot_top1", "knn_top1", "linear_top1"}
    assert json.loads(Job("eval", *model, *own, ranks=3).succeeds().stdout) == scores


def test_what_cannot_be_scored_is_refused(trained, shards, tmp_path):
    run, table, _ = trained

    def refused(words, settings, model=run):
        with pytest.raises(dist_ssl.UserError, match=words):
            dist_ssl.evaluate(model, settings)

    refused("classes with names", {"eval.test": shards})
    refused("fewer than two classes, and no captions", {"eval.test": table.parent / "ant"})
    refused("no captions in alt", {"eval.text_field": "alt"})
    refused("each needs {}", {"eval.prompts": "a photo"})
    refused("no text tower", {"eval.train": shards, "eval.prompts": "a {}"}, TEACHER)
    refused("no effect", {"eval.train": shards, "data.text_field": "alt"}, TEACHER)
    for own, words in (
        ({"data.text_field": "a"}, "trains with no captions"),
        (CLIP, "needs captions"),
    ):
        with pytest.raises(dist_ssl.UserError, match=words):
            dist_ssl.train(TINY, own | {"data.train": shards, "run_dir": tmp_path / words})


def test_a_resume_refuses_other_captions(tmp_path, capfd):
    table, _ = write_table(tmp_path / "set", 6)
    own = CLIP | {"data.train": table, "eval.test": table, "run_dir": tmp_path / "run"}
    dist_ssl.train(TINY, own | {"train.stop_at_step": 1})
    assert "data.train holds images that are scored" in capfd.readouterr().err
    table.write_text(table.read_text().replace("an ant", "an emmet"))
    with pytest.raises(dist_ssl.UserError, match="in its images or captions"):
        dist_ssl.train(TINY, own)


def test_training_on_a_data_set_in_python(tmp_path):
    items = [(files.picture(number), [f"a {number}", f"b {number}"]) for number in range(6)]
    own = CLIP | {"run_dir": tmp_path, "eval.every_epochs": 0}
    assert dist_ssl.train(TINY, own | {"train.stop_at_step": 1}, dataset=items).step == 1
    items[3][1].append("c")
    with pytest.raises(dist_ssl.UserError, match="captions"):
        dist_ssl.train(TINY, own, dataset=items)


def test_wandb_gets_the_sheet_with_its_captions(trained, monkeypatch):
    wandb = SimpleNamespace(Image=lambda path, caption: caption)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    logged, sheet = [], trained[0].path / "pictures/captions-00000004.jpg"
    wandb_client.apply(SimpleNamespace(log=logged.append), ["picture", "captions", str(sheet), 4])
    lines = logged[0]["captions"].splitlines()
    assert len(lines) == 6 and set(lines) <= {caption for own in trained[2] for caption in own}
