"""What a backbone does in a training pass, found by watching one."""

from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.models.buffers import Buffers
from dist_ssl.models.draws import depth_layers


class Habits(NamedTuple):
    # It takes numbers from torch's generator, other than for stochastic depth.
    draws: bool = False
    # It calls one stochastic-depth layer for several branches.
    repeats_depth: bool = False
    # It runs layers again in the backward pass, as activation checkpointing does. Only found out
    # where it matters: beside one of the above.
    recomputes: bool = False


def observe(backbone: nn.Module, images: Tensor) -> Habits:
    """For a backbone on the CPU, which is left as it was, and so is the generator."""
    calls: Counter[nn.Module] = Counter()
    depth = [parent.get_submodule(name) for parent, name, *_ in depth_layers(backbone)]
    trained = [it for it in backbone.parameters() if it.requires_grad]

    def count(layer: nn.Module, _: Any) -> None:
        calls[layer] += 1

    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(Buffers(backbone).save())
        stack.callback(backbone.zero_grad)
        for layer in backbone.modules():
            stack.callback(setattr, layer, "training", layer.training)
            layer.training = layer not in depth
            if not isinstance(layer, torch.jit.ScriptModule):
                stack.enter_context(layer.register_forward_pre_hook(count))
        generator = torch.get_rng_state()
        features = backbone(images)
        habits = Habits(
            not torch.equal(generator, torch.get_rng_state()), any(calls[it] > 1 for it in depth)
        )
        if not (any(habits) and trained):
            return habits
        calls.clear()
        features.sum().backward()
        return habits._replace(recomputes=bool(calls))
