"""A whole SimCLR run in lightly, with the recipe of one of our configs and all of our switches.

Takes the workers for each rank, the folder of images, a preset and overrides.
"""

import os
import sys
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.contenders import HIDDEN, OUT, TEMPERATURE, Layout, Work
from benchmarks.inputs import ImageSet
from benchmarks.peers import lightly_parts
from dist_ssl.config.loading import load_config
from dist_ssl.config.schema import Config
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World, joining
from dist_ssl.training.schedule import Schedule


def train(world: World, config: Config, images: Path, workers: int) -> None:
    method, views, batch = config.method, config.views, config.train.batch_size
    assert (method.hidden_dim, method.out_dim, method.temperature) == (HIDDEN, OUT, TEMPERATURE)
    hardware = Hardware(config.train, world.device)
    hardware.seed(config.seed + world.rank)
    sets, blur = ImageSet(images, images), views.blur[0]
    work = Work(sets, config.model.backbone, views.size, batch, blur, hardware.precision, 0, 0)
    model, loss, batches = lightly_parts(
        world,
        work,
        Layout(world.size, torch.get_num_threads(), workers),
        min_scale=views.min_scale,
        random_gray_scale=views.grey,
        **dict(zip(("cj_bright", "cj_contrast", "cj_sat", "cj_hue"), views.jitter, strict=True)),
    )
    backbone = getattr(model, "module", model)[0]
    schedule = Schedule(config, sum(len(files) for *_, files in os.walk(images)) // batch)
    decay = config.optim.weight_decay
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay, fused=True)
    with hardware.tuned():
        for step, pair in zip(range(schedule.total_steps), batches, strict=False):
            optimizer.param_groups[0]["lr"] = schedule.lr(step)
            with hardware.autocast():
                value = loss(pair)
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            if world.is_first and schedule.is_milestone(step + 1):
                # Where, and as, a run of ours has them.
                folder = Path(config.run_dir, "checkpoints", f"step-{step + 1:08d}")
                folder.mkdir(parents=True)
                weights = backbone.state_dict(prefix="backbone.")
                safetensors.torch.save_file(
                    {name: tensor.contiguous() for name, tensor in weights.items()},
                    folder / "model.safetensors",
                )


if __name__ == "__main__":
    workers, images, preset, *overrides = sys.argv[1:]
    with joining(600) as world:
        train(world, load_config(preset, overrides), Path(images), int(workers))
    os._exit(0)  # As our command ends, without the interpreter's slow shutdown.
