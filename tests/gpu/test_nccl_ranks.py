"""Real NCCL ranks that share one GPU, and talk over loopback. The most telling checks are first."""

import os
import signal

import pytest
import torch
from torch.testing import assert_close

from dist_ssl.distributed.world import World
from tests.distributed.test_ranks import check_batch_norm
from tests.rigs.jobs import column, on_ranks, status, wait_for_step
from tests.rigs.runs import LONG, METHODS, assert_same_state, train
from tests.rigs.steps import AWKWARD, bare_step, random_batch, trained

pytestmark = pytest.mark.cuda
# With several ranks, the thirteenth step is the first from graphs.
STEPS = 15
EXACT = ["train.precision=fp64", "optim.name=sgd", "optim.lr=0.01", "train.steps=40"]
PATHS = {
    "eager": ["train.compile=false", "train.replay=false"],
    "replayed": ["train.compile=false", "train.replay=true"],
    "compiled": ["train.compile=true", "train.replay=false"],
    "compiled-and-replayed": ["train.compile=true", "train.replay=true"],
}


def steps_on(world, settings):
    step = bare_step(world, *settings)
    with step.hardware.tuned():
        state = trained(step, STEPS)
        loss = step(random_batch(step)).loss.item()
    replays = step.replayer.replayed_steps
    step.replayer.forget()
    return state, loss, replays


def check_ranks(ranks, settings, path):
    expected = trained(bare_step(World(torch.device("cpu")), *settings), STEPS)
    found = on_ranks(ranks, steps_on, [*settings, *PATHS[path]], as_nodes=True)
    for state, _, replays in found:
        assert_close(state, expected, rtol=0, atol=1e-8)
        assert (replays > 2) == ("replayed" in path)


@pytest.mark.parametrize("ranks", [2, 3, 1])
@pytest.mark.parametrize("path", PATHS)
def test_ranks_equal_one_eager_process(ranks, path):
    """With padding, an idle rank, chunks, a teacher and dropout, on a graph that DDP splits."""
    check_ranks(ranks, [*METHODS["byol"], *AWKWARD, *EXACT], path)


@pytest.mark.parametrize("path", ["eager", "replayed"])
def test_a_stop_and_a_resume_on_another_count(tmp_path, shards, device, path):
    settings = [*EXACT, "train.chunk_size=8", "optim.freeze_backbone_epochs=0.5"]
    alone, moved, own = tmp_path / "alone", tmp_path / "moved", [*PATHS[path], "data.workers=1"]
    train(alone, shards, *settings, env={"CUDA_VISIBLE_DEVICES": ""}).succeeds()
    with train(moved, shards, *settings, *own, ranks=2, as_nodes=True) as job:
        wait_for_step(moved, STEPS)
        os.kill(job.pids[1], signal.SIGTERM)
        assert job.wait() == [128 + signal.SIGTERM] * 2
    assert status(moved)["state"] == "interrupted"
    log = train(moved, shards, *settings, *own, ranks=3, as_nodes=True).succeeds().stderr
    assert f"3 ranks on {device}" in log and ("now replayed" in log) == (path == "replayed")
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), abs=1e-8)
    assert_same_state(alone, moved, 1e-8)


@pytest.mark.parametrize("path", ["eager", "replayed"])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_rank_ends_the_job_in_plain_words_near_the_timeout(tmp_path, shards, number, path):
    settings = [*LONG, *PATHS[path], "train.timeout=15"]
    with train(tmp_path, shards, *settings, ranks=2, as_nodes=True) as job:
        wait_for_step(tmp_path, STEPS)
        os.kill(job.pids[1], number)
        job.processes[0].join(30)
        assert job.processes[0].exitcode == 1, job.last_words
    assert status(tmp_path)["state"] == "failed" and "Another rank" in status(tmp_path)["error"]
    assert "Traceback" not in job.stderr and "frame #" not in job.stderr


def batch_norm_on_the_device(world):
    with world.device:
        check_batch_norm(world)


def test_uncompiled_batch_norm_is_that_of_one_process():
    on_ranks(3, batch_norm_on_the_device, as_nodes=True)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_replayed_with_its_optimizer(method):
    settings = ["optim.name=muon", "optim.lr=1e-4", *METHODS[method], "train.chunk_size=8"]
    check_ranks(2, [*settings, "train.precision=fp64", "train.steps=40"], "replayed")


@pytest.mark.parametrize("backbone", ["resnet18", "timm/test_vit"])
def test_the_default_precision_compiled_and_replayed(backbone):
    settings = [f"model.backbone={backbone}", "views.size=64", "train.batch_size=32"]
    settings += ["optim.lr=1e-5", "train.steps=40"]
    _, expected, _ = steps_on(World(torch.device("cpu")), settings)
    settings += ["train.precision=auto", *PATHS["compiled-and-replayed"]]
    _, losses, replays = zip(*on_ranks(2, steps_on, settings, as_nodes=True), strict=True)
    assert sum(losses) / 2 == pytest.approx(expected, rel=0.05) and all(replays)
