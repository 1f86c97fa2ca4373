"""What a backbone does in a training pass, found by watching one."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.models.buffers import Buffers
from dist_ssl.models.draws import KeyedDraws, Keys
from dist_ssl.models.modes import keeping_modes
from dist_ssl.models.stochastic_depth import depth_layers


class Traits(NamedTuple):
    # It takes numbers from torch's generator, other than for stochastic depth.
    draws: bool = False
    # It calls one stochastic-depth layer for several branches.
    repeats_depth: bool = False
    # It runs layers again in the backward pass, as activation checkpointing does. Only found out
    # where it matters: beside one of the above.
    recomputes: bool = False
    # Some of its draws are not for tensors whose rows are the images, so keys cannot replace them.
    has_unkeyed_draws: bool = False


def observe(backbone: nn.Module, channels: int, size: int) -> Traits:
    """For a backbone on the CPU, which is left as it was, and so is the generator."""
    calls: Counter[nn.Module] = Counter()
    depth = [parent.get_submodule(name) for parent, name, *_ in depth_layers(backbone)]
    images = torch.zeros(3, channels, size, size)

    def count(layer: nn.Module, _: Any) -> None:
        calls[layer] += 1

    with _training(backbone, but_for=depth), ExitStack() as hooks:
        for layer in backbone.modules():
            if not isinstance(layer, torch.jit.ScriptModule):
                hooks.enter_context(layer.register_forward_pre_hook(count))
        generator = torch.get_rng_state()
        features = backbone(images[:2])
        draws = not torch.equal(generator, torch.get_rng_state())
        traits = Traits(draws, any(calls[layer] > 1 for layer in depth))
        if not any(traits):
            return traits
        calls.clear()
        if features.requires_grad:
            features.sum().backward()
        traits = traits._replace(recomputes=bool(calls))
        generator = torch.get_rng_state()
        of_two, of_three = (_draws_per_image(backbone, some) for some in (images[:2], images))
        took_generator = not torch.equal(generator, torch.get_rng_state())
        return traits._replace(has_unkeyed_draws=took_generator or of_two != of_three)


@contextmanager
def _training(backbone: nn.Module, but_for: list[nn.Module]) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]), keeping_modes(backbone), ExitStack() as stack:
        stack.callback(Buffers(backbone).save())
        stack.callback(backbone.zero_grad)
        for layer in backbone.modules():
            layer.training = layer not in but_for
        yield


@torch.no_grad()
def _draws_per_image(backbone: nn.Module, images: Tensor) -> list[int]:
    counts: list[int] = []

    class Counting(KeyedDraws):
        def _draw(self, keys: Tensor, shape: Sequence[int]) -> Tensor:
            values = super()._draw(keys, shape)
            counts.append(values.shape[1])
            return values

    with Counting(Keys(torch.arange(len(images)))):
        backbone(images)
    return counts
