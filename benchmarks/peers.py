"""The same SimCLR training in lightly, in lightly-train, and as the bare model.

Each gets our precision, channels-last weights and, on a GPU, a compiled backbone. lightly and the
bare model get the fused optimizer too; lightly-train has no argument for it. On several ranks they
keep batch norm to each rank, which is less work than ours does.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from itertools import count, repeat

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler

from benchmarks.contenders import DECAY, HIDDEN, OUT, RATE, TEMPERATURE, Layout, Work
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.losses import contrastive_loss
from dist_ssl.models.backbones import BackboneSpec, build_backbone, feature_width
from dist_ssl.models.heads import mlp
from tests.rigs.jobs import Job, on_ranks

PATIENCE = 1800
PEERS = ("lightly", "lightly-train")


def is_installed(package: str) -> bool:
    return find_spec(package.replace("-", "_")) is not None


@contextmanager
def peer_server() -> Iterator[Callable[[str, Work, Layout], float]]:
    """Yield `run(name, work, layout)`, which gives images/s.

    Runs are forked from a server of their own that has imported the peers. That saves many seconds
    a run, and keeps whatever those imports change away from our side.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _preload) as pool:
        yield lambda name, work, layout: pool.submit(
            on_ranks, layout.ranks, _time, name, work, layout
        ).result()[0]


def _preload() -> None:
    Job.patience = PATIENCE
    multiprocessing.set_forkserver_preload([__name__, "timm", "lightly", "lightly_train"])


class _TimeIsUp(Exception):
    pass


def _time(world: World, name: str, work: Work, layout: Layout) -> float:
    """From the end of one optimizer step to the end of another, so start-up plays no part."""
    torch.set_num_threads(layout.threads)
    torch.backends.cudnn.benchmark = True
    ends = []

    def after_step(*_: object) -> None:
        if world.device.type == "cuda" and len(ends) + 1 in (work.warmup, work.warmup + work.steps):
            torch.cuda.synchronize()
        ends.append(time.perf_counter())
        if len(ends) == work.warmup + work.steps:
            raise _TimeIsUp

    train = {"lightly": _lightly, "lightly-train": _lightly_train, "bare": _bare}[name]
    with register_optimizer_step_post_hook(after_step), suppress(_TimeIsUp):
        train(world, work, layout)
    return work.steps * work.batch / (ends[work.warmup + work.steps - 1] - ends[work.warmup - 1])


def lightly_parts(
    world: World, work: Work, layout: Layout, **views: float
) -> tuple[nn.Module, Callable[[list[Tensor]], Tensor], Iterator[list[Tensor]]]:
    """Model, loss and endless batches, as lightly's own PyTorch example has them, with the loader
    settings that help it. `views` are arguments of its transform.
    """
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import SimCLRProjectionHead
    from lightly.transforms import SimCLRTransform

    transform = SimCLRTransform(work.size, gaussian_blur=work.blur, **views)
    dataset = LightlyDataset(str(work.images.folder), transform)
    sampler = DistributedSampler(dataset, world.size, world.rank)
    loader = DataLoader(
        dataset,
        work.batch // world.size,
        sampler=sampler,
        drop_last=True,
        num_workers=layout.workers,
        persistent_workers=bool(layout.workers),
        pin_memory=world.device.type == "cuda",
        multiprocessing_context="fork" if layout.workers else None,
    )
    model = _model(world, work, lambda width: SimCLRProjectionHead(width, HIDDEN, OUT))
    criterion = NTXentLoss(TEMPERATURE, gather_distributed=world.size > 1)

    def loss(views: list[Tensor]) -> Tensor:
        options = {"non_blocking": True, "memory_format": torch.channels_last}
        return criterion(*(model(view.to(world.device, **options)) for view in views))

    def batches() -> Iterator[list[Tensor]]:
        for epoch in count():
            sampler.set_epoch(epoch)
            yield from (views for views, *_ in loader)

    return model, loss, batches()


def _lightly(world: World, work: Work, layout: Layout) -> None:
    _loop(world, work, *lightly_parts(world, work, layout))


def _lightly_train(world: World, work: Work, layout: Layout) -> None:
    """Through its public function alone. Its default views are SimCLR's, as ours are here."""
    import lightly_train
    import torchvision

    if work.backbone.startswith("timm/"):
        model = build_backbone(BackboneSpec(work.backbone, work.size))
    else:
        model = torchvision.models.get_model(work.backbone)
    model.to(memory_format=torch.channels_last)
    if work.compiles:
        # It has no argument for this, and need not call the model's own `forward`.
        for part in model.children():
            part.compile(dynamic=False)
    # Its loader would otherwise start workers as this process was started, with every import.
    multiprocessing.set_start_method("fork", force=True)
    out = tempfile.mkdtemp(dir=work.images.folder.parent) if world.is_first else None
    lightly_train.pretrain(
        out=world.gather(out)[0],
        overwrite=True,
        data=work.images.folder,
        model=model,
        method="simclr",
        method_args={"hidden_dim": HIDDEN, "output_dim": OUT, "temperature": TEMPERATURE},
        optim="adamw",
        optim_args={"lr": RATE, "weight_decay": DECAY},
        transform_args={"image_size": (work.size,) * 2, "gaussian_blur": {"prob": work.blur}},
        batch_size=work.batch,
        epochs=100,
        num_workers=layout.workers,
        devices=world.size,
        precision={"bf16": "bf16-mixed", "fp32": "32-true"}[work.precision],
        loggers={"tensorboard": None},
    )


def _bare(world: World, work: Work, layout: Layout) -> None:
    """Our model and loss in a plain loop, with both views in one pass, and no data to load."""
    model = _model(world, work, lambda width: mlp(width, HIDDEN, OUT, output="norm"))
    shape = (2 * work.batch // world.size, work.size, work.size, 3)
    images = torch.randn(shape, device=world.device).permute(0, 3, 1, 2)

    def loss(images: Tensor) -> Tensor:
        return contrastive_loss(model(images), TEMPERATURE, gather=True)

    with Hardware(Train(precision=work.precision), world.device).tuned():
        _loop(world, work, model, loss, repeat(images))


def _model(world: World, work: Work, head: Callable[[int], nn.Module]) -> nn.Module:
    backbone = build_backbone(BackboneSpec(work.backbone, work.size))
    model = nn.Sequential(backbone, head(feature_width(backbone, work.backbone, [work.size])))
    model.to(world.device, memory_format=torch.channels_last)
    if work.compiles:
        backbone.compile(dynamic=False)
    if world.size == 1:
        return model
    return DistributedDataParallel(model, broadcast_buffers=False, gradient_as_bucket_view=True)


def _loop(
    world: World, work: Work, model: nn.Module, loss: Callable[..., Tensor], batches: Iterator
) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    for batch in batches:
        with torch.autocast(world.device.type, torch.bfloat16, enabled=work.precision == "bf16"):
            value = loss(batch)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
