"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from dist_ssl.console import duration, say, still_working
from dist_ssl.data.loading.loader import Batch
from dist_ssl.job.feed import Feed
from dist_ssl.job.monitoring.alarms import Alarms
from dist_ssl.job.monitoring.evaluator import Evaluator
from dist_ssl.job.monitoring.monitor import Monitor
from dist_ssl.job.monitoring.pairs import pairs_sheet
from dist_ssl.job.monitoring.profiling import Tracer
from dist_ssl.job.outputs import Outputs
from dist_ssl.job.saver import Saver
from dist_ssl.job.step_guard import StepGuard
from dist_ssl.progress import progress, shows_bar
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.reporting.reporter import summarise
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State


@dataclass
class Loop:
    state: State
    schedule: Schedule
    feed: Feed
    take_step: StepGuard
    monitor: Monitor
    evaluator: Evaluator
    alarms: Alarms
    tracer: Tracer
    saver: Saver
    outputs: Outputs

    def run(self, last_evaluated: int | None) -> None:
        """Train up to the pause or the end. Whatever stops it earlier, save what is sound."""
        # A branch has its start at any step, and the end is judged against it.
        due_at = 0 if last_evaluated is None else self.state.step
        try:
            with self.take_step.at_work(partial(self.outputs.end, "failed")):
                if self.schedule.evaluates(due_at) and last_evaluated != self.state.step:
                    self._evaluate()
                self._train()
                with still_working("Saving"):
                    self.saver.save()
                    self.saver.wait()
        except BaseException as error:
            self.saver.rescue(error)
            raise

    def _train(self) -> None:
        state, schedule, first_step = self.state, self.schedule, self.state.step
        with progress("Training", schedule.total_steps, unit="steps", done=state.step) as advance:
            while state.step < schedule.last_step:
                self.tracer.before_step(state.step)
                started, batch = time.monotonic(), self.feed.next()
                if state.step == first_step:
                    self._draw_views(batch)
                elif self.take_step.is_cancellable:
                    self.saver.save()
                # A launch's first step waits for the loader and warms caches, and may compile.
                is_typical = state.step > first_step and not self.take_step.compiles_next
                result = self.take_step(batch)
                self.tracer.after_step(state.step)
                self.outputs.reached(state.step, has_row=schedule.logs(state.step))
                if not is_typical:
                    self.monitor.leave_out_step(time.monotonic() - started)
                advance(is_typical=is_typical)
                if schedule.logs(state.step):
                    self._log(self.monitor.row(result, batch, self.feed.seconds_waited), advance)
                self.saver.after_step()
                if schedule.evaluates(state.step):
                    self._evaluate()

    def _draw_views(self, batch: Batch) -> None:
        if batch.pixels:
            draw = partial(pairs_sheet, self.state.config.views, batch, self.state.spec.pixels)
            self.outputs.picture("pairs", "pairs.jpg", draw)

    def _log(self, row: Row, advance: Callable[..., None]) -> None:
        speed = self.monitor.steps_per_s
        self._record(row, speed)
        if shows_bar():
            advance(0, summarise(row))
        elif speed:
            left = duration((self.schedule.total_steps - row["step"]) / speed)
            self._print(row, f"  {left} left")
        else:
            self._print(row)

    def _evaluate(self) -> None:
        started = time.monotonic()
        with still_working("Evaluating"):
            row = self.evaluator.row(self.state.step, self.outputs.picture)
        # Before the row, since a resume does not evaluate a step that has one.
        self.outputs.keep_if_best(self.state, row, self.evaluator.labelled.identity)
        if len(row) > 1:
            self._record(row)
            self._print(row)
        self.monitor.leave_out(time.monotonic() - started)

    def _record(self, row: Row, steps_per_s: float | None = None) -> None:
        for title, advice in self.alarms.new_in(row):
            self.outputs.warn(title, advice)
        self.outputs.log(row, steps_per_s)

    def _print(self, row: Row, ending: str = "") -> None:
        say(f"step {row['step']}/{self.schedule.total_steps}  {summarise(row)}{ending}")
