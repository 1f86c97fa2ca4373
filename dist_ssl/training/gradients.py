"""The gradient of a batch, in chunks: gradient caching (Gao et al., 2021).

Each chunk leaves only small rows. The loss on all of them gives those rows' gradients, and each
chunk runs again to pass them on to the weights. The last chunk keeps its graph, and runs once.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from dist_ssl.distributed.reducer import Reducer
from dist_ssl.methods.base import Encoded, Output
from dist_ssl.models.buffers import Buffers
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.passes import Passes


class Gradients:
    def __init__(
        self, chunks: Chunks, reducer: Reducer, buffers: Buffers, device: torch.device
    ) -> None:
        self.chunks, self.reducer, self.buffers = chunks, reducer, buffers
        self._rows = torch.from_numpy(chunks.rows).to(device)

    def __call__(self, passes: Passes, rewind: Callable[[], None]) -> Output:
        """Leave the ranks' mean gradient in `.grad`. `rewind` undoes this step's changes to the
        buffers. A collective.
        """
        if not passes.spans_chunks:
            return self._of_single_images(passes)
        last = self.chunks.count - 1
        with torch.no_grad():
            parts = [_cached(passes.encode(number)) for number in range(last)]

        def whole_batch() -> Output:
            parts.append(passes.encode(last))
            return passes.loss(self._joined(parts))

        output = self.reducer.backward(whole_batch, is_last=last == 0)
        if last and any(it.requires_grad for it in _trainable(parts[last])):
            # A second pass must meet the buffers that the first one met, and move none.
            move_on = self.buffers.save()
            rewind()
            for number in range(last):
                again = partial(_again, passes, number, parts[number])
                self.reducer.backward(again, is_last=number == last - 1)
            move_on()
        elif last:
            self.reducer.finish()
        return Output(*output)

    def _of_single_images(self, passes: Passes) -> Output:
        """No loss spans chunks, so each runs once."""
        parts: list[Encoded] = []

        def one_chunk() -> tuple[Tensor]:
            encoded = passes.encode(len(parts))
            parts.append(_cached(encoded))
            return (passes.loss_of_images(encoded),)

        for number in range(self.chunks.count):
            self.reducer.backward(one_chunk, is_last=number == self.chunks.count - 1)
        with torch.no_grad():
            whole = self._joined(parts)
            return Output(passes.loss_of_images(whole), torch.cat(list(whole.views[:2])))

    def _joined(self, parts: list[Encoded]) -> Encoded:
        if len(parts) == 1:
            return parts[0]
        return Encoded(
            *(
                [
                    torch.cat(rows)[self._rows[view]]
                    for view, rows in enumerate(zip(*it, strict=True))
                ]
                for it in zip(*parts, strict=True)
            )
        )


def _trainable(encoded: Encoded) -> list[Tensor]:
    return list(chain(encoded.views, encoded.losses))


def _cached(encoded: Encoded) -> Encoded:
    """Copies, since a row can be a view that holds on to all of a chunk's tokens."""
    cached = Encoded(*([rows.detach().clone() for rows in it] for it in encoded))
    for rows in _trainable(cached):
        rows.requires_grad_()
    return cached


def _again(passes: Passes, number: int, cached: Encoded) -> tuple[Tensor]:
    """A stand-in for the loss, with the same gradient for this chunk's rows."""
    encoded = passes.encode(number, again=True)
    pairs = zip(_trainable(encoded), _trainable(cached), strict=True)
    terms = [(rows * first.grad).sum() for rows, first in pairs if first.grad is not None]
    return (torch.stack(terms).sum(),)
