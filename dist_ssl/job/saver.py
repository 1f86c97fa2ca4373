"""When checkpoints are taken."""

import time
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from dist_ssl.console import say
from dist_ssl.distributed.processes.background import finished
from dist_ssl.distributed.world import World, is_lost_contact
from dist_ssl.errors import Failure, Stopped
from dist_ssl.job.outputs import Outputs
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import Diverged, State


class Saver:
    def __init__(
        self,
        state: State,
        schedule: Schedule,
        shards: dict[str, list[Any]],
        world: World,
        outputs: Outputs,
    ) -> None:
        self.state, self.schedule, self.world, self.outputs = state, schedule, world, outputs
        self._snapshot = partial(state.snapshot, schedule, shards)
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

    def rescue(self, error: BaseException) -> None:
        """Save what `error` has left sound. A collective only if all ranks hold that error."""
        state, is_shared = self.state, isinstance(error, Failure) and error.shared
        # After a lost rank, a GPU may have applied a broken reduction.
        is_doubtful = self.world.device.type == "cuda" and is_lost_contact(error)
        is_sound = state.is_whole and not (is_doubtful or self.world.has_stray_work)
        is_worth_it = is_sound and (state.step > 0 or isinstance(error, Stopped))
        if is_shared:
            self.wait()
        wait([self._writing])
        if is_worth_it and not isinstance(error, Diverged):
            self._start()
        if is_shared:
            self.wait()
        elif fault := self._writing.exception():
            say(f"Error: {fault}")

    def _start(self) -> None:
        step, self._started_at = self.state.step, time.monotonic()
        self._writing = self.outputs.save(step, self._snapshot, self.schedule.is_milestone(step))
