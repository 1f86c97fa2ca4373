"""Checkpoints, written by the first rank in the background."""

import time
from concurrent.futures import Future
from typing import Any

from dist_ssl.distributed.world import World, finished, in_background
from dist_ssl.reporting.reporter import Reporter
from dist_ssl.runs import checkpoints
from dist_ssl.runs.status import Owner
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State


class Saver:
    """`owner` and `reporter` are None on all ranks but the first."""

    def __init__(
        self,
        state: State,
        schedule: Schedule,
        shards: dict[str, list[Any]],
        world: World,
        owner: Owner | None,
        reporter: Reporter | None,
    ) -> None:
        self.state, self.schedule, self.shards, self.world = state, schedule, shards, world
        self.owner, self.reporter = owner, reporter
        self._newest = max(checkpoints.saved(owner.run_dir), default=None) if owner else None
        self._started_at = time.monotonic()
        self._writing: Future[None] = finished(None)

    def after_step(self) -> None:
        if self.schedule.saves(self.state.step):
            self.save()
        elif self._writing.done():
            minutes = self.state.config.checkpoint.every_minutes
            if error := self._writing.exception():
                self.world.faults.append(error)
            elif minutes and time.monotonic() - self._started_at > 60 * minutes:
                # Saving takes no collective, so one rank's clock can decide.
                self._start()

    def save(self) -> None:
        """Begin a save once the one before has ended. A collective."""
        self.wait()
        self._start()

    def wait(self) -> None:
        """A collective, which raises if the last save failed."""
        self.world.wait_for(self._writing, stop_after=None)

    def _start(self) -> None:
        owner, reporter, step = self.owner, self.reporter, self.state.step
        if owner is None or reporter is None or step == self._newest:
            return
        self._newest, self._started_at = step, time.monotonic()
        encode = self.state.snapshot(self.schedule.total_steps, self.shards)
        milestone, keep = self.schedule.is_milestone(step), self.state.config.checkpoint.keep

        def write() -> None:
            files = encode()
            owner.check_still_owner()
            # A resume relies on the rows up to its step being there.
            reporter.metrics.sync()
            checkpoints.write(owner.run_dir, step, files, milestone=milestone, keep=keep)
            owner.update(checkpoint_step=step)

        self._writing = in_background(write)
