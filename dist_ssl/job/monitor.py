"""Training rows: the only place where a step's values are read from the device."""

import time

import torch

from dist_ssl.distributed.collectives import Shares
from dist_ssl.job.feed import Feed
from dist_ssl.loading.loader import Batch
from dist_ssl.monitoring.health import projection_health
from dist_ssl.runs.metrics import Row
from dist_ssl.training.state import Diverged
from dist_ssl.training.step import Result, Step

_SPREAD_OF_A_COLLAPSE = 0.02
# Some healthy heads start with little spread, so in the warm-up only none at all counts.
_SPREAD_OF_A_COLLAPSE_IN_WARMUP = 1e-3
_SECONDS_OF_WAITING_TO_WARN = 30


class Monitor:
    def __init__(self, step: Step, feed: Feed) -> None:
        self.state, self.schedule, self.world, self.feed = (
            step.state,
            step.schedule,
            step.world,
            feed,
        )
        self.config = step.state.config
        counts = (
            len(self.world.share(feed.order.batch_size, rank)) for rank in range(self.world.size)
        )
        self.shares = Shares(tuple(counts), self.world.rank)
        self._since_step, self._since_time = self.state.step, time.monotonic()
        self._starved_for = 0.0
        self._warned: set[str] = set()

    def leave_out(self, seconds: float) -> None:
        """Time spent on evaluation is not part of the speed."""
        self._since_time += seconds

    def row(self, result: Result, batch: Batch) -> Row:
        """A collective. Raises if any step so far was not finite."""
        config, step, method = self.config, self.state.step, self.state.network.method
        on_device = {
            "loss": result.loss,
            "diverged_at": self.state.diverged_at,
            "grad_norm": result.grad_norm,
        }
        if config.log.health:
            on_device |= projection_health(
                result.projections, self.shares, contrastive=method.contrastive
            )
        values = dict(
            zip(
                on_device,
                torch.stack([it.double() for it in on_device.values()]).tolist(),
                strict=True,
            )
        )
        seconds = time.monotonic() - self._since_time
        memory = torch.cuda.max_memory_allocated() / 1e9 if self.world.device.type == "cuda" else 0
        keys = [about.key for about in batch.abouts] if config.log.sample_keys else []
        own = (
            values.pop("loss"),
            values.pop("diverged_at"),
            self.feed.seconds_waited / seconds,
            memory,
            keys,
        )
        losses, diverged, waits, memories, all_keys = zip(*self.world.gather(own), strict=True)
        if any(diverged):
            raise Diverged(int(min(filter(None, diverged)))).on_all_ranks()
        row: Row = {
            "step": step,
            "epoch": self.schedule.clock(step).epoch,
            "loss": sum(losses) / len(losses),
        }
        if levels := method.levels(config.train.batch_size):
            row["loss_best"], row["loss_worst"] = levels
        row |= {
            "lr": self.schedule.lr(step - 1),
            **values,
            "images_per_s": (step - self._since_step) * config.train.batch_size / seconds,
            "data_wait": min(1.0, max(waits)),
            "bad_samples": len(self.state.bad_samples),
        }
        if memory:
            row["device_memory_gb"] = max(memories)
        if config.log.sample_keys:
            row["keys"] = [key for part in all_keys for key in part]
        # A CPU that loads for itself has nothing better to do with that time.
        too_much = 0.25 if self.world.device.type == "cuda" or self.feed.workers else 0.6
        self._starved_for = self._starved_for + seconds if row["data_wait"] > too_much else 0.0
        self._since_step, self._since_time, self.feed.seconds_waited = step, time.monotonic(), 0.0
        return row

    def warnings(self, row: Row) -> list[tuple[str, str]]:
        """Titles and advice, each once in a launch."""
        found = {}
        in_warmup = row["step"] <= self.schedule.warmup_steps
        least = _SPREAD_OF_A_COLLAPSE_IN_WARMUP if in_warmup else _SPREAD_OF_A_COLLAPSE
        if row.get("spread", 1) < least:
            found["The projections have collapsed"] = (
                f"At step {row['step']:,} all images map to nearly one point (spread "
                f"{row['spread']:.2g}). Try a lower optim.lr, a longer optim.warmup_epochs or less "
                "optim.weight_decay, and look at the augmented pairs in report.html."
            )
        if self.config.log.health and self._starved_for > _SECONDS_OF_WAITING_TO_WARN:
            found["The devices are waiting for data"] = (
                f"{row['data_wait']:.0%} of the time goes to loading. Try more data.workers (now "
                f"{self.feed.workers}) and cores, smaller images (pack --max-side), or a "
                "faster disk."
            )
        new = [(title, text) for title, text in found.items() if title not in self._warned]
        self._warned.update(found)
        return new
