"""Muon (Jordan et al., 2024): each weight matrix steps along its orthogonalised momentum."""

import heapq
import math
from collections import defaultdict
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dist_ssl.distributed.collectives import world_size
from dist_ssl.training.optimizers import AdamW, Group, Update, decay, descend

_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_LEAST_NORM = 1e-7
# The root mean square of a usual AdamW update (Liu et al., 2025), so that one rate serves both.
_SIZE_OF_UPDATE = 0.2

Shape = tuple[int, int]


def weight_matrices(network: nn.Module) -> set[Tensor]:
    """Those of linear layers and convolutions. In a depthwise filter, and in a layer that says it
    `is_table`, each row stands alone, as in an embedding.
    """
    found: set[Tensor] = set()
    for layer in network.modules():
        maps = isinstance(layer, nn.Linear | nn.MultiheadAttention | nn.modules.conv._ConvNd)
        is_depthwise = 1 < getattr(layer, "groups", 1) == getattr(layer, "in_channels", None)
        if maps and not (is_depthwise or getattr(layer, "is_table", False)):
            found |= {
                weight
                for weight in layer.parameters(recurse=False)
                if weight.dim() > 1 and len(weight) > 1
            }
    return found


def orthogonalised(matrices: Tensor) -> Tensor:
    """`(n, rows, columns)` to the same, with all but the least singular values brought near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True).clamp(min=_LEAST_NORM)
    # The Gram matrix squares the spread of the singular values, which bf16 cannot hold.
    is_long = wide.shape[2] >= 2 * wide.shape[1] and wide.dtype != torch.bfloat16
    wide = _iterate_on_gram(wide) if is_long else _iterate(wide)
    return wide.mT if is_tall else wide


def _iterate(wide: Tensor) -> Tensor:
    """Newton-Schulz: X becomes (a + bG + cG²) X, where G is X Xᵀ."""
    for _ in range(_ITERATIONS):
        wide = wide.baddbmm(_higher_terms(wide @ wide.mT), wide, beta=_LINEAR)
    return wide


def _iterate_on_gram(wide: Tensor) -> Tensor:
    """The same, but G and the product of all factors move on, so X is multiplied only once."""
    gram = wide @ wide.mT
    linear = _LINEAR * torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device)
    factor = product = _higher_terms(gram) + linear
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _higher_terms(gram) + linear
        product = factor @ product
    return product @ wide


def _higher_terms(gram: Tensor) -> Tensor:
    return gram.baddbmm(gram, gram, beta=_CUBIC, alpha=_QUINTIC)


@cache
def share_out(shapes: tuple[Shape, ...], ranks: int) -> list[int]:
    """A rank for each matrix: the costliest first, each to the rank that has least to do."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]
    loads, owners = [(0, rank) for rank in range(min(ranks, len(shapes)))], [0] * len(shapes)
    for number in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        load, owners[number] = loads[0]
        heapq.heapreplace(loads, (load + costs[number], owners[number]))
    return owners


class Muon(AdamW):
    """For the groups that are `orthogonal`, with Nesterov momentum; the others get AdamW.

    Each rank orthogonalises only its share of the matrices, in `dtype`, so a step is a collective.
    That also keeps the ranks' weights equal where their machines round a product differently.
    """

    def __init__(
        self, param_groups: list[Group], momentum: float, beta2: float, dtype: torch.dtype
    ) -> None:
        super().__init__(param_groups, momentum, beta2)
        self.dtype = dtype

    def _apply(self, updates: list[Update]) -> None:
        super()._apply([update for update in updates if not update.group.orthogonal])
        orthogonal = [update for update in updates if update.group.orthogonal]
        if not orthogonal:
            return
        matrices = [weight for update in orthogonal for weight in update.weights]
        directions = iter(self._directions(matrices))
        for update in orthogonal:
            decay(update)
            descend(update.weights, [next(directions) for _ in update.weights], update.lr)

    def _directions(self, weights: list[Any]) -> list[Tensor]:
        """Move the momenta on. Return a direction in the shape of each weight."""
        momenta = self.moments(weights, "momentum_buffer")
        torch._foreach_lerp_(momenta, [weight.grad for weight in weights], 1 - self.momentum)
        shapes = tuple((len(weight), weight.numel() // len(weight)) for weight in weights)
        counts = [weight.numel() for weight in weights]
        counts.append(sum(counts) % 2)  # The sum below needs an even length.
        flat = weights[0].new_zeros(sum(counts), dtype=self.dtype)
        parts = flat.split(counts)
        for shape, numbers in _own_by_shape(shapes).items():
            ahead = [
                weights[number].grad.lerp(momenta[number], self.momentum) for number in numbers
            ]
            # Filters are kept channels last, and the order of the columns does not matter.
            stack = torch.stack([move.movedim(1, -1).reshape(shape) for move in ahead])
            done = orthogonalised(stack.to(self.dtype)) * (_SIZE_OF_UPDATE * math.sqrt(max(shape)))
            torch._foreach_copy_([parts[number].view(shape) for number in numbers], done.unbind())
        if world_size() > 1:
            # All but one rank add zeros, so a sum of the bits is exact. A gather would have to pad
            # each rank's part to the largest matrix.
            dist.all_reduce(flat.view(torch.int32))
        parts = flat.to(weights[0].dtype).split(counts)
        return [
            part.view(weight.movedim(1, -1).shape).movedim(-1, 1)
            for part, weight in zip(parts, weights, strict=False)
        ]


def _own_by_shape(shapes: tuple[Shape, ...]) -> dict[Shape, list[int]]:
    """The numbers of this rank's matrices. Those of one shape share their launches."""
    rank, own = dist.get_rank() if world_size() > 1 else 0, defaultdict(list)
    for number, owner in enumerate(share_out(shapes, world_size())):
        if owner == rank:
            own[shapes[number]].append(number)
    return own
