"""Faults that must cost no step, and advice that must keep the run."""

import errno
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

import dist_ssl
from dist_ssl.job.monitoring.monitor import Monitor
from dist_ssl.runs import checkpoints
from tests.rigs import files, jobs
from tests.rigs.jobs import Job, column, status, wait_for_step
from tests.rigs.runs import LONG, TINY, arguments, assert_same_state, train

TROUBLED = "method.name=tests.rigs.plugins:Troubled"


def test_a_dead_reader_and_a_hang_up_under_nohup_stop_nothing_and_ctrl_c_saves(tmp_path, shards):
    command = ["nohup", sys.executable, "-m", "dist_ssl", *arguments(tmp_path, shards, *LONG)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            wait_for_step(tmp_path, 2)
            process.stdout.close()
            process.send_signal(signal.SIGHUP)
            wait_for_step(tmp_path, max(column(tmp_path, "step")) + 20)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
        finally:
            process.kill()
    assert status(tmp_path)["state"] == "interrupted"
    assert list(checkpoints.saved(tmp_path)) == column(tmp_path, "step")[-1:]


def die_inside_the_second_save(*args):
    save_file, saves = safetensors.torch.save_file, iter(range(9))

    def save_half(tensors, path):
        save_file(tensors, path)
        if next(saves) == 3:
            os.truncate(path, 100)
            os.kill(os.getpid(), signal.SIGKILL)

    safetensors.torch.save_file = save_half
    jobs.run_cli(*args)


def test_a_kill_inside_a_save_leaves_the_checkpoint_before(tmp_path, shards, unbroken):
    settings = ["checkpoint.every_steps=3", "checkpoint.keep=1"]
    assert train(tmp_path, shards, *settings, target=die_inside_the_second_save).wait() == [-9]
    assert list(checkpoints.saved(tmp_path)) == [3] and (tmp_path / "checkpoints/.writing").exists()
    (tmp_path / "pictures/gallery.npz").write_bytes(b"cut")
    (tmp_path / "pictures/neighbours-00000000 copy.jpg").write_bytes(b"")
    assert "damaged" not in train(tmp_path, shards, *settings).succeeds().stderr
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000010"]
    assert column(tmp_path, "effective_rank") == column(unbroken, "effective_rank")
    assert_same_state(tmp_path, unbroken)
    modes = {path.stat().st_mode for path in tmp_path.glob("checkpoints/*/*")}
    assert modes == {(tmp_path / "config.yaml").stat().st_mode}


def test_a_bug_in_a_users_method_saves_the_steps_before_it(tmp_path, shards, monkeypatch):
    settings = [f"data.train={shards}", TROUBLED]
    dist_ssl.train(TINY, [f"run_dir={tmp_path}/whole", *settings])
    with monkeypatch.context() as patched, pytest.raises(KeyError, match="a bug of the user's"):
        patched.setenv("RAISE_AT", "6")
        dist_ssl.train(TINY, [f"run_dir={tmp_path}/run", *settings])
    assert list(checkpoints.saved(tmp_path / "run")) == [5]
    assert status(tmp_path / "run")["state"] == "failed"
    dist_ssl.train(TINY, [f"run_dir={tmp_path}/run", *settings])
    assert_same_state(tmp_path / "whole", tmp_path / "run")


def test_a_mount_that_cannot_rename_folders_is_refused_at_once(tmp_path, shards, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(Path, "rename", refuse)
    with pytest.raises(dist_ssl.UserError, match="renaming a folder"):
        dist_ssl.train(TINY, {"run_dir": tmp_path, "data.train": shards})
    assert not column(tmp_path, "step")


def test_the_advice_for_many_bad_files_keeps_the_run(tmp_path):
    photos, run = files.write_photos(tmp_path / "photos", 60), tmp_path / "run"
    for path in sorted(photos.rglob("*.png"))[::4]:
        path.write_bytes(b"junk")
    message = train(run, photos, ranks=2).fails()
    job = train(run, photos, re.search(r"add (\S+)\. ", message)[1]).succeeds()
    assert "Resuming" in job.stderr and column(run, "bad_samples")[-1] == 15


def test_a_presets_batch_shrinks_to_the_data_and_the_run_resumes(tmp_path, shards):
    command = [
        "cifar10/quick",
        f"run_dir={tmp_path}",
        f"data.train={shards}",
        "wandb.mode=disabled",
    ]
    job = Job("train", *command, "train.stop_at_step=2", ranks=2).succeeds()
    assert "5 steps of 61 images" in job.stderr
    assert "Resuming" in Job("train", tmp_path / "config.yaml").succeeds().stderr


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("model.backbone=timm/resnet18x", "timm has no model"),
        ("model.init=/nowhere.pt", "model.init: /nowhere.pt does not exist"),
        ("eval.test=/nowhere", "both eval.train and eval.test"),
    ],
)
def test_a_mistake_is_reported_before_the_data_is_read(tmp_path, setting, words):
    (tmp_path / "damaged.tar").write_bytes(b"junk")
    for folder in (f"run_dir={tmp_path}/run", "run_dir=null"):
        job = Job(
            "train", TINY, folder, f"data.train={tmp_path}/damaged.tar", setting, cwd=tmp_path
        )
        assert words in job.fails()


def test_a_fault_between_a_step_and_its_row_loses_no_row(tmp_path, shards, unbroken, monkeypatch):
    make_row = Monitor.row

    def as_when_a_rank_dies(monitor, *arguments):
        if monitor.state.step == 3:
            raise RuntimeError("lost")
        return make_row(monitor, *arguments)

    settings = {"run_dir": tmp_path, "data.train": shards, "checkpoint.every_steps": 2}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="lost"):
        patch.setattr(Monitor, "row", as_when_a_rank_dies)
        dist_ssl.train(TINY, settings)
    dist_ssl.train(TINY, settings)
    assert column(tmp_path, "step") == column(unbroken, "step")
