import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import dist_ssl
from dist_ssl import Clock
from dist_ssl.config.loading import build_config
from dist_ssl.errors import UserError
from dist_ssl.methods import build_method
from tests.rigs.runs import TINY, assert_same_state, final_state, train


def test_a_method_must_be_a_method():
    with pytest.raises(UserError, match="subclass of Method"):
        build_method(build_config({}, ["method.name=torch.nn:Linear"]).method, 8)


def test_the_teacher_is_a_moving_average(tmp_path, shards):
    settings, states = (
        ["method.name=byol", "method.teacher_momentum=0.6", "train.precision=fp64"],
        [],
    )
    for step in (5, 6):
        train(tmp_path, shards, *settings, f"train.stop_at_step={step}").succeeds()
        states.append(final_state(tmp_path))
    for teacher, student in (
        ("teacher.0", "backbone.0"),
        ("method.teacher_projector.0", "method.projector.0"),
    ):
        halfway = 0.8 * states[0][f"{teacher}.weight"] + 0.2 * states[1][f"{student}.weight"]
        assert_close(states[1][f"{teacher}.weight"], halfway, rtol=0, atol=1e-14)
    assert (
        json.loads((tmp_path / "checkpoints/step-00000006/state.json").read_text())["evaluated"]
        == "backbone"
    )


def test_dinos_centre_and_schedules():
    settings = [
        "method.teacher_temperature=0.08",
        "method.teacher_warmup_epochs=2",
        "method.out_dim=6",
    ]
    dino = build_method(
        build_config({}, ["method.name=dino", "method.hidden_dim=8", *settings]).method, 4
    )
    clocks = [Clock(step, 100, 10) for step in (0, 10, 50)]
    assert list(map(dino.teacher_temperature_at, clocks)) == pytest.approx([0.04, 0.06, 0.08])
    assert [dino.learning_rate("prototypes", clock, 1, 2) for clock in clocks] == [0, 1, 1]
    views = list(torch.randn(2, 5, 4))
    dino(views, views, replace(clocks[0], values={"teacher_temperature": torch.tensor(0.04)}))
    logits = dino.teacher_prototypes(dino.teacher_projector(torch.cat(views)))
    assert_close(dino.centre, 0.1 * logits.mean(0))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("FollowsNobody", "no teacher_momentum"),
        ("NormsInEncode", "a head with batch norm"),
        ("FillsInOneView", "Set views.main_crops=1"),
    ],
)
def test_a_method_that_would_go_wrong_in_silence_is_refused(tmp_path, shards, name, words):
    settings = {"run_dir": tmp_path, "data.train": shards, "views.size": 32}
    settings |= {"model.backbone": "timm/test_vit", "method.name": f"tests.rigs.plugins:{name}"}
    with pytest.raises(UserError, match=words):
        dist_ssl.train(TINY, settings)


@pytest.mark.parametrize("setting", ["data.pairs=true", "views.small_crops=2"])
def test_a_single_view_goes_with_no_others(setting):
    with pytest.raises(UserError, match=f"single view.*Set {setting.partition('=')[0]}"):
        build_config({}, ["views.main_crops=1", setting])


def test_a_method_may_take_a_single_view(tmp_path, shards):
    settings = {"run_dir": tmp_path, "data.train": shards, "views.size": 32, "train.steps": 2}
    settings |= {"model.backbone": "timm/test_vit", "views.main_crops": 1, "train.chunk_size": 5}
    run = dist_ssl.train(TINY, settings | {"method.name": "tests.rigs.plugins:FillsInOneView"})
    row = next(row for row in run.metrics if "loss" in row)
    assert {"spread", "other_similarity"} <= row.keys() and "partner_similarity" not in row
    report = (tmp_path / "report.html").read_text()
    assert "Augmented views" in report and "other_similarity" in report
    assert Image.open(tmp_path / "pictures/pairs.jpg").height == 96


def test_a_method_written_for_the_first_release_runs_unchanged(tmp_path, shards):
    settings = ["method.name=tests.rigs.plugins:Whitening", "train.precision=fp64", "train.steps=4"]
    train(tmp_path / "alone", shards, *settings).succeeds()
    train(tmp_path / "moved", shards, *settings, "train.stop_at_step=2", ranks=3).succeeds()
    train(tmp_path / "moved", shards, *settings).succeeds()
    assert_same_state(tmp_path / "alone", tmp_path / "moved", 1e-8)
    assert final_state(tmp_path / "moved")["method.calls"] == 4
