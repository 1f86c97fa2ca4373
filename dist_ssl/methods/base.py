"""What the training step asks of a method."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from dist_ssl.config.methods import MethodSettings
from dist_ssl.distributed.collectives import Shares
from dist_ssl.models.adapter import Backbone, Crops
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.task_heads import Classes
from dist_ssl.models.text import TextSpec
from dist_ssl.models.text_adapter import Captions
from dist_ssl.models.tokens import Features
from dist_ssl.models.widths import Widths
from dist_ssl.randomness import Purpose, mix

Head = TypeVar("Head", bound=nn.Module)
_NO_METRICS: Mapping[str, Tensor] = MappingProxyType({})


@dataclass(frozen=True)
class Clock:
    """Where a run stands. Schedules are functions of this, so they have no state to save."""

    step: int  # updates done so far
    total_steps: int
    steps_per_epoch: int
    seed: int = 0
    # How many of the batch's images each rank holds: for a loss's `gather`, and `all_gather`.
    shares: Shares | Literal[True] = True
    # What `Method.step_values` gave for this step, as scalars on the device.
    values: Mapping[str, Tensor] = field(default_factory=dict)
    # `(B,)` for this rank's share of the batch, if the method takes labels. See `Crops`.
    labels: Tensor | None = None
    classes: Tensor | None = None

    @property
    def epoch(self) -> float:
        return self.step / self.steps_per_epoch

    def cosine(self, start: float, end: float, *, first_step: int = 0) -> float:
        """From `start` at `first_step` to `end` when the run is over."""
        done = (self.step - first_step) / (self.total_steps - first_step)
        return end + (start - end) * (1 + math.cos(math.pi * done)) / 2

    def generator(self) -> torch.Generator:
        """A new one, on the CPU, that gives all ranks the same numbers in this step."""
        return torch.Generator().manual_seed(int(mix(self.seed, Purpose.SHARED, self.step)[0]))


class Networks(NamedTuple):
    student: Backbone
    teacher: Backbone | None


class Chunk(NamedTuple):
    """This rank's part of the images that go through the backbone together.

    Where batch norm trains, a chunk holds other images for each view. Compare views in `forward`.
    """

    by_size: list[Crops]
    # With `FrozenTeacherSettings`: that model's features, with a row for each of `main`. Or those
    # of a locked image tower that has run already; the crops then have no pixels.
    targets: Features | None = None
    captions: Captions | None = None
    # (V * N, S, S) uint8, a row for each of `main`: class numbers, and 255 where there is none.
    masks: Tensor | None = None
    # With `takes_classes`: how many labels, or labelled pixels, an image of the whole batch has on
    # average. Divided by it, the images' summed losses give the mean over all labels.
    labelled: Tensor | None = None

    @property
    def main(self) -> Crops:
        """The two main views, or the only one."""
        alike = self.by_size[0]
        return alike.views(0, min(2, alike.rows.views))


class Encoded(NamedTuple):
    """What is kept of a chunk. Entry v of each list has a row for each image of view v."""

    # (N, ...): small rows, for `forward`.
    views: Sequence[Tensor]
    # (N, ...): rows that get no gradient, such as a teacher's features.
    teacher_views: Sequence[Tensor] = ()
    # (N,): losses of single images. Each entry's mean over the batch is added to the loss.
    losses: Sequence[Tensor] = ()
    # (N,) or (V * N,): a value for each row. Its mean over the batch is logged under its name.
    metrics: Mapping[str, Tensor] = _NO_METRICS


class Output(NamedTuple):
    # A scalar whose average over ranks is the loss of the whole batch.
    loss: Tensor
    # (2B, C), this rank's main views one after the other, or (B, C). Health is measured on these.
    projections: Tensor
    # Scalars. Each is averaged over the ranks, and logged under its name.
    metrics: Mapping[str, Tensor] = _NO_METRICS


class Method(nn.Module):
    """Heads and a loss on top of a backbone.

    The trainer calls the class with `feature_dim`, and with the settings under `method` and in
    `method.args` as keywords. Keep all state in parameters and buffers: those are what is saved.
    Batch norm layers are made to span all ranks.
    """

    # The keys that it takes under `method`, with their types and defaults.
    Settings: ClassVar[Any] = MethodSettings

    # Whether it takes a single view of each image. `views.main_crops` must then be 1.
    takes_one_view: ClassVar[bool] = False
    # Whether `forward` can take more than two views.
    takes_small_crops: ClassVar[bool] = False
    # Whether chunks carry the images' labels. A run then needs some, and a resume the same ones.
    takes_labels: ClassVar[bool] = False
    # Whether chunks carry the images' masks. A run then needs some, and a resume the same ones.
    takes_masks: ClassVar[bool] = False
    # Whether it has a `head` for the classes of those labels or masks. Labels are then places among
    # the classes. The head is scored, exported and used by `predict`. See `Supervised`.
    takes_classes: ClassVar[bool] = False
    # Whether chunks carry a caption for each image. See `TwoTowers`.
    takes_captions: ClassVar[bool] = False
    # Whether partners should rank first among the projections, so that this is worth logging.
    contrastive: ClassVar[bool] = False
    # Whether the teacher's backbone is the one to evaluate and export.
    evaluates_teacher: ClassVar[bool] = False
    # Without `optim.warmup_epochs`, the rate takes at least this many steps to rise to its peak.
    least_warmup_steps: ClassVar[int] = 1

    def __init__(self, *, teacher_momentum: float | None = None) -> None:
        """With a `teacher_momentum`, the trainer keeps a moving average of the backbone."""
        super().__init__()
        self.teacher_momentum = teacher_momentum
        self.followers: list[tuple[nn.Module, nn.Module]] = []

    def suit(self, backbone: nn.Module, channels: int, sizes: list[int]) -> None:
        """Called once, after construction: add heads that depend on more than the features' width,
        or refuse the backbone or a size of view. Do not keep `backbone`.
        """

    def suit_frozen_teacher(self, student: Widths, teacher: Widths) -> None:
        """With `FrozenTeacherSettings`, called after `suit`: add heads of the teacher's widths."""

    def suit_text(self, text: TextSpec, width: int) -> None:
        """With `takes_captions`, called after `suit`: add both towers' projections."""

    def suit_classes(self, classes: Classes, backbone: nn.Module, spec: BackboneSpec) -> None:
        """With `takes_classes`, called after `suit`: add the `head`. Do not keep `backbone`."""

    def start_from(self, probe: nn.Linear, counts: Tensor) -> None:
        """With `takes_classes`, a new run gives a linear probe, and how often each class occurs."""

    def set_centres(self, pooled: Tensor, patches: Tensor | None = None) -> None:
        """With `FrozenTeacherSettings`, a new run gives the teacher's mean features of the data."""

    def step_values(self, clock: Clock) -> Mapping[str, float]:
        """Numbers that follow the clock, such as a temperature. They reach `encode` and `forward`
        as the tensors `clock.values`, so that a recorded step can be replayed with new ones.
        """
        return {}

    def encode(self, networks: Networks, chunk: Chunk, clock: Clock) -> Encoded:
        """Called for each chunk, and for most a second time: it must give the same result again.

        Whatever is large, such as patch tokens, should end here in a loss for each image.
        """
        student, teacher = networks
        views = [rows for crops in chunk.by_size for rows in crops.split(student(crops).pooled)]
        return Encoded(views, chunk.main.split(teacher(chunk.main).pooled) if teacher else [])

    def forward(self, views: list[Tensor], teacher_views: list[Tensor], clock: Clock) -> Output:
        """Called once a step, on this rank's share of the whole batch, whatever the chunk size.

        `views` holds `(B, D)` features for each view. `teacher_views` holds the teacher's for the
        main views, or nothing. B can differ between ranks. A method whose losses all come from
        `encode` leaves this out, and each chunk then runs only once.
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
