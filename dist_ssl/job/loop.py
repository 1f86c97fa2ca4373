"""The training loop."""

import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from dist_ssl.console import progress, say
from dist_ssl.errors import Failure, Stopped
from dist_ssl.job.feed import Feed
from dist_ssl.job.monitor import Monitor
from dist_ssl.job.saver import Saver
from dist_ssl.loading.loader import Batch
from dist_ssl.monitoring.evaluator import Evaluator, pairs_sheet
from dist_ssl.monitoring.profiling import Tracer
from dist_ssl.reporting.reporter import Reporter, duration, summarise
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.status import Owner
from dist_ssl.training.state import Diverged
from dist_ssl.training.step import Result, Step


@dataclass
class Loop:
    """`owner` and `reporter` are None on all ranks but the first."""

    step: Step
    feed: Feed
    evaluator: Evaluator
    saver: Saver
    tracer: Tracer
    owner: Owner | None
    reporter: Reporter | None

    def __post_init__(self) -> None:
        self.state, self.schedule, self.world = self.step.state, self.step.schedule, self.step.world
        self.monitor = Monitor(self.step, self.feed)

    def run(self) -> None:
        """Train up to the pause or the end. If the ranks agree to stop earlier, save first."""
        try:
            self._train()
        except Failure as fault:
            # After a lost rank, a GPU may have applied a broken reduction: that is never saved.
            sound = fault.shared and not isinstance(fault, Diverged)
            if sound and (self.state.step or isinstance(fault, Stopped)):
                self.saver.save()
            if fault.shared:
                self.saver.wait()
            raise

    def _train(self) -> None:
        state, schedule = self.state, self.schedule
        first_step = state.step
        evaluated = self.world.gather(self.reporter and self.reporter.last_evaluated)[0]
        if schedule.evaluates(state.step) and evaluated != state.step:
            self._evaluate()
        with progress("Training", schedule.total_steps, done=state.step, lines=False) as advance:
            while state.step < schedule.last_step:
                self.tracer.before_step(state.step)
                batch = self.feed.next()
                if state.step == first_step:
                    self._show_pairs(batch)
                result = self.step(batch)
                self.tracer.after_step(state.step)
                advance()
                if schedule.logs(state.step):
                    self._log(result, batch, advance)
                if self.owner:
                    self.owner.note(step=state.step)
                self.saver.after_step()
                if schedule.evaluates(state.step):
                    self._evaluate()
        self.saver.save()
        self.saver.wait()

    def _show_pairs(self, batch: Batch) -> None:
        if self.reporter and self.state.config.log.pictures:
            reporter, sheet = self.reporter, pairs_sheet(self.step, batch)
            self._guarded(lambda: reporter.picture("pairs", "pairs.jpg", sheet, self.state.step))

    def _log(self, result: Result, batch: Batch, advance: Callable[..., None]) -> None:
        row = self.monitor.row(result, batch)
        if not (self.reporter and self.owner):
            return
        for title, text in self.monitor.warnings(row):
            self.reporter.warn(title, text)
        speed = row["images_per_s"] / self.state.config.train.batch_size
        self.owner.update(step=row["step"], steps_per_s=speed)
        self._record(row)
        if sys.stderr.isatty():
            advance(0, summarise(row))
        else:
            self._print(
                row, f"  {duration((self.schedule.total_steps - row['step']) / speed)} left"
            )

    def _evaluate(self) -> None:
        started = time.monotonic()
        row = self.evaluator.row(self.reporter)
        if len(row) > 1:
            self._record(row)
            self._print(row)
        self.monitor.leave_out(time.monotonic() - started)

    def _print(self, row: Row, ending: str = "") -> None:
        say(f"step {row['step']}/{self.schedule.total_steps}  {summarise(row)}{ending}")

    def _record(self, row: Row) -> None:
        if reporter := self.reporter:
            self._guarded(lambda: reporter.log(row))

    def _guarded(self, write: Callable[[], None]) -> None:
        """If the first rank cannot write, all ranks hear of it at the next vote."""
        assert self.owner
        try:
            self.owner.check_still_owner()
            write()
        except Failure as fault:
            self.world.faults.append(fault)
        except OSError as error:
            self.world.faults.append(
                Failure(f"Cannot write to {self.state.config.run_dir}: {error.strerror}.")
            )
