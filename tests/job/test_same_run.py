"""A run is decided by its config, seed and data."""

import numpy as np
import pytest
import torch

from dist_ssl import load_backbone
from dist_ssl.training.chunks import chunk_of
from tests.rigs.jobs import Job, column, rows, status, wait_for_step
from tests.rigs.plugins import Narrow
from tests.rigs.runs import METHODS, assert_same_state, final_state, train

VICREG = ["method.name=examples.vicreg:VICReg", "method.args.covariance=0.5"]
ALL_METHODS = {**METHODS, "vicreg": VICREG}
VIT = ["model.backbone=timm/test_vit", "views.size=32", "model.args.drop_path_rate=0.3"]
VIT += ["model.args.depth=2", "model.args.embed_dim=16"]
NARROW = "model.backbone=tests.rigs.plugins:Narrow"
# For runs whose only use is to be compared. Each method is watched in `test_any_layout`.
UNWATCHED = ["eval.every_epochs=0", "log.pictures=false"]
each_method = pytest.mark.parametrize("method", ALL_METHODS.values(), ids=ALL_METHODS)


@each_method
def test_any_layout(tmp_path, shards, method):
    settings = [NARROW, *method, "train.precision=fp64", "train.chunk_size=4"]
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    train(alone, shards, *settings).succeeds()
    # Workers take long to start, and know of a method only its views. DINO has the most of those.
    workers = f"data.workers={2 * (method is METHODS['dino'])}"
    train(moved, shards, *settings, *UNWATCHED, workers, "train.stop_at_step=5", ranks=3).succeeds()
    assert status(moved)["state"] == "paused"
    train(moved, shards, *settings, ranks=2).succeeds()
    assert column(moved, "keys") == column(alone, "keys")
    for name in ("loss", "grad_norm", "spread", "partner_similarity", "other_similarity"):
        assert column(moved, name) == pytest.approx(column(alone, name), abs=1e-8)
    assert_same_state(alone, moved, 1e-8)

    Job("export", moved, tmp_path / "model.safetensors").succeeds()
    state, prefix = final_state(moved), "teacher" if "method.name=dino" in method else "backbone"
    for source in (tmp_path / "model.safetensors", moved / "backbone.safetensors"):
        own = None if VIT[0] in method else Narrow()
        for key, value in load_backbone(source, backbone=own)[0].state_dict().items():
            assert torch.equal(value, state[f"{prefix}.{key}"].to(value.dtype))


@each_method
def test_chunks_change_nothing_without_batch_norm(tmp_path, shards, method):
    settings = [*method, *VIT, *UNWATCHED, "train.precision=fp64", "train.steps=4"]
    train(tmp_path / "whole", shards, *settings).succeeds()
    train(tmp_path / "chunked", shards, *settings, "train.chunk_size=5", ranks=2).succeeds()
    assert_same_state(tmp_path / "whole", tmp_path / "chunked", 1e-8)


@each_method
def test_killed_and_resumed_bit_for_bit(tmp_path, shards, method):
    settings = [NARROW, *method, "train.steps=14", "train.chunk_size=8", "checkpoint.every_steps=3"]
    settings += UNWATCHED
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    train(whole, shards, *settings, ranks=3).succeeds()
    with train(killed, shards, *settings, ranks=3):
        wait_for_step(killed, 7)
    assert status(killed)["state"] == "running"
    assert "Resuming" in train(killed, shards, *settings, ranks=3).succeeds().stderr
    assert column(killed, "loss") == column(whole, "loss")
    assert [row["step"] for row in rows(killed)] == list(range(1, 15))
    assert_same_state(whole, killed)


def test_a_rank_with_no_image_of_a_chunk(tmp_path, shards):
    settings = ["train.precision=fp64", "train.chunk_size=2", "train.batch_size=7", "train.steps=3"]
    settings += ["model.backbone=tests.rigs.plugins:Small", *METHODS["byol"]]
    train(tmp_path / "one", shards, *settings).succeeds()
    train(tmp_path / "three", shards, *settings, ranks=3).succeeds()
    assert_same_state(tmp_path / "one", tmp_path / "three", 1e-8)
    assert final_state(tmp_path / "one")["backbone.1.num_batches_tracked"] == 3 * 4 * 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_pauses_in_the_warmup_at_an_epochs_end_and_in_its_middle(tmp_path, shards, precision):
    settings = ["method.name=byol", "optim.warmup_epochs=0.75", f"train.precision={precision}"]
    settings += ["model.backbone=tests.rigs.plugins:Small", "model.args.dropout=0.3"]
    train(tmp_path / "whole", shards, *settings).succeeds()
    for stop, workers in ((2, 0), (4, 1), (6, 0), (6, 0), ("null", 2)):
        pause = [f"train.stop_at_step={stop}", f"data.workers={workers}"]
        train(tmp_path / "paused", shards, *settings, *pause).succeeds()
        assert status(tmp_path / "paused")["step"] == (10 if stop == "null" else stop)
    for name in ("keys", "lr", "loss"):
        assert column(tmp_path / "paused", name) == column(tmp_path / "whole", name)
    assert_same_state(tmp_path / "whole", tmp_path / "paused")


def test_watching_a_run_does_not_change_it(tmp_path, shards, unbroken):
    off = ["eval.every_epochs=0", "log.health=false", "log.pictures=false"]
    on = [
        f"eval.train={shards}",
        f"eval.test={shards}",
        "eval.every_epochs=0.5",
        "log.profile_at_step=2",
    ]
    for name, settings in (("off", off), ("on", on)):
        train(tmp_path / name, shards, *settings).succeeds()
        assert_same_state(tmp_path / name, unbroken)
    assert not rows(tmp_path / "off", "spread") and not rows(tmp_path / "off", "effective_rank")
    assert [row["step"] for row in rows(tmp_path / "on", "knn_top1")] == [0, 2, 4, 6, 8, 10]
    assert [row["step"] for row in rows(unbroken, "effective_rank")] == [0, 4, 8, 10]
    assert "aten::convolution" in (tmp_path / "on/profile/step-00000002.json").read_text()


def test_another_seed_is_another_run(tmp_path, shards, unbroken):
    train(tmp_path, shards, "seed=1").succeeds()
    assert column(tmp_path, "keys") != column(unbroken, "keys")


def test_the_views_of_an_image_have_other_chunk_mates():
    first, second = (chunk_of(np.arange(256), view, 32) for view in (0, 1))
    assert set(np.bincount(first)) == set(np.bincount(second)) == {8}
    assert len(set(zip(first, second, strict=True))) == 256
