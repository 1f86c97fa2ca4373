"""The fixed shared memory into which workers cut their views, and its size."""

import os
import shutil

import numpy as np

from dist_ssl.console import count_bytes
from dist_ssl.errors import UserError
from dist_ssl.processes.sharing import SHARED_MEMORY, SharedBytes
from dist_ssl.processes.workers import TASKS_PER_WORKER
from dist_ssl.views.geometry import Cutter

_BLOCK_IMAGES = 256
_BLOCK_BYTES = 8 * 2**20


def view_shapes(count: int, cutter: Cutter, sizes: list[int] | None) -> list[tuple[int, ...]]:
    """Views travel as bytes, whatever their type. `sizes` are at most the cutter's own."""
    return [(count, size, size, cutter.pixels.pixel_bytes) for size in sizes or cutter.sizes]


def image_bytes(cutter: Cutter) -> int:
    return max(1, cutter.pixels.pixel_bytes * sum(size * size for size in cutter.sizes))


def _block_images(cutter: Cutter, share: int) -> int:
    """As few blocks to a share as the limits allow, and those of equal size."""
    most = max(1, min(_BLOCK_IMAGES, _BLOCK_BYTES // image_bytes(cutter)))
    return -(-share // -(-share // most))


def ring_bytes(cutter: Cutter, share: int, workers: int) -> int:
    return TASKS_PER_WORKER * workers * _block_images(cutter, share) * image_bytes(cutter)


def check_shared_memory(need: int) -> None:
    if (
        need
        and os.path.isdir(SHARED_MEMORY)
        and need > (free := shutil.disk_usage(SHARED_MEMORY).free)
    ):
        raise UserError(
            f"The loaders of this node need {count_bytes(need)} of shared memory, and "
            f"{SHARED_MEMORY} has {count_bytes(free)} free. Give the container more (docker run "
            f"--shm-size={max(1, -(-2 * need // 2**30))}g; in Kubernetes, a memory emptyDir at "
            f"{SHARED_MEMORY}), or lower data.workers."
        )


class Ring:
    """A slot holds the views of one block of `images`. There is one for each task under way."""

    def __init__(self, cutter: Cutter, share: int, workers: int) -> None:
        self.cutter, self.images = cutter, _block_images(cutter, share)
        self.slots = TASKS_PER_WORKER * workers
        self.shared = SharedBytes(ring_bytes(cutter, share, workers))

    def views(self, slot: int, count: int, sizes: list[int] | None) -> list[np.ndarray]:
        """For each view, `(count, S, S, bytes of a pixel)` uint8."""
        views: list[np.ndarray] = []
        start = slot * self.images * image_bytes(self.cutter)
        for shape in view_shapes(count, self.cutter, sizes):
            views.append(np.ndarray(shape, np.uint8, self.shared.memory, start))
            start += views[-1].nbytes
        return views
