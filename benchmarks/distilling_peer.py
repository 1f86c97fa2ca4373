"""lightly-train's distillation, through its public function alone, and what both sides are given.

It gets our precision, channels-last weights, allocator settings, batch and views. It has no
Muon, so it gets AdamW at the rate that was best for ours on validation data.
"""

import math
import multiprocessing
import time
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.contenders import Layout
from benchmarks.training import PRECISION
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.models.weights import host_copy

TEACHER, STUDENT, SIZE = "vit_small_patch14_dinov2.lvd142m", "resnet18", 112
BATCH, RATE, LEAST_CROP = 64, 1e-3, 0.5
# It multiplies the rate that it is given by the root of its batch over this one.
_ITS_USUAL_BATCH = 1536
WARMUP_STEPS = 2


class Timing(NamedTuple):
    images_per_s: float
    # From the end of the first step to the end of the last, so start-up plays no part.
    seconds: float
    peak_rate: float
    last_rate: float


def distil(world: World, images: Path, out: Path, layout: Layout, steps: int) -> Timing:
    """A whole schedule of `steps`. The student is left in `out`, as student.safetensors."""
    import lightly_train
    import timm
    import torchvision

    torch.set_num_threads(layout.threads)
    teacher = timm.create_model(TEACHER, pretrained=True, num_classes=0, img_size=SIZE)
    student = torchvision.models.get_model(STUDENT)
    for model in (teacher, student):
        model.to(memory_format=torch.channels_last)
    ends, rates = [], []

    def after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        ends.append(time.perf_counter())
        rates.append(max(group["lr"] for group in optimizer.param_groups))

    # Its loader would otherwise start workers as this process was started, with every import.
    multiprocessing.set_start_method("fork", force=True)
    hardware = Hardware(Train(precision=PRECISION), world.device)
    with hardware.tuned(), register_optimizer_step_post_hook(after_step):
        lightly_train.pretrain(
            out=out / "run",
            overwrite=True,
            data=images,
            model=student,
            method="distillation",
            method_args={"teacher": teacher},
            optim="adamw",
            optim_args={"lr": RATE * math.sqrt(_ITS_USUAL_BATCH / BATCH)},
            transform_args={
                "image_size": (SIZE, SIZE),
                "random_resize": {"min_scale": LEAST_CROP},
                "color_jitter": None,
                "random_gray_scale": None,
                "gaussian_blur": None,
            },
            batch_size=BATCH,
            epochs=math.ceil(steps * BATCH / sum(1 for _ in images.glob("*/*"))) + 1,
            trainer_args={"max_steps": steps},
            num_workers=layout.workers,
            devices=world.size,
            precision={"bf16": "bf16-mixed", "fp32": "32-true"}[PRECISION],
            loggers={"tensorboard": None},
        )
    if world.is_first:
        student.fc = nn.Identity()
        safetensors.torch.save_file(host_copy(student), out / "student.safetensors")
    rate = (len(ends) - WARMUP_STEPS) * BATCH / (ends[-1] - ends[WARMUP_STEPS - 1])
    return Timing(rate, ends[-1] - ends[0], max(rates), rates[-1])
