"""Whole SimCLR training in three forms. Each runs in fresh processes and gives images/s."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path
from statistics import harmonic_mean

import torch

from benchmarks.inputs import ImageSet
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.losses import contrastive_loss
from dist_ssl.models.backbones import BackboneSpec, build_backbone, feature_width
from dist_ssl.models.heads import mlp
from tests.rigs.jobs import Job, column, on_ranks, run_cli


@dataclass(frozen=True)
class Work:
    images: ImageSet
    backbone: str
    size: int
    batch: int
    blur: float
    # Past the batches that loaders can have ready while the first step warms up.
    warmup: int
    steps: int


@dataclass(frozen=True)
class Layout:
    threads: int
    workers: int
    ranks: int = 1
    pinned: bool = False

    def __str__(self) -> str:
        return f"{self.ranks} rank(s) x {self.threads} thread(s), {self.workers} worker(s)"


def _cli(layout: Layout, *arguments: str) -> None:
    if layout.pinned:
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]])
    torch.set_num_threads(layout.threads)
    run_cli(*arguments)


def train(layout: Layout, run_dir: Path, data: Path, *settings: str) -> Job:
    """The real command, with health measures on and evaluation off."""
    fixed = [f"run_dir={run_dir}", f"data.train={data}", f"data.workers={layout.workers}"]
    fixed += [
        "wandb.mode=disabled",
        "eval.every_epochs=0",
        "optim.warmup_epochs=0",
        "checkpoint.milestones=0",
    ]
    return Job(layout, "train", "cifar10/quick", *fixed, *settings, ranks=layout.ranks, target=_cli)


def ours(work: Work, precision: str, layout: Layout, run_dir: Path, *more: str) -> float:
    settings = [
        f"model.backbone={work.backbone}",
        f"views.size={work.size}",
        "views.min_scale=0.08",
    ]
    settings += ["views.jitter=[0.8,0.8,0.8,0.2]", f"views.blur=[{work.blur},{work.blur}]"]
    settings += [f"train.batch_size={work.batch}", f"train.precision={precision}"]
    settings += [f"train.steps={work.warmup + work.steps}", f"log.every_steps={work.warmup}"]
    assert work.steps % work.warmup == 0
    train(layout, run_dir, work.images.shards, *settings, *more).succeeds()
    return harmonic_mean(column(run_dir, "images_per_s")[-work.steps // work.warmup :])


def lightly(work: Work, precision: str, layout: Layout) -> float:
    return on_ranks(1, _lightly, work, precision, layout)[0]


def bare(work: Work, precision: str, layout: Layout) -> float:
    """Our model, loss and optimizer in a plain loop, on tensors that are ready on the device."""
    return on_ranks(1, _bare, work, precision, layout)[0]


def _backbone(work: Work) -> tuple[torch.nn.Module, int]:
    backbone = build_backbone(BackboneSpec(work.backbone, work.size))
    return backbone, feature_width(backbone, work.backbone, [work.size])


def _lightly(world: World, work: Work, precision: str, layout: Layout) -> float:
    """As lightly's own PyTorch example has it, with the loader settings that help it."""
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    torch.set_num_threads(layout.threads)
    torch.backends.cudnn.benchmark = True
    backbone, width = _backbone(work)
    model = torch.nn.Sequential(backbone, SimCLRProjectionHead(width, 512, 128)).to(world.device)
    loader = torch.utils.data.DataLoader(
        LightlyDataset(
            str(work.images.folder), SimCLRTransform(work.size, gaussian_blur=work.blur)
        ),
        work.batch,
        shuffle=True,
        drop_last=True,
        num_workers=layout.workers,
        persistent_workers=layout.workers > 0,
        multiprocessing_context="fork" if layout.workers else None,
        pin_memory=world.device.type == "cuda",
    )
    batches = (
        [it.to(world.device, non_blocking=True) for it in views]
        for views, *_ in chain.from_iterable(repeat(loader))
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    return _time_loop(work, precision, world, model, NTXentLoss(0.2), optimizer, batches)


def _bare(world: World, work: Work, precision: str, layout: Layout) -> float:
    torch.set_num_threads(layout.threads)
    hardware = Hardware(Train(), world.device)
    backbone, width = _backbone(work)
    if hardware.compiles:
        backbone.compile(dynamic=False)
    model = torch.nn.Sequential(backbone, mlp(width, 512, 128, output="norm"))
    model.to(world.device, memory_format=torch.channels_last)
    views = torch.randn(2, work.batch, work.size, work.size, 3, device=world.device).permute(
        0, 1, 4, 2, 3
    )
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)

    def loss(*projections: torch.Tensor) -> torch.Tensor:
        return contrastive_loss(torch.cat(projections), 0.2)

    return _time_loop(work, precision, world, model, loss, optimizer, repeat(views))


def _time_loop(
    work: Work,
    precision: str,
    world: World,
    model: torch.nn.Module,
    criterion: Callable[..., torch.Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Iterator,
) -> float:
    marks = []
    for step in range(1, work.warmup + work.steps + 1):
        views = next(batches)
        with torch.autocast(world.device.type, torch.bfloat16, enabled=precision == "bf16"):
            loss = criterion(*map(model, views))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in (work.warmup, work.warmup + work.steps):
            loss.item()
            marks.append(time.perf_counter())
    return work.steps * work.batch / (marks[1] - marks[0])
