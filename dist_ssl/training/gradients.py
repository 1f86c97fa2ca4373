"""The gradient of a batch, in chunks: gradient caching (Gao et al., 2021).

Each chunk leaves only small rows. The loss on all of them gives those rows' gradients, and each
chunk runs again to pass them on to the weights. The last chunk keeps its graph, and runs once.

Each pass is a part of its own for the replayer, and chunks with equal counts share a recording.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dist_ssl.distributed.reducer import Reducer
from dist_ssl.distributed.world import World
from dist_ssl.methods.base import Encoded, Output
from dist_ssl.models.buffers import Buffers
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.method_runner import MethodRunner
from dist_ssl.training.network import Network
from dist_ssl.training.replay.fixed import Fixed
from dist_ssl.training.replay.replayer import Replayer

T = TypeVar("T")
# The gradient of each of a chunk's rows and losses. None where the loss does not use them.
Slopes = list[Tensor | None]


class Gradients:
    def __init__(self, network: Network, chunks: Chunks, replayer: Replayer, world: World) -> None:
        device = world.device
        self._chunks, self._replayer, self._fixed = chunks, replayer, Fixed(device)
        self.reducer = Reducer(network, world.groups, ranks_use_the_same=network.is_built_in)
        self._rows = torch.from_numpy(chunks.rows).to(device)
        self._at_start, self._after_passes = Buffers(network), Buffers(network)
        # Blocks that run again in the backward pass would move their statistics twice.
        is_checkpointed = network.adapted.student.handling.checkpoints_blocks
        self._after_forward = Buffers(network.backbone) if is_checkpointed else None

    def begin(self) -> None:
        """From here on, `rewind` undoes the step's changes to the buffers. A collective."""

        def clear_and_save() -> None:
            self.reducer.clear(in_place=self._replayer.keeps_places)
            self._at_start.save()

        self._replayer.run("begin", clear_and_save)

    def rewind(self) -> None:
        self._at_start.restore()

    def __call__(self, runner: MethodRunner, stage: Callable[[int], Hashable]) -> Output:
        """Leave the ranks' mean gradient in `.grad`. A collective.

        `stage` puts the chunk of a number in place, and returns what its passes depend on.
        """
        way = self._across_chunks if runner.spans_chunks else self._of_single_images
        output = way(runner, stage)
        if self._replayer.has_run_python:
            self.reducer.drop_unused()
        return output

    def _across_chunks(self, runner: MethodRunner, stage: Callable[[int], Hashable]) -> Output:
        run, keep, last = self._replayer.run, self._fixed.keep, self._chunks.count - 1
        parts = []
        for number in range(last):
            encoded = run(("first", stage(number)), torch.no_grad()(runner.encode))
            parts.append(keep(number, encoded))
        stage(last)
        output, slopes = keep("whole", run("whole", partial(self._whole_batch, runner, parts)))
        if not slopes:
            if last:
                run("finish", self.reducer.finish)
            return output
        # A second pass must meet the buffers that the first one met, and move none.
        run("rewind", self._set_buffers_aside)
        for number in range(last):
            counts, is_last = stage(number), number == last - 1
            again = partial(_again, runner, keep(("slopes", counts), slopes[number]))
            run(("again", counts, is_last), partial(self._backward, again, is_last=is_last))
        run("move on", self._after_passes.restore)
        return output

    def _whole_batch(
        self, runner: MethodRunner, cached: list[Encoded]
    ) -> tuple[Output, list[Slopes]]:
        """With the slopes of the cached chunks, if those have weights to pass them on to."""
        parts = _detached(cached)
        for part in parts:
            for rows in _trainable(part):
                rows.requires_grad_()

        def forward() -> tuple[Tensor, tuple[Output, bool]]:
            own = runner.encode()
            output = runner.loss(self._joined([*parts, own]))
            trains = any(rows.requires_grad for rows in _trainable(own))
            return output.loss, (_detached(output), trains)

        output, trains = self._backward(forward, is_last=not parts)
        return output, [[rows.grad for rows in _trainable(part)] for part in parts if trains]

    def _of_single_images(self, runner: MethodRunner, stage: Callable[[int], Hashable]) -> Output:
        """No loss spans chunks, so each runs once."""
        run, keep = self._replayer.run, self._fixed.keep
        parts: list[Encoded] = []

        def forward() -> tuple[Tensor, Encoded]:
            encoded = runner.encode()
            return runner.loss_of_images(encoded), _detached(encoded)

        def output() -> Output:
            whole = self._joined(parts)
            projections = torch.cat(list(whole.views[:2]))
            return Output(runner.loss_of_images(whole), projections, whole.metrics)

        for number in range(self._chunks.count):
            is_last = number == self._chunks.count - 1
            work = partial(self._backward, forward, is_last=is_last)
            parts.append(keep(number, run(("only", stage(number), is_last), work)))
        return keep("whole", run("join", output))

    def _backward(self, forward: Callable[[], tuple[Tensor, T]], *, is_last: bool) -> T:
        if (buffers := self._after_forward) is None:
            return self.reducer.backward(forward, is_last=is_last)

        def forward_and_save() -> tuple[Tensor, T]:
            results = forward()
            buffers.save()
            return results

        result = self.reducer.backward(forward_and_save, is_last=is_last)
        buffers.restore()
        return result

    def _set_buffers_aside(self) -> None:
        self._after_passes.save()
        self.rewind()

    def _joined(self, parts: list[Encoded]) -> Encoded:
        if len(parts) == 1:
            return parts[0]

        def in_order(by_chunk: list[list[Tensor]]) -> list[Tensor]:
            by_view = enumerate(zip(*by_chunk, strict=True))
            return [torch.cat(rows)[self._rows[view]] for view, rows in by_view]

        return Encoded(
            in_order([list(part.views) for part in parts]),
            in_order([list(part.teacher_views) for part in parts]),
            in_order([list(part.losses) for part in parts]),
            {
                name: torch.stack([part.metrics[name] for part in parts]).sum()
                for name in parts[0].metrics
            },
        )


def _trainable(encoded: Encoded) -> list[Tensor]:
    return [*encoded.views, *encoded.losses]


def _detached(values: T) -> T:
    return tree_map_only(Tensor, Tensor.detach, values)


def _again(runner: MethodRunner, slopes: Slopes) -> tuple[Tensor, None]:
    """A stand-in for the loss, with the same gradient for this chunk's rows."""
    pairs = zip(_trainable(runner.encode(again=True)), slopes, strict=True)
    terms = [(rows * slope).sum() for rows, slope in pairs if slope is not None]
    return torch.stack(terms).sum(), None
