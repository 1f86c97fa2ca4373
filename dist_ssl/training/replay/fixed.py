"""Tensors that keep their place in memory. Only these may carry values between recordings."""

from collections.abc import Hashable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from dist_ssl.models.buffers import copy_all

T = TypeVar("T")


class Fixed:
    """What is kept under a key moves only if its shapes or types change."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: dict[Hashable, list[Tensor]] = {}

    def empty(self, key: Hashable, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._room(key, [(shape, dtype)])[0]

    def keep(self, key: Hashable, values: T) -> T:
        """`values`, with copies for the tensors in its tuples, lists and dicts."""
        leaves, structure = tree_flatten(values)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        copies = self._room(key, [(tensor.shape, tensor.dtype) for tensor in tensors])
        copy_all(copies, tensors)
        rest = iter(copies)
        return structure.unflatten(
            [next(rest) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        )

    def _room(
        self, key: Hashable, forms: list[tuple[tuple[int, ...], torch.dtype]]
    ) -> list[Tensor]:
        if [(tensor.shape, tensor.dtype) for tensor in self._kept.setdefault(key, [])] != forms:
            self._kept[key] = [
                torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in forms
            ]
        return self._kept[key]
