"""Our batch norm against the stock layer, in a ResNet-50 on one rank, so with no network."""

import copy

import torch
import torch.distributed as dist

from benchmarks.inputs import Inputs
from benchmarks.measure import ratio, seconds, spread
from dist_ssl.config.schema import Train
from dist_ssl.distributed.batch_norm import PassContext, connect_batch_norm, spread_batch_norm
from dist_ssl.distributed.groups import Groups
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from tests.rigs.jobs import on_ranks


def _saved_mb(forward) -> float:
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.data_ptr()] = tensor.nbytes
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    return sum(sizes.values()) / 1e6


def _times(world: World, repeats: int) -> dict[str, tuple[list[float], float]]:
    hardware = Hardware(Train(), world.device)
    dist.init_process_group(
        "nccl" if hardware.is_cuda else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    stock = build_backbone(BackboneSpec("resnet50", 224)).to(
        world.device, memory_format=torch.channels_last
    )
    ours = copy.deepcopy(stock)
    spread_batch_norm(ours, PassContext())
    # Without a group, it would take the stock kernel.
    connect_batch_norm(ours, Groups(batch_norm=dist.group.WORLD))
    images = torch.randn(128 if hardware.is_cuda else 8, 3, 224, 224, device=world.device)

    def forward(model: torch.nn.Module) -> torch.Tensor:
        with hardware.autocast():
            return model(images).sum()

    def rate(model: torch.nn.Module) -> float:
        return len(images) / seconds(
            lambda: torch.autograd.grad(forward(model), list(model.parameters()))[0].sum().item()
        )

    rounds = [(rate(ours), rate(stock)) for _ in range(3 + repeats)][3:]
    return {
        name: ([taken[number] for taken in rounds], _saved_mb(lambda model=model: forward(model)))
        for number, (name, model) in enumerate((("ours", ours), ("stock", stock)))
    }


def run(inputs: Inputs) -> None:
    (found,) = on_ranks(1, _times, inputs.repeats)
    for name, (rates, megabytes) in found.items():
        print(f"{name}: {spread(rates, 1)} images/s uncompiled, {megabytes:,.0f} MB for backward")
    ratio({name: rates for name, (rates, _) in found.items()}, "ours", "stock", 0.9)
