"""One update: `stage` on the host, then parts that touch only the device and can be replayed."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dist_ssl.compiling import Compiler
from dist_ssl.data.loading.loader import Batch
from dist_ssl.distributed.batch_norm import connect_batch_norm
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.randomness import Purpose, mix
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.gradients import Gradients
from dist_ssl.training.inputs import Inputs
from dist_ssl.training.method_runner import MethodRunner
from dist_ssl.training.numbers import Numbers, stage_numbers, staged_clock
from dist_ssl.training.replay.fixed import Fixed
from dist_ssl.training.replay.replayer import RecordingFailed, Replayer
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State


class Result(NamedTuple):
    """All on the device. The average over ranks of the loss, or a metric, is the whole batch's."""

    loss: Tensor
    grad_norm: Tensor
    projections: Tensor
    metrics: Mapping[str, Tensor]


class Step:
    """Each call is a collective, and reads nothing from the device."""

    def __init__(
        self, state: State, schedule: Schedule, chunks: Chunks, hardware: Hardware, world: World
    ) -> None:
        self.state, self.schedule, self.chunks, self.hardware = state, schedule, chunks, hardware
        network, setting = state.network, state.config.train.replay
        connect_batch_norm(network, world.groups)
        self.sizes = state.view_sizes(schedule.total_steps)
        is_on = setting is True or (
            setting == "auto" and network.is_built_in and hardware.may_replay(world.size)
        )
        self.replayer = Replayer(
            network, network.method, world, is_on=is_on, insists=setting is True
        )
        self.compiler = Compiler(for_tapes=is_on) if hardware.compiles else None
        self._compiled_for: set[tuple[bool, int]] = set()
        self.inputs, self._fixed = (
            Inputs(state, chunks, self.sizes, hardware),
            Fixed(hardware.device),
        )
        self.gradients = Gradients(network, chunks, self.replayer, world)
        followers = list(network.method.followers)
        if network.teacher is not None:
            followers.append((network.teacher, network.backbone))
        self._followers: list[Tensor] = []
        self._leaders: list[Tensor] = []
        for follower, leader in followers:
            self._followers += follower.parameters()
            self._leaders += leader.parameters()

    @property
    def form_of_next(self) -> tuple[bool, int]:
        """Steps of one form run the same graphs, and need the same memory."""
        step = self.state.step
        return self.schedule.backbone_is_frozen(step), self.sizes.at(step)[0]

    @property
    def compiles_next(self) -> bool:
        return self.compiler is not None and self.form_of_next not in self._compiled_for

    def __call__(self, batch: Batch, between_passes: Callable[[], None] = lambda: None) -> Result:
        """`between_passes` may raise, to drop a long step. A dropped step changes nothing."""
        form = self.form_of_next
        with self.replayer.own_stream(), self._compiling():
            self.state.network.set_mode(frozen=form[0])
            runner, numbers = self._stage(batch)
            try:
                result = self._run(runner, numbers, between_passes)
            except RecordingFailed:
                self.gradients.reducer.restart()
                result = self._run(runner, numbers, between_passes)
        self._compiled_for.add(form)
        return result

    def _compiling(self) -> AbstractContextManager[None]:
        is_whole = not self.state.network.adapted.student.compiles_blocks
        return self.compiler.at_work(splits_for_ddp=is_whole) if self.compiler else nullcontext()

    def _stage(self, batch: Batch) -> tuple[MethodRunner, Numbers]:
        state, shares = self.state, self.chunks.shares
        clock = self.schedule.clock(state.step, shares)
        self.inputs.stage(batch, state.step)
        numbers = stage_numbers(state, self.schedule, clock, self._fixed, self.hardware)
        on_read = self.replayer.note_clock_read if self.replayer.is_on else None
        seed = int(mix(clock.seed, Purpose.PASS, state.step, shares.rank)[0])
        clock = staged_clock(clock, numbers, self.inputs, on_read)
        return MethodRunner(state.network, self.inputs, clock, seed, self.hardware), numbers

    def _run(
        self, runner: MethodRunner, numbers: Numbers, between_passes: Callable[[], None]
    ) -> Result:
        state = self.state

        def stage(number: int) -> Hashable:
            if self.chunks.count > 1:
                between_passes()
            self.inputs.stage_chunk(number)
            return self.inputs.counts

        with self.replayer.step((self.form_of_next, numbers.names)):
            self.gradients.begin()
            state.is_whole, is_updating = False, False
            try:
                loss, projections, metrics = self.gradients(runner, stage)
                is_updating = True
                grad_norm = self.replayer.run("update", partial(self._update, loss, numbers))
            except Exception as error:
                if isinstance(error, RecordingFailed) or not is_updating:
                    self.gradients.rewind()
                    state.is_whole = True
                raise
            state.step += 1
            state.is_whole = True
        # Copies, since the next step overwrites these.
        metrics = {name: value.clone() for name, value in metrics.items()}
        return Result(loss.clone(), grad_norm.clone(), projections.clone(), metrics)

    @torch.no_grad()
    def _update(self, loss: Tensor, numbers: Numbers) -> Tensor:
        """Return the gradient's norm before clipping."""
        state, weights = self.state, self.gradients.reducer.weights
        grad_norm = nn.utils.get_total_norm(
            [weight.grad for weight in weights if weight.grad is not None]
        )
        if most := state.config.optim.clip_grad_norm:
            nn.utils.clip_grads_with_norm_(weights, most, grad_norm)
        rates, weight_decay, ema_weight = numbers.of_update(self.hardware.dtype)
        state.optimizer.step(rates, weight_decay)
        if state.network.method.teacher_momentum is not None:
            gaps = torch._foreach_sub(self._leaders, self._followers)
            torch._foreach_mul_(gaps, ema_weight)
            torch._foreach_add_(self._followers, gaps)
        is_new_fault = ~(loss + grad_norm).isfinite() & (state.diverged_at == 0)
        state.diverged_at.copy_(torch.where(is_new_fault, numbers.next_step, state.diverged_at))
        return grad_norm
