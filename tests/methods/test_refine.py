"""The anchor of `refine`: its loss, its frozen teacher, and the runs that have none."""

import numpy as np
import pytest
import torch
from scipy.ndimage import uniform_filter
from scipy.spatial.distance import cdist

import dist_ssl
from dist_ssl.config.changes import as_begun
from dist_ssl.config.loading import load_config, stored_config
from dist_ssl.distributed.world import World
from dist_ssl.methods.refine import anchor_losses
from tests.rigs.runs import TINY, final_state
from tests.rigs.steps import bare_step

ANCHORED = {"method.name": "refine", "method.anchor_weight": 10}
VIT = {"model.backbone": "timm/test_vit", "model.args": {"depth": 1, "patch_size": 4}}


def test_the_loss_is_the_gap_to_the_cosines_of_mirrored_and_smoothed_patches():
    student, teacher = np.random.default_rng(0).normal(size=(2, 3, 4, 4, 5))
    upright = teacher[:, :, ::-1]
    targets = (upright + uniform_filter(upright, (1, 3, 3, 1), mode="nearest")) / 2
    ours, theirs = (
        np.array([cdist(rows, rows, "cosine") for rows in grids.reshape(3, 16, 5)])
        for grids in (student, targets)
    )
    losses = anchor_losses(*(torch.from_numpy(grids).flatten(1, 2) for grids in (student, teacher)))
    np.testing.assert_allclose(losses, np.linalg.norm(ours - theirs, axis=(1, 2)))


def train(run_dir, shards, settings):
    common = {"run_dir": run_dir, "data.train": shards, "train.steps": 6, "eval.every_epochs": 0}
    return dist_ssl.train(TINY, common | ANCHORED | settings).metrics


def test_it_holds_patches_near_a_teacher_that_stays_the_start(tmp_path, shards):
    settings = VIT | {"views.small_crops": 1, "views.small_size": 8}
    held = train(run := tmp_path / "held", shards, settings)[-1]
    free = train(tmp_path / "free", shards, settings | {"method.anchor_weight": 1e-6})[-1]
    assert held["anchor_loss"] / 10 < 0.95 * free["anchor_loss"] / 1e-6
    start = bare_step(World(torch.device("cpu")), config=run / "config.yaml").state.network
    end = final_state(run)
    for name, weight in start.backbone.state_dict().items():
        assert end[f"teacher.{name}"].equal(weight)
    assert not end["backbone.pos_embed"].equal(start.backbone.pos_embed)


@pytest.mark.parametrize(
    "settings",
    [{"model.backbone": "tests.methods.test_refine:Flat"}, VIT | {"views.token_drop": 0.5}],
)
def test_a_student_with_no_grid_of_patches_trains_without_it(tmp_path, shards, settings):
    plain = train(tmp_path / "plain", shards, settings | {"method.anchor_weight": 0})
    anchored = train(tmp_path / "anchored", shards, settings)
    assert [row["loss"] for row in anchored] == [row["loss"] for row in plain]


class Flat(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 8))


def test_an_adapt_run_that_began_without_it_goes_on_without_it():
    wanted = load_config("adapt")
    saved = wanted.meanings()[1].saved()
    del saved["method"]["anchor_weight"]
    begun, lines = as_begun(stored_config(saved), wanted)
    assert wanted.method.anchor_weight and not begun.method.anchor_weight
    assert "method.anchor_weight=0.0" in lines[0]
    assert load_config("adapt", ["method.name=simclr"]).method.name == "simclr"
