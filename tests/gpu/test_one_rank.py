"""One rank on a GPU."""

import json

import pytest
import torch
from torch.testing import assert_close

from dist_ssl import losses
from dist_ssl.config.schema import Train, Views
from dist_ssl.data.loading.ring import Ring
from dist_ssl.data.views.geometry import RandomCrops
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from tests import dense
from tests.rigs.jobs import Job, column
from tests.rigs.runs import METHODS, assert_same_state, train
from tests.rigs.steps import bare_step, random_batch

pytestmark = pytest.mark.cuda
EXACT = ["train.precision=fp64", "train.compile=false", "train.chunk_size=5"]


@pytest.mark.parametrize("replay", ["auto", "true"])
def test_the_default_path_from_training_to_scores(tmp_path, photos, test_photos, replay):
    labelled = [f"eval.train={photos}", f"eval.test={test_photos}"]
    as_a_long_run = ["train.precision=auto", "train.compile=true", "data.workers=2"]
    as_a_long_run += [f"train.replay={replay}", "views.start_size=8"]
    train(tmp_path, photos, *labelled, *as_a_long_run, "train.steps=60").succeeds()
    loss = column(tmp_path, "loss")
    assert sum(loss[-10:]) < sum(loss[:10]) and column(tmp_path, "device_memory_gb")
    assert json.loads(Job("eval", tmp_path).succeeds().stdout)["linear_top1"] > 50


def test_a_batch_that_does_not_fit_goes_on_in_chunks(tmp_path, shards):
    settings = ["model.backbone=resnet50", "model.freeze_batch_norm=true", "views.size=224"]
    settings += ["train.batch_size=60", "train.steps=2", "train.compile=false"]
    share = 4e9 / torch.cuda.get_device_properties().total_memory
    small_gpu = {"PYTORCH_CUDA_ALLOC_CONF": f"per_process_memory_fraction:{share:.3f}"}
    job = train(tmp_path, shards, *settings, "eval.every_epochs=0", env=small_gpu)
    assert "To fit in memory" in job.succeeds().stderr


def test_the_gpu_copies_pixels_from_where_the_workers_put_them():
    ring, hardware = Ring(RandomCrops(Views()), 4), Hardware(Train(), torch.device("cuda", 0))
    assert hardware.host_pixels(ring.take()[1])[1000:].is_pinned()


def test_fp32_is_not_tf32():
    rows = torch.randn(512, 512, device="cuda")
    with Hardware(Train(precision="fp32"), rows.device).tuned():
        assert_close((rows @ rows).double(), rows.double() @ rows.double(), rtol=0, atol=1e-3)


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
