"""A run's length, and everything that is a function of the step."""

import math

from dist_ssl.config.methods import method_class
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.collectives import Shares
from dist_ssl.errors import UserError
from dist_ssl.methods.base import Clock


class Schedule:
    """A `step` counts the updates done so far. `has_begun` is true for a run with a checkpoint."""

    def __init__(
        self,
        config: Config,
        steps_per_epoch: int,
        batch_size: int | None = None,
        *,
        has_begun: bool = False,
    ) -> None:
        self.config, self.steps_per_epoch = config, steps_per_epoch
        self.batch_size = batch_size or config.train.batch_size
        train, optim = config.train, config.optim
        self.total_steps = train.steps or max(1, round(train.epochs * steps_per_epoch))
        self.last_step = min(self.total_steps, train.stop_at_step or self.total_steps)
        if optim.warmup_epochs is None:
            self.warmup_steps = self._usual_warmup(self.total_steps)
        else:
            self.warmup_steps = round(optim.warmup_epochs * steps_per_epoch)
        if self.warmup_steps >= self.total_steps:
            if config.was_chosen("optim.warmup_epochs") and not has_begun:
                raise UserError(
                    f"The warm-up ({self.warmup_steps:,} steps) is as long as the run "
                    f"({self.total_steps:,} steps). Lower optim.warmup_epochs."
                )
            self.warmup_steps = self._usual_warmup(self.total_steps)
            say(
                "The run is shorter than optim.warmup_epochs, so the warm-up is "
                f"{self.warmup_steps:,} steps."
            )
        # It caps the rate of a short run, whose cosine still ends on time.
        self._least_warmup = 1
        if optim.warmup_epochs is None:
            self._least_warmup = method_class(config.method.name).least_warmup_steps
        power = {"none": 0, "linear": 1, "sqrt": 0.5}[optim.lr_scaling]
        self.peak_lr = optim.lr * (self.batch_size / 256) ** power
        # The last step of a finished run that this one prolongs. Its rate had fallen to the end's.
        self.rewarms_at: int | None = None

    def clock(self, step: int, shares: Shares | None = None) -> Clock:
        return Clock(step, self.total_steps, self.steps_per_epoch, self.config.seed, shares or True)

    def lr(self, step: int) -> float:
        """Of the update that follows `step`."""
        if self.rewarms_at is None:
            return min(self._planned_lr(step), self.peak_lr * (step + 1) / self._least_warmup)
        length = max(1, self._usual_warmup(self.total_steps - self.rewarms_at))
        return self._planned_lr(step) * min(1, (step + 1 - self.rewarms_at) / length)

    def _usual_warmup(self, steps: int) -> int:
        return min(steps // 10, 10 * self.steps_per_epoch)

    def _planned_lr(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.peak_lr * (step + 1) / self.warmup_steps
        final = self.config.optim.final_lr
        return self.clock(step).cosine(self.peak_lr, final, first_step=self.warmup_steps)

    def backbone_lr(self, step: int) -> float:
        """`lr`, but for a warm-up that starts when the backbone thaws."""
        frozen_for = self.config.optim.freeze_backbone_epochs * self.steps_per_epoch
        if not (frozen_for and self.warmup_steps):
            return self.lr(step)
        thawed_for = step + 1 - frozen_for
        return min(self.lr(step), self.peak_lr * max(0, thawed_for) / self.warmup_steps)

    def weight_decay(self, step: int) -> float:
        first, final = self.config.optim.weight_decay, self.config.optim.final_weight_decay
        return first if final is None else self.clock(step).cosine(first, final)

    def backbone_is_frozen(self, step: int) -> bool:
        return self.clock(step).epoch < self.config.optim.freeze_backbone_epochs

    def logs(self, step: int) -> bool:
        return step in (1, self.total_steps) or step % self.config.log.every_steps == 0

    def evaluates(self, step: int) -> bool:
        if not self.config.eval.every_epochs:
            return False
        every = max(1, round(self.config.eval.every_epochs * self.steps_per_epoch))
        return step == self.total_steps or step % every == 0

    def is_milestone(self, step: int) -> bool:
        """The first step at or past each even share of the run."""
        count = self.config.checkpoint.milestones
        return (
            step > 0 and step * count // self.total_steps > (step - 1) * count // self.total_steps
        )

    def saves(self, step: int) -> bool:
        every = self.config.checkpoint.every_steps or math.inf
        return step == self.last_step or step % every == 0 or self.is_milestone(step)
