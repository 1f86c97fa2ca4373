"""What an update costs with Muon and with AdamW, on one core and shared between two ranks."""

from functools import partial
from statistics import median

import torch

from benchmarks.inputs import Inputs
from benchmarks.measure import seconds
from dist_ssl.distributed.world import World
from tests.rigs.jobs import on_ranks
from tests.rigs.steps import bare_step, random_batch


def _milliseconds(world: World, backbone: str, repeats: int) -> dict[str, float]:
    times = {}
    for name in ("adamw", "muon"):
        settings = f"model.backbone={backbone}", f"optim.name={name}", "train.batch_size=8"
        step = bare_step(world, *settings, config="cifar10/quick")
        with step.hardware.tuned():
            step(random_batch(step))
            optimizer = step.state.optimizer
            rates = torch.full((len(optimizer.groups),), 1e-4, device=step.hardware.device)
            update = partial(seconds, partial(optimizer.step, rates, rates[0]))
            times[name] = 1000 * median(update() for _ in range(repeats))
    return times


def run(inputs: Inputs) -> None:
    for backbone, repeats in (("convnet", 30), ("resnet18_cifar", 1)):
        for ranks in (1, 2):
            times = on_ranks(ranks, _milliseconds, backbone, repeats * inputs.repeats)[0]
            each = ", ".join(f"{name} {ms:,.1f} ms" for name, ms in times.items())
            print(f"{backbone}, {ranks} rank(s): {each}", flush=True)
