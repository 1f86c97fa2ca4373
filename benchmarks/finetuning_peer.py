"""lightly-train's fine-tuning, through its public function alone.

It gets our precision, allocator settings, batch, views, label smoothing, clipping, weight decay and
warm-up. It has no layer decay and no probe to start from. Its rate was the best of four on
`cifar-1000-validation`.
"""

import multiprocessing
import re
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.contenders import Layout
from benchmarks.training import PRECISION
from dist_ssl.config.loading import load_config
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World

MODEL, SIZE, RATE = "timm/vit_small_patch14_dinov2.lvd142m", 56, 2e-5


class Outcome(NamedTuple):
    top1: float
    # From the end of the first step to the end of the last, so start-up plays no part.
    seconds: float


def finetune(
    world: World, images: Path, out: Path, layout: Layout, epochs: int, rate: float = RATE
) -> Outcome:
    """`images` holds `train` and `test`, in class folders."""
    import lightly_train

    torch.set_num_threads(layout.threads)
    ours, ends = load_config("finetune"), []
    steps = epochs * (len(list(images.glob("train/*/*"))) // ours.train.batch_size)
    classes = dict(enumerate(sorted(folder.name for folder in (images / "train").iterdir())))
    # Its loader would otherwise start workers as this process was started, with every import.
    multiprocessing.set_start_method("fork", force=True)
    with (
        Hardware(Train(precision=PRECISION), world.device).tuned(),
        register_optimizer_step_post_hook(lambda *_: ends.append(time.perf_counter())),
    ):
        lightly_train.train_image_classification(
            out=out,
            overwrite=True,
            model=MODEL,
            data={"train": images / "train", "val": images / "test", "classes": classes},
            model_args={
                "backbone_args": {"img_size": SIZE, "pretrained": True},
                "lr": rate,
                "lr_warmup_steps": steps // 10,
                "label_smoothing": ours.method.label_smoothing,
                "gradient_clip_val": ours.optim.clip_grad_norm,
                "weight_decay": ours.optim.weight_decay,
            },
            transform_args={
                "image_size": (SIZE, SIZE),
                "random_crop": {"min_scale": ours.views.min_scale},
                "color_jitter": None,
                "val": {"resize_scale": 1.0},
            },
            steps=steps,
            batch_size=ours.train.batch_size,
            num_workers=layout.workers,
            devices=world.size,
            precision={"bf16": "bf16-mixed", "fp32": "32-true"}[PRECISION],
            logger_args={"tensorboard": None, "val_every_num_steps": steps},
            save_checkpoint_args={"save_best": False, "save_last": False},
        )
    scores = re.findall(r"val_metric/top1_acc_micro\W+([\d.]+)", (out / "train.log").read_text())
    return Outcome(100 * float(scores[-1]), ends[-1] - ends[0])
