"""Run by `make gpu-check`."""

import copy
import json

import pytest
import torch
from torch.testing import assert_close

from dist_ssl import losses
from dist_ssl.distributed.batch_norm import Turn, spread_batch_norm
from dist_ssl.distributed.world import World
from dist_ssl.models.backbones import ConvNet
from tests import dense
from tests.rigs.jobs import Job, column, on_ranks
from tests.rigs.runs import METHODS, assert_same_state, train
from tests.rigs.steps import bare_step, random_batch

pytestmark = pytest.mark.cuda
EXACT = ["train.precision=fp64", "train.compile=false", "train.chunk_size=5"]


@pytest.fixture(autouse=True)
def needs_a_gpu():
    assert torch.cuda.is_available(), "these tests need a GPU"


def test_the_loss_over_several_tiles():
    rows = torch.randn(18000, 32, device="cuda", dtype=torch.float64, requires_grad=True)
    ours, reference = losses.contrastive_loss(rows, 0.1), dense.nt_xent(rows, 0.1).mean()
    assert_close(
        (ours, torch.autograd.grad(ours, rows)), (reference, torch.autograd.grad(reference, rows))
    )


@pytest.mark.parametrize("method", METHODS)
def test_a_run_moves_between_gpu_and_cpu(tmp_path, shards, method):
    settings, cpu = [*METHODS[method], *EXACT], {"CUDA_VISIBLE_DEVICES": ""}
    train(tmp_path / "cpu", shards, *settings, env=cpu).succeeds()
    train(tmp_path / "moved", shards, *settings, "train.stop_at_step=3", env=cpu).succeeds()
    ranks = min(3, torch.cuda.device_count())
    assert (
        "on cuda"
        in train(tmp_path / "moved", shards, *settings, "data.workers=2", ranks=ranks)
        .succeeds()
        .stderr
    )
    assert_same_state(tmp_path / "cpu", tmp_path / "moved", 1e-8)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_device(method):
    step = bare_step(
        World(torch.device("cuda", 0)),
        *METHODS[method],
        "train.precision=auto",
        "train.compile=false",
    )
    step(random_batch(step))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step(random_batch(step))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.loss.isfinite()


def check_batch_norm_over_nccl(world):
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    stock = ConvNet().cuda().to(memory_format=torch.channels_last)
    ours = copy.deepcopy(stock)
    spread_batch_norm(ours, Turn())
    images = torch.randn(32, 3, 32, 32, device="cuda")
    for run in (ours, torch.compile(ours, fullgraph=True)):
        with torch.autocast("cuda", torch.bfloat16):
            results = [model(images).float().square().mean() for model in (run, stock)]
        gradients = [
            torch.autograd.grad(it, model[0].weight)[0]
            for it, model in zip(results, (ours, stock), strict=True)
        ]
        assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()
        assert_close(ours.state_dict(), stock.state_dict(), rtol=0.02, atol=0.02)


def test_batch_norm_over_nccl():
    on_ranks(1, check_batch_norm_over_nccl)


def test_the_default_path_from_training_to_scores(tmp_path, photos, test_photos):
    labelled = [f"eval.train={photos}", f"eval.test={test_photos}"]
    train(
        tmp_path, photos, *labelled, "train.precision=auto", "data.workers=2", "train.steps=60"
    ).succeeds()
    loss = column(tmp_path, "loss")
    assert sum(loss[-10:]) < sum(loss[:10]) and column(tmp_path, "device_memory_gb")
    assert json.loads(Job("eval", tmp_path).succeeds().stdout)["linear_top1"] > 50
