"""What a run does when its batch does not fit."""

import re
from types import SimpleNamespace

import psutil
import pytest

import dist_ssl
from tests.rigs.jobs import Job, status
from tests.rigs.runs import TINY, assert_same_state, train

SMALL, UNNORMED = (f"model.backbone=tests.rigs.plugins:{name}" for name in ("Small", "Unnormed"))


def test_with_batch_norm_one_message_gives_a_size_that_fits(tmp_path, shards):
    command, options = ["train", TINY, f"data.train={shards}", SMALL], {"cwd": tmp_path, "ranks": 2}
    Job(*command, "train.stop_at_step=2", **options).succeeds()
    options["env"] = {"FITS": 6}
    message = Job(*command, **options).fails()
    assert "measured to fit" in message and "part of the recipe" in message
    job = Job(*command, re.search(r"train.chunk_size=\d+", message)[0], **options).succeeds()
    assert "train.chunk_size was None and is now 4" in job.stderr
    (run_dir,) = (tmp_path / "runs").iterdir()
    assert status(run_dir)["state"] == "finished"


def test_without_batch_norm_the_run_picks_a_size_and_is_the_same(tmp_path, shards):
    settings = [UNNORMED, "train.precision=fp64"]
    train(tmp_path / "whole", shards, *settings).succeeds()
    job = train(tmp_path / "fitted", shards, *settings, ranks=2, env={"FITS": 6}).succeeds()
    assert "chunks hold 4 images" in job.stderr
    assert_same_state(tmp_path / "whole", tmp_path / "fitted", 1e-8)
    assert "views.size" in train(tmp_path / "never", shards, *settings, env={"FITS": 2}).fails()


def test_a_cpu_run_keeps_within_the_machines_memory(tmp_path, shards, monkeypatch, capsys):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=300_000))
    dist_ssl.train(TINY, [f"run_dir={tmp_path}", f"data.train={shards}", UNNORMED, "train.steps=1"])
    assert re.search(r"chunks hold [47] images", capsys.readouterr().err)


def test_a_head_that_is_too_large_names_its_settings(tmp_path, shards):
    huge = ["method.hidden_dim=16000000", "method.out_dim=16000000", SMALL]
    with pytest.raises(dist_ssl.UserError, match=r"method\.hidden_dim or method\.out_dim"):
        dist_ssl.train(TINY, [f"run_dir={tmp_path}", f"data.train={shards}", *huge])
