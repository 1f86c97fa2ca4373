"""One update."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.compiling import Compiler
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.reducer import Reducer
from dist_ssl.loading.loader import Batch
from dist_ssl.methods.base import Chunk, Clock
from dist_ssl.models.buffers import Buffers
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.gradients import Gradients
from dist_ssl.training.inputs import Inputs
from dist_ssl.training.passes import Passes
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State


class Result(NamedTuple):
    """All on the device. The loss's average over ranks is that of the whole batch."""

    loss: Tensor
    grad_norm: Tensor
    projections: Tensor


class Step:
    """Each call is a collective, and reads nothing from the device."""

    def __init__(
        self, state: State, schedule: Schedule, chunks: Chunks, hardware: Hardware
    ) -> None:
        self.state, self.schedule, self.chunks, self.hardware = state, schedule, chunks, hardware
        self.compiler = Compiler() if hardware.compiles else None
        self._compiled_for: set[tuple[bool, int]] = set()
        network = state.network
        self._inputs = Inputs(state, chunks, hardware)
        self._buffers = Buffers(network)
        self.reducer = Reducer(network)
        self._gradients = Gradients(chunks, self.reducer, self._buffers, hardware.device)
        self._trained = [it for it in network.parameters() if it.requires_grad]
        followers = list(network.method.followers)
        if network.teacher is not None:
            followers.append((network.teacher, network.backbone))
        self._followers: list[Tensor] = [it for pair in followers for it in pair[0].parameters()]
        self._leaders: list[Tensor] = [it for pair in followers for it in pair[1].parameters()]

    def view_sizes(self, step: int) -> list[int]:
        """The side of each view in the batch that follows `step`."""
        stages = self.state.network.sizes_by_stage
        return stages[self.schedule.stage(step, len(stages))]

    @property
    def form_of_next(self) -> tuple[bool, int]:
        """Steps of one form run the same graphs, and need the same memory."""
        step = self.state.step
        return self.schedule.backbone_is_frozen(step), self.view_sizes(step)[0]

    @property
    def compiles_next(self) -> bool:
        return self.compiler is not None and self.form_of_next not in self._compiled_for

    def __call__(self, batch: Batch, between_passes: Callable[[], None] = lambda: None) -> Result:
        """`between_passes` may raise, to drop a long step. A dropped step changes nothing."""
        state, network = self.state, self.state.network
        clock = self.schedule.clock(state.step, self.chunks.shares)
        frozen, side = form = self.form_of_next
        network.set_mode(frozen=frozen)
        state.optimizer.zero_grad()
        chunk_of = self._inputs.of(batch, state.step, side)

        def chunk(number: int) -> Chunk:
            if self.chunks.count > 1:
                between_passes()
            return chunk_of(number)

        passes = Passes(network.method, network.adapted, self.chunks, chunk, clock, self.hardware)
        rewind = self._buffers.save()
        state.is_whole = False
        try:
            with self.compiler.at_work() if self.compiler else nullcontext():
                loss, projections = self._gradients(passes, rewind)
        except Exception:
            rewind()
            state.is_whole = True
            raise
        grad_norm = self._update(clock)
        state.step += 1
        is_new_fault = ~(loss + grad_norm).isfinite() & (state.diverged_at == 0)
        state.diverged_at.masked_fill_(is_new_fault, state.step)
        state.is_whole = True
        self._compiled_for.add(form)
        return Result(loss, grad_norm, projections)

    @torch.no_grad()
    def _update(self, clock: Clock) -> Tensor:
        """Return the gradient's norm before clipping."""
        state, schedule, method = self.state, self.schedule, self.state.network.method
        grad_norm = nn.utils.get_total_norm(
            [it.grad for it in self._trained if it.grad is not None]
        )
        if most := state.config.optim.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(self._trained, most, grad_norm)
        lr, weight_decay = schedule.lr(state.step), schedule.weight_decay(state.step)
        backbone_lr = schedule.backbone_lr(state.step) if state.began_in > 1 else lr
        backbone_lr *= state.weight_size or 1
        for group in state.optimizer.param_groups:
            head = group["head"]
            own = method.learning_rate(head, clock, lr, schedule.peak_lr) if head else backbone_lr
            group["lr"] = own * group["lr_scale"]
            group["weight_decay"] = weight_decay * group["decays"]
        state.optimizer.step()
        if method.teacher_momentum is not None:
            momentum = clock.cosine(method.teacher_momentum, 1.0)
            torch._foreach_lerp_(self._followers, self._leaders, 1 - momentum)
        return grad_norm
