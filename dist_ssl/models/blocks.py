"""A backbone's blocks in order, for layer decay."""

import re

from torch import nn


def parameters_by_block(backbone: nn.Module) -> list[list[nn.Parameter]]:
    """From the first block to the last."""
    depths = block_depths(backbone)
    return [
        [weight for name, weight in backbone.named_parameters() if depths[name] == depth]
        for depth in sorted(set(depths.values()), reverse=True)
    ]


def block_depths(backbone: nn.Module) -> dict[str, int]:
    """For each parameter, how many blocks come after its own.

    Norms and loose parameters, which form no block, go with the block before them.
    """
    parameters = dict(backbone.named_parameters())
    blocks = _timm_blocks(backbone) if hasattr(backbone, "group_matcher") else _blocks(backbone)
    with_weights = sorted(
        {block for name, block in blocks.items() if block >= 0 and parameters[name].dim() > 1}
    )
    return {name: sum(block > blocks[name] for block in with_weights[1:]) for name in parameters}


def _timm_blocks(backbone: nn.Module) -> dict[str, int]:
    from timm.models import group_parameters

    matcher = backbone.group_matcher(coarse=False)  # type: ignore[operator]
    return group_parameters(backbone, matcher, reverse=True)


def _blocks(backbone: nn.Module) -> dict[str, int]:
    """A block is a numbered child such as `layer2.1` or `blocks.7`, or else a top-level one."""
    numbers = {"": -1}
    blocks = {}
    for name, _ in backbone.named_parameters():
        block = re.match(r"(.*?\b\d+|[^.]+)\.", name)
        blocks[name] = numbers.setdefault(block[1] if block else "", len(numbers))
    return blocks
