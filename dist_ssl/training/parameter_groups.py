"""Sorts the parameters into groups that share a learning rate and a decay, for an optimizer."""

import re
import statistics
from collections import defaultdict
from collections.abc import Container

import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Optim
from dist_ssl.training.muon import Muon
from dist_ssl.training.optimizers import LARS, SGD, AdamW, Group, Optimizer


def blocks_of_version_1(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """For runs that began in that format. A block is the first numbered child on a parameter's
    path, such as `layer2.1` or a whole `stages.1`, or else a top-level one.
    """
    parameters = dict(backbone.named_parameters())
    blocks = {name: it[1] for name in parameters if (it := re.match(r"(.*?\b\d+|[^.]+)\.", name))}
    with_weights = list(
        dict.fromkeys(blocks[name] for name in blocks if parameters[name].dim() > 1)
    )
    members: list[list[nn.Parameter]] = [[] for _ in with_weights or [None]]
    number = 0
    for name, parameter in parameters.items():
        if blocks.get(name) in with_weights:
            number = with_weights.index(blocks[name])
        members[number].append(parameter)
    return members


def typical_weight(backbone: nn.Module) -> float:
    """The median, over matrices and kernels that are not all zero, of their root mean square.

    AdamW moves each weight by about the learning rate, whatever its size. Three digits are kept, so
    that the order of a sum on another machine does not show.
    """
    weights = (
        weight.detach()
        for weight in backbone.parameters()
        if weight.dim() > 1 and not weight.is_meta
    )
    sizes = [float(weight.cpu().double().square().mean().sqrt()) for weight in weights]
    return float(f"{statistics.median([size for size in sizes if size > 0] or [1]):.3g}")


def build_optimizer(
    blocks: list[list[nn.Parameter]],
    method: nn.Module,
    settings: Optim,
    matrices: Container[Tensor] = (),
    dtype: torch.dtype = torch.float32,
) -> Optimizer:
    """Muon orthogonalises the updates of `matrices`, in `dtype`."""
    places: list[tuple[str | None, float, nn.Parameter]] = [
        (None, settings.layer_decay**depth, parameter)
        for depth, block in enumerate(reversed(blocks))
        for parameter in block
    ]
    places += [(name.partition(".")[0], 1.0, weight) for name, weight in method.named_parameters()]
    members = defaultdict(list)
    for head, scale, parameter in places:
        if parameter.requires_grad:
            decays = settings.decay_1d or parameter.dim() > 1
            orthogonal = settings.name == "muon" and parameter in matrices
            members[head, scale, decays, orthogonal].append(parameter)
    groups = [Group(parameters, *kind) for kind, parameters in members.items()]
    match settings.name:
        case "muon":
            return Muon(groups, settings.momentum, settings.beta2, dtype)
        case "adamw":
            return AdamW(groups, settings.momentum, settings.beta2)
        case "lars":
            return LARS(groups, settings.momentum, settings.trust)
    return SGD(groups, settings.momentum)
