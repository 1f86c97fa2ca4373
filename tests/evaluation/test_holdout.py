"""With no eval.test, a fixed fifth of each class is scored."""

import math
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dist_ssl
from dist_ssl.evaluation import probe
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.holdout import held_out
from dist_ssl.evaluation.scoring import score
from tests.rigs import files
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import TINY


def test_a_fifth_of_each_class_and_never_the_whole_of_one():
    sizes = [1, 2, 3, 7, 8, 100]
    labels = np.repeat(range(6), sizes)
    held = held_out(labels, np.arange(len(labels)))
    assert np.bincount(labels[held]).tolist() == [0, 1, 1, 1, 2, 20]
    assert np.ptp(held[-100:].nonzero()) > 50


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1))
def test_copies_stay_together_whatever_their_pixels_or_labels(rows):
    labels, fingerprints = np.array(rows).T
    held = held_out(labels, fingerprints)
    assert not held.all() and not set(fingerprints[held]) & set(fingerprints[~held])
    assert np.array_equal(held, held_out(labels, 99 - fingerprints))


def scores(world, run, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_LEAST_STEPS", 1)
        return score(run, [f"eval.train={data}", "eval.batch_size=16"], world)


def test_the_same_scores_on_any_number_of_ranks(tmp_path, unbroken, photos):
    shutil.copytree(photos, tmp_path / "data")
    shutil.copytree(photos / "bee", tmp_path / "data/bee/again")
    (alone,), spread = (on_ranks(ranks, scores, unbroken, tmp_path / "data") for ranks in (1, 3))
    assert spread == [alone] * 3
    assert (alone["train_samples"], alone["test_samples"], alone["overlap"]) == (96, 24, 0)
    for kind in ("knn", "linear"):
        share = alone[f"{kind}_top1"] / 100
        assert alone[f"{kind}_error"] == pytest.approx(100 * math.sqrt(share * (1 - share) / 24))


def test_a_run_extracts_once_and_scores_as_eval_does(tmp_path, shards, photos, monkeypatch):
    passes, blocks = [], Extractor.blocks
    monkeypatch.setattr(probe, "_LEAST_STEPS", 1)
    monkeypatch.setattr(Extractor, "blocks", lambda *a, **k: passes.append(1) or blocks(*a, **k))
    settings = {"run_dir": tmp_path, "data.train": shards, "eval.train": photos, "train.steps": 2}
    run = dist_ssl.train(TINY, settings | {"seed": 3})
    assert len(passes) == 2
    found, row = dist_ssl.evaluate(run), run.metrics[-1]
    assert (found["knn_top1"], found["knn_error"]) == (row["knn_top1"], row["knn_error"])


def test_classes_of_one_image_cannot_be_scored(tmp_path, unbroken):
    with pytest.raises(Unscorable, match="no class with two different images"):
        dist_ssl.evaluate(unbroken, {"eval.train": files.write_photos(tmp_path, 3)})
