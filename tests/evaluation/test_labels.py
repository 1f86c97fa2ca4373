"""A score is given only when both sets' labels are known to mean the same, and they are apart."""

import copy
import pickle
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dist_ssl import load_backbone
from dist_ssl.config.loading import build_config
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation import knn, probe
from dist_ssl.evaluation.classes import Labels, Unscorable, match_classes
from dist_ssl.evaluation.labelled import Labelled, open_labelled_sets
from dist_ssl.evaluation.scoring import rows_apart, score
from dist_ssl.models.backbones import ConvNet
from tests.rigs import files
from tests.rigs.jobs import on_ranks

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_probe(monkeypatch):
    monkeypatch.setattr(probe, "_LEAST_STEPS", 1)


def scores(world, run, bank, test, *settings):
    return score(run, [f"eval.train={bank}", f"eval.test={test}", *settings], world)


def plain(label, shade):
    """Each of twelve classes has a colour of its own."""
    colour = list(product((20, 120, 220), (20, 220), (20, 220)))[label]
    return files.encode(Image.new("RGB", (16, 16), tuple(level + shade for level in colour)))


@pytest.fixture
def numbered(tmp_path):
    members = []
    for label, shade in product(range(12), (0, 2)):
        key = f"{label}-{shade}"
        members += [(f"{key}.png", plain(label, shade)), (f"{key}.cls", b"%d" % label)]
    (tmp_path / "bank.tar").write_bytes(files.tar_bytes(members))
    return tmp_path / "bank.tar"


def test_folders_named_by_number_match_those_numbers(tmp_path, unbroken, numbered):
    for label in range(12):
        (tmp_path / f"test/{label}").mkdir(parents=True)
        (tmp_path / f"test/{label}/a.png").write_bytes(plain(label, 1))
    pack(tmp_path / "test", tmp_path / "packed", 25, None)
    for test in ("test", "packed"):
        found = scores(World(CPU), unbroken, numbered, tmp_path / test, "eval.k=1")
        assert (found["knn_top1"], found["overlap"]) == (100, 0)
        assert list(found["linear_per_class"]) == list(map(str, range(12)))


def test_mistakes_inside_shards_are_refused(tmp_path, unbroken, numbered, photos):
    pack(files.write_photos(tmp_path / "deep/all", 6).parent, tmp_path / "one", 25, None)
    pack(files.write_photos(tmp_path / "typo", 6, ("ant", "bea")), tmp_path / "misspelt", 25, None)
    for bank, test, message in (
        (numbered, photos, "bank.tar. has class numbers with no names.*ant, bee, cat"),
        (photos, numbered, "bank.tar. has class numbers with no names.*ant, bee, cat"),
        (tmp_path / "one", tmp_path / "one", "the one class all"),
        (photos, tmp_path / "misspelt", "lacks: bea. Is bea meant to be bee"),
    ):
        with pytest.raises(Unscorable, match=message) as caught:
            scores(World(CPU), unbroken, bank, test)
    assert pickle.loads(pickle.dumps(caught.value)).shared


@pytest.mark.parametrize(
    ("bank", "test", "message"),
    [
        (["all/ant", "all/bee"], ["all/ant"], "/bank. has the one class all.*further down"),
        (["train/ant", "val/ant"], ["val/ant"], "/bank holds the splits train, val"),
        (["ant", "bee"], ["all/ant"], "/test. has classes.*lacks: all.*further down"),
        (["ant", "bee"], ["ant", "Bee"], "lacks: Bee. Is Bee meant to be bee"),
        (["ant", "bee"], ["."], "/test. has no labels"),
    ],
)
def test_mistakes_in_folders_are_refused_from_the_listing(tmp_path, bank, test, message):
    files.write_photos(tmp_path / "bank", 4, bank)
    files.write_photos(tmp_path / "test", 4, test)
    config = build_config({"eval": {"train": f"{tmp_path}/bank", "test": f"{tmp_path}/test"}})
    with pytest.raises(Unscorable, match=message):
        open_labelled_sets(config, World(CPU))


@given(st.sets(st.integers(0, 500), min_size=2), st.integers(1, 4))
def test_a_number_means_the_same_however_it_is_spelt(numbers, digits):
    spelt = {f"{number:0{digits}d}": number for number in sorted(numbers)[1:]}
    names, places = match_classes(Labels("bank", numbers), Labels("test", spelt))
    assert all(names[places[text]] == names[places[n]] == str(n) for text, n in spelt.items())


def test_a_copy_of_the_bank_is_scored_by_the_other_images(tmp_path, unbroken, capsys):
    paths = sorted(files.write_photos(tmp_path / "bank", 60, ("x", "y", "z")).rglob("*.png"))
    pack(tmp_path / "bank", tmp_path / "copy", 25, None)
    arguments = (unbroken, tmp_path / "bank", tmp_path / "copy", "eval.k=1", "eval.batch_size=7")
    found = scores(World(CPU), *arguments)
    assert "60 of the 60 images of eval.test are in eval.train" in capsys.readouterr().err
    model, preprocess = load_backbone(unbroken)
    unit = torch.nn.functional.normalize(model(torch.stack(list(map(preprocess, paths)))))
    nearest = (unit @ unit.T).fill_diagonal_(-1).argmax(1)
    expected = 100 * np.mean(
        [paths[n].parent == path.parent for n, path in zip(nearest, paths, strict=True)]
    )
    assert found["knn_top1"] == pytest.approx(expected) and expected < 60
    assert (found["overlap"], found["linear_test_samples"]) == (60, 12)


def test_overlap_is_the_same_on_any_number_of_ranks(tmp_path, unbroken, photos, test_photos):
    shutil.copytree(test_photos, tmp_path / "test")
    shutil.copytree(photos / "bee", tmp_path / "test/bee/again")
    arguments = (unbroken, photos, tmp_path / "test", "eval.batch_size=16")
    (alone,), spread = (on_ranks(ranks, scores, *arguments) for ranks in (1, 3))
    assert spread == [alone] * 3
    assert (alone["overlap"], alone["linear_test_samples"]) == (30, 45 + 6)


@given(*[st.lists(st.tuples(st.integers(0, 2), st.integers(0, 30)), min_size=1)] * 2)
def test_the_probe_is_never_scored_on_what_it_trained_on(first, second):
    bank, test = (
        Labelled(None, rows[:, 0], len(rows), rows[:, 1].clone())
        for rows in map(torch.tensor, (first, second))
    )
    trained, scored = rows_apart(bank, test)
    in_bank, in_test = (set(side.fingerprints.tolist()) for side in (bank, test))
    trained, scored = (
        set(bank.fingerprints[trained].tolist()),
        set(test.fingerprints[scored].tolist()),
    )
    assert scored and not trained & scored
    assert trained >= in_bank - in_test and scored >= in_test - in_bank


def test_k_suits_the_bank_and_is_reported(unbroken, photos, test_photos, capsys):
    suited = [knn.neighbour_count(None, *sizes) for sizes in ((50_000, 10), (350, 10), (350, 70))]
    assert suited == [200, 18, 5]
    assert scores(World(CPU), unbroken, photos, test_photos, "eval.k=500")["knn_k"] == 90
    assert "k = 90" in capsys.readouterr().err


def test_scores_from_a_mapping_and_a_module_that_stays_as_it_was(unbroken, photos, test_photos):
    module = ConvNet()
    before = copy.deepcopy(module.state_dict())
    overrides = {"eval.train": photos, "eval.test": [test_photos], "eval.k": None}
    found = score(unbroken, overrides, World(CPU), module)
    assert found == scores(World(CPU), unbroken, photos, test_photos, "eval.k=9")
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    with pytest.raises(UserError, match="seed is fixed by the run"):
        score(unbroken, overrides | {"seed": 1}, World(CPU))
