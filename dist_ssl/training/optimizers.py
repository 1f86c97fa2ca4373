"""The optimizers, over groups of parameters that share a learning rate and a decay."""

import re
import statistics
from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from dist_ssl.config.schema import Optim
from dist_ssl.training.muon import Muon


class LARS(torch.optim.Optimizer):
    """SGD whose step for each weight is scaled to that weight's norm (You et al., 2017).

    Biases and norm parameters, known by having one dimension, get neither that nor decay.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        trust: float = 0.001,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            used = [it for it in group["params"] if it.grad is not None]
            weights = [it for it in used if it.dim() > 1]
            others = [it for it in used if it.dim() <= 1]
            if not used:
                continue
            updates = [*self._scaled(weights, group), *(it.grad for it in others)]
            for parameter in used:
                if not self.state[parameter]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
            velocities = [self.state[it]["momentum_buffer"] for it in weights + others]
            torch._foreach_mul_(velocities, group["momentum"])
            torch._foreach_add_(velocities, updates)
            torch._foreach_add_(weights + others, velocities, alpha=-group["lr"])

    def _scaled(self, weights: list[Any], group: dict[str, Any]) -> tuple[Tensor, ...]:
        if not weights:
            return ()
        updates = torch._foreach_add(
            [it.grad for it in weights], weights, alpha=group["weight_decay"]
        )
        sizes, lengths = (torch.stack(torch._foreach_norm(it)) for it in (weights, updates))
        ratios = torch.where((sizes > 0) & (lengths > 0), group["trust"] * sizes / lengths, 1)
        torch._foreach_mul_(updates, ratios.unbind())
        return updates


def blocks_of_version_1(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """For runs that began in that format. A block is the first numbered child on a parameter's
    path, such as `layer2.1` or a whole `stages.1`, or else a top-level one.
    """
    parameters = dict(backbone.named_parameters())
    blocks = {name: it[1] for name in parameters if (it := re.match(r"(.*?\b\d+|[^.]+)\.", name))}
    with_weights = list(dict.fromkeys(blocks[it] for it in blocks if parameters[it].dim() > 1))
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
    weights = (it.detach() for it in backbone.parameters() if it.dim() > 1 and not it.is_meta)
    sizes = [float(it.cpu().double().square().mean().sqrt()) for it in weights]
    return float(f"{statistics.median([it for it in sizes if it > 0] or [1]):.3g}")


def build_optimizer(
    blocks: list[list[nn.Parameter]],
    method: nn.Module,
    settings: Optim,
    matrices: Container[Tensor] = (),
    dtype: torch.dtype = torch.float32,
) -> torch.optim.Optimizer:
    """Each group has a `head` (None for the backbone), an `lr_scale`, and whether it `decays`.

    Muon orthogonalises the updates of `matrices`, in `dtype`.
    """
    places: list[tuple[str | None, float, nn.Parameter]] = [
        (None, settings.layer_decay**depth, parameter)
        for depth, block in enumerate(reversed(blocks))
        for parameter in block
    ]
    places += [(name.partition(".")[0], 1.0, it) for name, it in method.named_parameters()]
    members = defaultdict(list)
    for head, scale, parameter in places:
        if parameter.requires_grad:
            decays = settings.decay_1d or parameter.dim() > 1
            orthogonal = settings.name == "muon" and parameter in matrices
            members[head, scale, decays, orthogonal].append(parameter)
    groups = [
        {
            "params": them,
            "head": head,
            "lr_scale": scale,
            "decays": decays,
            "orthogonal": orthogonal,
        }
        for (head, scale, decays, orthogonal), them in members.items()
    ]
    if settings.name == "muon":
        return Muon(groups, settings.lr, settings.momentum, dtype, settings.beta2)
    if settings.name == "lars":
        return LARS(groups, settings.lr, settings.momentum, trust=settings.trust)
    if settings.name == "sgd":
        return torch.optim.SGD(groups, settings.lr, settings.momentum, foreach=True)
    fused = not next(iter(members.values()))[0].is_meta
    return torch.optim.AdamW(groups, settings.lr, (settings.momentum, settings.beta2), fused=fused)
