"""With no eval.test, few images are cross-validated, and of many a fixed fifth is scored."""

import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dist_ssl
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import holdout, probe
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.holdout import folds_of, held_out
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import Labelled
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


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 30)), min_size=1))
def test_no_fold_holds_a_copy_from_another_or_the_whole_of_a_class(rows):
    labels, fingerprints = np.array(rows).T
    folds = folds_of(labels, fingerprints)
    assert len(set(zip(fingerprints, folds, strict=True))) == len(set(fingerprints))
    firsts = np.unique(fingerprints, return_index=True)[1]
    for label in set(labels[firsts]):
        own = folds[firsts][labels[firsts] == label]
        assert own.tolist() == [-1] if len(own) == 1 else np.ptp(np.bincount(own, minlength=5)) <= 1


def test_the_error_of_cross_validation_covers_its_spread_over_fresh_labelled_sets():
    generator = torch.Generator().manual_seed(0)
    labels, centres = torch.arange(150) % 5, 0.35 * torch.randn(5, 32, generator=generator)
    found = []
    for _ in range(200):
        features = centres[labels] + torch.randn(150, 32, generator=generator)
        whole = Labelled(features, labels, 150, torch.arange(150), folds=labels, distinct=150)
        found.append(knn_accuracy(whole, whole, 5, None, World(torch.device("cpu"))))
    errors = np.array([whole.error(top1, 150) for top1 in found])
    assert (np.abs(found - np.mean(found)) < 2 * errors).mean() >= 0.94
    assert errors.mean() < 1.3 * np.std(found)


def scores(world, run, data, most_for_folds):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(probe, "_LEAST_STEPS", 1)
        patch.setattr(holdout, "MOST_FOR_CROSS_VALIDATION", most_for_folds)
        return score(run, [f"eval.train={data}", "eval.batch_size=16"], world)


def both_ways(world, run, data):
    return [scores(world, run, data, most) for most in (100, 2000)]


def test_the_same_scores_on_any_number_of_ranks(tmp_path, unbroken, photos):
    data = shutil.copytree(photos, tmp_path / "data")
    shutil.copytree(photos / "bee", data / "bee/again")
    files.write_photos(data, 1, ["lone"], first_seed=500)
    alone = both_ways(World(torch.device("cpu")), unbroken, data)
    assert on_ranks(3, both_ways, unbroken, data) == [alone] * 3
    counts = ("train_samples", "test_samples", "linear_test_samples", "overlap")
    assert [[found[key] for key in counts] for found in alone] == [
        [97, 24, 24, 0],
        [121, 120, 120, 0],
    ]
    for found, images, factor in zip(alone, (18, 90), (100, 125), strict=True):
        for kind in ("knn", "linear"):
            share = found[f"{kind}_top1"] / 100
            expected = factor * math.sqrt(share * (1 - share) / images)
            assert found[f"{kind}_error"] == pytest.approx(expected) and 0.4 < share < 1


def test_random_labels_score_by_chance_though_every_image_has_a_copy(tmp_path, unbroken):
    files.write_photos(tmp_path, 60, ("x", "y", "z"))
    for name in "xyz":
        shutil.copytree(tmp_path / name, tmp_path / name / "again")
    found = scores(World(torch.device("cpu")), unbroken, tmp_path, 2000)
    assert found["test_samples"] == 120 and max(found["knn_top1"], found["linear_top1"]) < 50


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
