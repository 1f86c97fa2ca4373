"""What the training step asks of a method."""

import copy
import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

Head = TypeVar("Head", bound=nn.Module)


@dataclass(frozen=True)
class Clock:
    """Where a run stands. Schedules are functions of this, so they have no state to save."""

    step: int  # updates done so far
    total_steps: int
    steps_per_epoch: int

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch

    def cosine(self, start: float, end: float, *, first_step: int = 0) -> float:
        """From `start` at `first_step` to `end` when the run is over."""
        done = (self.step - first_step) / (self.total_steps - first_step)
        return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


class Output(NamedTuple):
    # A scalar whose average over ranks is the loss of the whole batch.
    loss: Tensor
    # (2B, C), this rank's two main views one after the other. Health is measured on these.
    projections: Tensor


class Method(nn.Module):
    """Heads and a loss on top of a backbone that the trainer runs.

    The trainer calls `YourMethod(feature_dim, hidden_dim=..., out_dim=..., **args)`. Keep all
    state in parameters and buffers: those are what is saved. Batch norm layers are made to span
    all ranks.
    """

    # Whether `forward` can take more than two views.
    takes_small_crops: ClassVar[bool] = False
    # Whether partners should rank first among the projections, so that this is worth logging.
    contrastive: ClassVar[bool] = False
    # Whether the teacher's backbone is the one to evaluate and export.
    evaluates_teacher: ClassVar[bool] = False

    def __init__(self, *, teacher_momentum: float | None = None) -> None:
        """With a `teacher_momentum`, the trainer keeps a moving average of the backbone."""
        super().__init__()
        self.teacher_momentum = teacher_momentum
        self.followers: list[tuple[nn.Module, nn.Module]] = []

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        """Called once a step, on this rank's share of the whole batch, whatever the chunk size.

        `views` holds `(B, D)` features for each view. `teacher_views` holds the teacher's for the
        two main views, or nothing. B can differ between ranks.
        """
        raise NotImplementedError

    def follower_of(self, head: Head) -> Head:
        """A frozen copy that the trainer moves towards `head` after each step, like the teacher."""
        follower = copy.deepcopy(head).requires_grad_(False)
        self.followers.append((follower, head))
        return follower

    def levels(self, batch_size: int) -> tuple[float, float] | None:
        """The best and worst loss, to be logged beside it."""
        return None

    def learning_rate(self, head: str, clock: Clock, scheduled: float, peak: float) -> float:
        """The rate for the parameters under the attribute called `head`."""
        return scheduled
