import pytest

import dist_ssl
from dist_ssl.config.loading import load_config
from dist_ssl.job.monitoring.alarms import Alarms
from dist_ssl.training.schedule import Schedule
from tests.rigs.runs import TINY


def titles(rows, *settings, earlier=()):
    schedule = Schedule(load_config(TINY, ["train.steps=1000", *settings]), steps_per_epoch=4)
    alarms = Alarms(schedule, 0, False, earlier)
    return [(row["step"], title) for row in rows for title, _ in alarms.new_in(row)]


def losses(by_step):
    steady = {"loss_worst": 3.0, "data_wait": 0, "images_per_s": 100}
    return [{"step": step, "loss": by_step(step), **steady} for step in range(10, 200, 10)]


def test_a_loss_that_stays_above_its_worst_level_after_the_warm_up():
    assert titles(losses(lambda step: 3.1 if step <= 60 or step == 100 else 2)) == []
    assert titles(losses(lambda step: 2 if step < 100 else 3.5)) == [
        (120, "The loss is above its worst level")
    ]


def ranks(*values, every=1):
    return [{"step": step * every, "effective_rank": value} for step, value in enumerate(values)]


def test_a_rank_that_halves_counts_from_pretrained_weights_or_after_the_early_dip():
    lost, pretrained = "The features have lost rank", "model.init=pretrained"
    assert titles(ranks(112, 90, 70, 40), pretrained) == [(3, lost)]
    assert titles(ranks(112, 80, 40, 35, 50, 90, every=100)) == []
    assert titles(ranks(112, 40, 60, 90, 100, 45, every=100)) == [(500, lost)]
    assert titles([{**ranks(18)[0], "knn_top1": 50}], pretrained, earlier=ranks(112)) == []


def test_a_rank_may_fall_under_labels_or_masks():
    for method in ("classify", "segment"):
        assert titles(ranks(77, 34, 3), f"method.name={method}", "method.out_dim=null") == []


def test_a_rank_that_falls_to_a_few_even_across_a_resume():
    assert titles(ranks(6, 5, 40, 25, 12)) == []
    assert titles(ranks(112, 30, 5, 4)) == [(2, "The features have lost rank")]
    assert titles(ranks(5), earlier=ranks(112)) == [(0, "The features have lost rank")]


@pytest.mark.parametrize("method", ["byol", "simsiam"])
def test_a_collapse_is_warned_of_where_the_loss_hides_it(tmp_path, shards, method, capsys):
    settings = {"run_dir": tmp_path, "data.train": shards, "method.name": method}
    run = dist_ssl.train(TINY, settings | {"model.backbone": "tests.rigs.plugins:Flat"})
    assert capsys.readouterr().err.count("projections have collapsed") == 1
    assert run.state == "finished" and "collapsed" in (tmp_path / "report.html").read_text()
