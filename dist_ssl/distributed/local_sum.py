"""Small sums among the CPU ranks of one machine, over Unix sockets.

gloo hands each collective through two threads of its own. On cores that are all busy that takes
about 0.5 ms, a tenth of a small network's step once batch norm has had its turns.
"""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.processes.ranks import Ranks


class LocalSum:
    """The first rank has a socket to each other rank, in their order. Those have one to it."""

    def __init__(self, peers: list[socket.socket], is_first: bool) -> None:
        self._peers, self._is_first = peers, is_first

    def set_timeout(self, seconds: float) -> None:
        for peer in self._peers:
            peer.settimeout(seconds)

    def __call__(self, values: Tensor) -> None:
        """Replace contiguous `values` by their sum over the ranks. A collective."""
        try:
            if not self._is_first:
                self._peers[0].sendall(values.numpy().data)
                _receive(self._peers[0], values)
                return
            heard = torch.empty_like(values)
            for peer in self._peers:
                values.add_(_receive(peer, heard))
            for peer in self._peers:
                peer.sendall(values.numpy().data)
        except OSError as error:
            raise dist.DistNetworkError(str(error)) from None


def _receive(peer: socket.socket, into: Tensor) -> Tensor:
    room = into.numpy().data.cast("B")
    while room:
        if not (count := peer.recv_into(room)):
            raise ConnectionError("Connection closed by peer")
        room = room[count:]
    return into


@contextmanager
def open_local_sum(ranks: Ranks) -> Iterator[LocalSum | None]:
    """None unless every rank can reach the first one's socket. A collective."""
    with ExitStack() as stack:
        own = stack.enter_context(socket.socket(socket.AF_UNIX))
        with tempfile.TemporaryDirectory() as folder:
            path, is_ready = f"{folder}/socket", False
            with suppress(OSError):
                if ranks.is_first:
                    own.bind(path)
                    own.listen(ranks.size)
            path = ranks.gather(path)[0]
            with suppress(OSError):
                if not ranks.is_first:
                    own.connect(path)
                    own.sendall(np.array([ranks.rank], np.int64).data)
                is_ready = True
            (some_failed,) = ranks.vote(not is_ready, stop_after=None)
        if some_failed:
            yield None
        elif ranks.is_first:
            peers = [stack.enter_context(own.accept()[0]) for _ in range(ranks.size - 1)]
            peers.sort(key=lambda peer: int(_receive(peer, torch.tensor([0], device="cpu"))))
            yield LocalSum(peers, is_first=True)
        else:
            yield LocalSum([own], is_first=False)
