"""The numbers that change from step to step, in one tensor that keeps its place on the device."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dist_ssl.distributed.hardware import Hardware
from dist_ssl.methods.base import Clock
from dist_ssl.training.inputs import Inputs
from dist_ssl.training.replay.fixed import Fixed
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State

_STEP, _DECAY, _EMA, _FIRST_VALUE = range(4)


@dataclass(frozen=True)
class Numbers:
    """`staged` is float64: the three above, the method's `names`, and each group's rate."""

    staged: Tensor
    names: tuple[str, ...]

    @property
    def next_step(self) -> Tensor:
        return self.staged[_STEP].long()

    def of_method(self) -> dict[str, Tensor]:
        return {name: self.staged[place] for place, name in enumerate(self.names, _FIRST_VALUE)}

    def of_update(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """The rates, the weight decay, and how far a moving average moves."""
        staged = self.staged.to(dtype)
        return staged[_FIRST_VALUE + len(self.names) :], staged[_DECAY], staged[_EMA]


def stage_numbers(
    state: State, schedule: Schedule, clock: Clock, fixed: Fixed, hardware: Hardware
) -> Numbers:
    method, step = state.network.method, clock.step
    lr = schedule.lr(step)
    backbone_lr = lr
    if state.network.behaviour.warms_up_after_freeze:
        backbone_lr = schedule.backbone_lr(step)
    backbone_lr *= state.weight_size or 1
    rates = [
        group.lr_scale
        * (
            method.learning_rate(group.head, clock, lr, schedule.peak_lr)
            if group.head
            else backbone_lr
        )
        for group in state.optimizer.groups
    ]
    momentum = 1.0 if method.teacher_momentum is None else clock.cosine(method.teacher_momentum, 1)
    values = method.step_values(clock)
    numbers = [step + 1, schedule.weight_decay(step), 1 - momentum, *values.values(), *rates]
    staged = hardware.upload(torch.from_numpy(np.array(numbers, np.float64)))
    return Numbers(fixed.keep("numbers", staged), tuple(values))


@dataclass(frozen=True)
class _WatchedClock(Clock):
    """Tells when a pass looks at the step, or at anything that follows from it."""

    on_read: Callable[[], None] = lambda: None

    def __getattribute__(self, name: str) -> Any:
        if name == "step":
            self.on_read()
        return super().__getattribute__(name)


def staged_clock(
    clock: Clock, numbers: Numbers, inputs: Inputs, on_read: Callable[[], None] | None = None
) -> Clock:
    """As a method's passes get it."""
    own = {field.name: getattr(clock, field.name) for field in fields(clock)}
    own["values"] = numbers.of_method()
    if inputs.needs.labels:
        _, own["labels"], own["classes"], _ = inputs.of_share()
    return _WatchedClock(**own, on_read=on_read) if on_read else Clock(**own)
