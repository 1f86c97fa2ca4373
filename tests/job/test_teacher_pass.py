"""`teacher_pass: once`: the stored features are the teacher's, and only a cache."""

import os
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import dist_ssl
from dist_ssl.config.text import read_override
from dist_ssl.methods.distill import Distill
from tests.rigs import files
from tests.rigs.jobs import Job, column, status, wait_until
from tests.rigs.runs import METHODS, TEACHER, TINY, arguments, assert_same_state, train

SETTINGS = [*METHODS["distill-once"], "train.batch_size=50", "train.steps=6", "eval.every_epochs=0"]
SETTINGS += ["log.pictures=false"]
IMAGES, BAD = 300, "bee/001.png"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Five parts."""
    folder = files.write_photos(tmp_path_factory.mktemp("images"), IMAGES)
    (folder / BAD).write_bytes(b"not an image")
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory, images):
    run_dir = tmp_path_factory.mktemp("whole")
    train(run_dir, images, *SETTINGS, ranks=2).succeeds()
    assert not (run_dir / "teacher-features").exists()
    return run_dir


def parts(run_dir):
    return sorted(run_dir.glob("teacher-features/*/[0-9]*"))


def to_see(job):
    found = re.search(r"The teacher has (\d+) of", job.stderr)
    return int(found[1]) if found else 0


def test_each_image_and_stand_in_gets_its_own_teachers_feature(tmp_path, images, monkeypatch):
    seen, encode = [], Distill.encode

    def watched(self, networks, chunk, clock):
        seen.append((chunk.main.samples.clone(), chunk.targets.pooled.clone()))
        return encode(self, networks, chunk, clock)

    monkeypatch.setattr(Distill, "encode", watched)
    settings = dict(map(read_override, [*SETTINGS, "train.chunk_size=25"]))
    run = dist_ssl.train(TINY, settings | {"run_dir": tmp_path, "data.train": images})
    samples, targets = (torch.cat(parts[-12:]) for parts in zip(*seen, strict=True))
    paths = np.array(sorted(images.glob("*/*")))[samples]
    assert run.metrics[-1]["bad_samples"] == 1 and images / BAD not in paths
    assert len(set(paths)) == IMAGES - 1 and len(paths) == IMAGES
    teacher, preprocess = dist_ssl.load_backbone(TEACHER, {"views.size": 40})
    assert_close(targets, teacher(torch.stack(list(map(preprocess, paths)))).detach())


def stalling(*arguments):
    """Each rank stores one part, and is then slow."""
    import time

    from dist_ssl.data.loading.stored_features import StoredFeatures
    from tests.rigs.jobs import run_cli

    write = StoredFeatures.write
    StoredFeatures.write = lambda *it: (write(*it), time.sleep(1))
    run_cli(*arguments)


def test_stops_kills_damage_and_loss_change_nothing(tmp_path, images, whole):
    command = arguments(tmp_path, images, *SETTINGS)
    with Job(*command, target=stalling) as job:
        wait_until(lambda: parts(tmp_path))
        os.kill(job.pids[0], signal.SIGTERM)
        assert job.wait() == [143] and status(tmp_path)["state"] == "interrupted"
    with Job(*command, target=stalling) as job:
        wait_until(lambda: len(parts(tmp_path)) > 1)
        assert to_see(job) == IMAGES - 64
    job = Job(*command, "train.stop_at_step=2", ranks=2).succeeds()
    assert to_see(job) == IMAGES - 128
    content = parts(tmp_path)[1].read_bytes()
    parts(tmp_path)[1].write_bytes(bytes([content[0] ^ 1]) + content[1:])
    shutil.copy(*parts(tmp_path)[2:4])
    assert to_see(Job(*command, "train.stop_at_step=3", ranks=2).succeeds()) == 128
    assert to_see(Job(*command, "train.stop_at_step=4", ranks=2).succeeds()) == 0
    shutil.rmtree(tmp_path / "teacher-features")
    assert to_see(Job(*command, "eval.fit=pad", "eval.batch_size=7", ranks=2).succeeds()) == IMAGES
    assert_same_state(tmp_path, whole)


def test_nodes_with_no_shared_folder_send_each_other_their_parts(tmp_path, images, whole):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        node.mkdir()
    command = arguments("run", images, *SETTINGS)
    Job(*command, "train.stop_at_step=2", ranks=2, cwd=nodes).succeeds()
    first, second = ([part.read_bytes() for part in parts(node / "run")] for node in nodes)
    assert first == second and len(first) == 5
    shutil.rmtree(nodes[1] / "run")
    assert to_see(Job(*command, ranks=2, cwd=nodes).succeeds()) == 0
    assert column(nodes[0] / "run", "loss") == column(whole, "loss")


def test_runs_share_the_features_of_the_same_pixels_and_teacher_only(tmp_path, images):
    data, cache = shutil.copytree(images, tmp_path / "images"), tmp_path / "cache"

    def run(name, *more):
        settings = dict(map(read_override, [*SETTINGS, "train.steps=1", *more]))
        settings |= {"run_dir": tmp_path / name, "data.train": data, "method.teacher_cache": cache}
        dist_ssl.train(TINY, settings)
        return {path: path.stat().st_mtime_ns for path in cache.glob("*/*")}

    first = run("first")
    assert len(first) == 5 and run("again") == first and run("other", "views.size=24") == first
    assert_same_state(tmp_path / "first", tmp_path / "again")
    files.picture(999).save(data / "ant/000.png")
    assert len(run("edited")) == 6
    assert len(run("rougher", "train.precision=bf16")) == 11
