"""Training rows: the only place where a step's values are read from the device."""

import time

import torch

from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.loading.loader import Batch
from dist_ssl.monitoring.health import projection_health
from dist_ssl.runs.metrics import Row
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import Diverged, State
from dist_ssl.training.step import Result


class Monitor:
    def __init__(self, state: State, schedule: Schedule, world: World) -> None:
        self.state, self.schedule, self.world = state, schedule, world
        self._images = world.shares(schedule.batch_size)
        self._one_each = Shares((1,) * world.size, world.rank)
        self._since_step, self._since_time, self._waited = state.step, time.monotonic(), 0.0

    def leave_out(self, seconds: float) -> None:
        """Time spent on evaluation is not part of the speed."""
        self._since_time += seconds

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
        on_host = seconds_waited - self._waited, torch.cuda.max_memory_allocated() if on_gpu else 0
        own = [result.loss, self.state.diverged_at, *shared.values()]
        own += [result.loss.new_full((), it, dtype=torch.float64) for it in on_host]
        table = self._one_each.gather(torch.stack([it.double() for it in own])[None])
        losses, diverged, *values, waits, memories = table.T.tolist()
        if any(diverged):
            raise Diverged(int(min(filter(None, diverged)))).on_all_ranks()
        seconds = time.monotonic() - self._since_time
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
            "images_per_s": (step - self._since_step) * batch_size / seconds,
            "data_wait": min(1.0, max(waits) / seconds),
            "bad_samples": len(self.state.bad_samples),
        }
        if on_gpu:
            row["device_memory_gb"] = max(memories) / 1e9
        if config.log.sample_keys:
            parts = self.world.gather([about.key for about in batch.abouts])
            row["keys"] = [key for part in parts for key in part]
        self._since_step, self._since_time, self._waited = step, time.monotonic(), seconds_waited
        return row
