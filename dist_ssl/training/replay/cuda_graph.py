"""Recordings on a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")


class CudaGraphs:
    """Graphs that share their memory. So a replay's result lasts only until the next replay."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """The default stream cannot be captured. Ordinary steps run on this one too, since DDP and
        autograd stay with the stream on which they first met a weight.
        """
        usual = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(usual)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Runs the Python of `work`, and none of its kernels. Returns what replays them."""
        graph = torch.cuda.CUDAGraph()
        # The loader's and NCCL's threads go on calling CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            result = work()

        def replay() -> T:
            graph.replay()
            return result

        return replay

    def start_afresh(self) -> None:
        """A pool ends with its last graph."""
        self._pool = torch.cuda.graph_pool_handle()
