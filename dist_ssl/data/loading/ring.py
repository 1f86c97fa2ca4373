"""Shared memory for whole batches. Workers cut views into it, and a device copies them out."""

import mmap
import weakref
from typing import Any

import numpy as np

from dist_ssl.data.views.geometry import Cutter
from dist_ssl.distributed.processes.sharing import SharedFile


def view_shapes(count: int, cutter: Cutter, sizes: list[int] | None) -> list[tuple[int, ...]]:
    """Views travel as bytes, whatever their type. `sizes` are at most the cutter's own."""
    return [(count, size, size, cutter.pixels.pixel_bytes) for size in sizes or cutter.sizes]


def image_bytes(cutter: Cutter) -> int:
    return max(1, cutter.pixels.pixel_bytes * sum(size * size for size in cutter.sizes))


def views_in(memory: Any, shapes: list[tuple[int, ...]]) -> list[Any]:
    """A slot's bytes, as an array or a tensor, to `(N, S, S, bytes of a pixel)` for each view."""
    ends = np.cumsum([np.prod(shape) for shape in shapes]).tolist()
    return [
        memory[start:end].reshape(shape)
        for start, end, shape in zip([0, *ends], ends, shapes, strict=False)
    ]


class Ring:
    """A slot holds one batch, for as long as anything refers to its pixels. Then it is used again,
    so there are only ever as many as were in use at once.
    """

    def __init__(self, cutter: Cutter, share: int) -> None:
        pages = -(-max(1, share) * image_bytes(cutter) // mmap.ALLOCATIONGRANULARITY)
        self._slot_bytes, self._file = pages * mmap.ALLOCATIONGRANULARITY, SharedFile()
        self._mapped: dict[int, mmap.mmap] = {}
        self._free: list[int] = []

    def __len__(self) -> int:
        return len(self._mapped)

    def take(self) -> tuple[int, np.ndarray]:
        """A free slot and its bytes. Only one thread of the process that made the ring may."""
        if not self._free:
            self._file.grow((len(self) + 1) * self._slot_bytes)
            self._free.append(len(self))
        slot = self._free.pop()
        memory = self.bytes_of(slot)
        weakref.finalize(memory, self._free.append, slot)
        return slot, memory

    def bytes_of(self, slot: int) -> np.ndarray:
        """Its `base` lasts as long as the slot does."""
        if slot not in self._mapped:
            self._mapped[slot] = self._file.mapped(slot * self._slot_bytes, self._slot_bytes)
        return np.ndarray(self._slot_bytes, np.uint8, self._mapped[slot])
