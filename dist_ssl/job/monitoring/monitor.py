"""Training rows: the only place where a step's values are read from the device."""

import math
import time
import zlib

import torch

from dist_ssl.data.loading.loader import Batch
from dist_ssl.distributed.collectives import Shares, sum_over_ranks
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.job.monitoring.health import projection_health
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.scores import KINDS
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import Diverged, State
from dist_ssl.training.step import Result

# Readers know a row of scores by these.
_NAMES_OF_OTHER_ROWS = (*(kind.key for kind in KINDS), "effective_rank")


class Monitor:
    def __init__(self, state: State, schedule: Schedule, world: World) -> None:
        self.state, self.schedule, self.world = state, schedule, world
        self._images = world.shares(schedule.batch_size)
        self._one_each = Shares((1,) * world.size, world.rank)
        self._since_step, self._since_time, self._waited = state.step, time.monotonic(), 0.0
        self._slow_steps, self._slow_seconds = 0, 0.0
        # Up to the last row. None if no step since the one before says how long others will take.
        self.steps_per_s: float | None = None

    def leave_out(self, seconds: float) -> None:
        """Time spent on evaluation is not part of the speed."""
        self._since_time += seconds

    def leave_out_step(self, seconds: float) -> None:
        """One that compiled or warmed up. It counts only in a row that has no other."""
        self._slow_steps += 1
        self._slow_seconds += seconds

    def row(self, result: Result, batch: Batch, seconds_waited: float) -> Row:
        """`seconds_waited` for data counts from the launch. Raises if any step so far was not
        finite. A collective.
        """
        config, step, method = self.state.config, self.state.step, self.state.network.method
        on_gpu, batch_size = self.world.device.type == "cuda", self.schedule.batch_size
        shared = {"grad_norm": result.grad_norm}
        if config.log.health:
            shared |= projection_health(
                result.projections,
                self._images,
                contrastive=method.contrastive,
                views=config.views.main_crops,
            )
        memory = torch.cuda.max_memory_allocated() if on_gpu else 0
        metric_names = zlib.crc32(repr(sorted(result.metrics)).encode())
        on_host = seconds_waited - self._waited, memory, metric_names
        own = [result.loss, self.state.diverged_at, *shared.values()]
        own += [result.loss.new_full((), value, dtype=torch.float64) for value in on_host]
        table = self._one_each.gather(torch.stack([value.double() for value in own])[None])
        losses, diverged, *values, waits, memories, names_by_rank = table.T.tolist()
        if any(diverged):
            raise Diverged(int(min(filter(None, diverged)))).on_all_ranks()
        seconds = time.monotonic() - self._since_time
        steps = step - self._since_step
        usual_steps, usual_seconds = steps - self._slow_steps, seconds - self._slow_seconds
        self.steps_per_s = usual_steps / usual_seconds if usual_steps else None
        row: Row = {
            "step": step,
            "epoch": self.schedule.clock(step).epoch,
            "loss": sum(losses) / len(losses),
        }
        if levels := method.levels(batch_size):
            row["loss_best"], row["loss_worst"] = levels
        row |= {
            "lr": self.schedule.lr(step - 1),
            **{name: of_ranks[0] for name, of_ranks in zip(shared, values, strict=True)},
            "images_per_s": (self.steps_per_s or steps / seconds) * batch_size,
            "data_wait": min(1.0, max(waits) / seconds),
            "bad_samples": len(self.state.bad_samples),
        }
        if on_gpu:
            row["device_memory_gb"] = max(memories) / 1e9
        if config.log.sample_keys:
            parts = self.world.gather([meta.key for meta in batch.metadata])
            row["keys"] = [key for part in parts for key in part]
        if len(set(names_by_rank)) > 1:
            raise UserError(
                f"At step {step:,}, the method's metrics have other names on some ranks. Return "
                "the same on all."
            ).on_all_ranks()
        if result.metrics:
            row |= self._mean_metrics(result, taken={*row, *_NAMES_OF_OTHER_ROWS})
        self._since_step, self._since_time, self._waited = step, time.monotonic(), seconds_waited
        self._slow_steps, self._slow_seconds = 0, 0.0
        return row

    def _mean_metrics(self, result: Result, taken: set[str]) -> dict[str, float]:
        """A collective."""
        names = sorted(result.metrics)
        for name in taken.intersection(names):
            raise UserError(
                f"The method has a metric called {name}, which the trainer logs too. Rename it."
            ).on_all_ranks()
        own = torch.stack([result.metrics[name].double() for name in names])
        means = zip(names, (sum_over_ranks(own) / self.world.size).tolist(), strict=True)
        # JSON has no NaN.
        return {name: mean for name, mean in means if math.isfinite(mean)}
