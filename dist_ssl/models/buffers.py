"""Puts a module's buffers back as they were, in a few launches however many there are."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor, nn


class Buffers:
    def __init__(self, module: nn.Module) -> None:
        self._places = [
            (layer._buffers, name) for layer in module.modules() for name in layer._buffers
        ]

    @torch.no_grad()
    def save(self) -> Callable[[], None]:
        """Return the function that puts them back."""
        # A layer may put a new tensor in a buffer's place, instead of changing it.
        held = [store[name] for store, name in self._places]
        by_type: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in held:
            if buffer is not None:
                by_type[buffer.dtype].append(buffer)
        copies = [torch.cat([it.flatten() for it in alike]) for alike in by_type.values()]

        @torch.no_grad()
        def rewind() -> None:
            for (store, name), buffer in zip(self._places, held, strict=True):
                store[name] = buffer
            for alike, copy in zip(by_type.values(), copies, strict=True):
                parts = copy.split([it.numel() for it in alike])
                torch._foreach_copy_(alike, list(map(Tensor.view_as, parts, alike)))

        return rewind
