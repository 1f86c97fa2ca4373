"""Labels on their way from each kind of data to the loss."""

import json

import pytest
import torch
from torch.testing import assert_close

import dist_ssl
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.methods import supcon
from tests import dense
from tests.rigs.files import encode, picture, tar_bytes, write_parquet, write_photos
from tests.rigs.runs import METHODS, TINY
from tests.rigs.steps import bare_step, random_batch

NAMES = ["ant", None, "bee", "ant", None, None, "bee", "cat"]
IMAGES = [encode(picture(seed)) for seed in range(8)]
QUIET = {"eval.every_epochs": 0, "train.batch_size": 8, "train.steps": 2, "method.name": "supcon"}


def as_csv(folder, names):
    for number, image in enumerate(IMAGES):
        (folder / f"{number}.png").write_bytes(image)
    lines = [f"{number}.png,{name or ''}" for number, name in enumerate(names)]
    (folder / "a.csv").write_text("\n".join(["path,kind", *lines]))
    return {"data.train": folder / "a.csv", "data.label_field": "kind"}, None


def as_parquet(folder, names):
    images = [(f"{number}.png", image) for number, image in enumerate(IMAGES)]
    return {"data.train": write_parquet(folder / "a.parquet", images, names)}, None


def as_tars(folder, names):
    for number, name in enumerate(names):
        members = [("a.png", IMAGES[number]), ("a.json", json.dumps({"kind": name}).encode())]
        (folder / f"{number}.tar").write_bytes(tar_bytes(members))
    return {"data.train": folder / "*.tar", "data.label_field": "kind"}, None


def as_objects(_, names):
    return {}, list(zip(IMAGES, names, strict=True))


def train(folder, data, more=None):
    settings, dataset = data
    settings = QUIET | settings | {"run_dir": folder / "run"} | (more or {})
    return dist_ssl.train(TINY, settings, dataset=dataset)


@pytest.fixture
def class_sizes(monkeypatch):
    """Of the last batch: how many images have no label, then the size of each class."""
    sizes, loss = [], supcon.supervised_contrastive_loss

    def watched(projections, labels, **settings):
        counts = labels[labels >= 0].unique(return_counts=True)[1]
        sizes[:] = [int((labels < 0).sum()), *sorted(counts.tolist())]
        return loss(projections, labels, **settings)

    monkeypatch.setattr(supcon, "supervised_contrastive_loss", watched)
    return sizes


@pytest.mark.parametrize("write", [as_csv, as_parquet, as_tars, as_objects])
def test_a_few_names_are_used_and_a_resume_needs_the_same(tmp_path, write, class_sizes):
    with pytest.raises(UserError, match=r"supcon needs labels, and \S+ has none"):
        train(tmp_path, write(tmp_path, [None] * 8))
    with pytest.raises(UserError, match="has the one class ant"):
        train(tmp_path, write(tmp_path, ["ant"] * 8))
    train(tmp_path, write(tmp_path, NAMES), {"train.stop_at_step": 1})
    assert class_sizes == [3, 1, 2, 2]
    with pytest.raises(UserError, match=r"own data and labels|has changed"):
        train(tmp_path, write(tmp_path, [*NAMES[:-1], "bee"]))
    with pytest.raises(UserError, match=r"data\.label_field was"):
        train(tmp_path, write(tmp_path, NAMES), {"data.label_field": "other"})
    assert train(tmp_path, write(tmp_path, NAMES)).state == "finished"


def test_classes_of_several_sources_are_matched_by_name(tmp_path, class_sizes):
    first = write_photos(tmp_path / "first", 4, ("ant", "bee"))
    second = write_photos(tmp_path / "second", 3, ("bee",))
    picture(9).save(second / "unlabelled.png")
    train(tmp_path, ({"data.train": [first, second]}, None))
    assert class_sizes == [1, 2, 5]


def test_labels_stay_with_their_images_when_each_view_has_other_chunks():
    settings = [*METHODS["supcon"], "train.precision=fp64", "train.chunk_size=5"]
    step = bare_step(World(torch.device("cpu")), *settings, "views.small_crops=0")
    result = step(random_batch(step))
    assert_close(result.loss, dense.supcon(result.projections, torch.arange(14) % 3, 0.1).mean())
