"""All that a launch writes: status, rows, pictures, checkpoints and backbones."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from dist_ssl.config import text
from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.processes.background import Background, finished
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.errors import Failure, UserError
from dist_ssl.evaluation.trained.export import as_safetensors
from dist_ssl.files import remove_partial_files
from dist_ssl.job.best import forget_best, keep_if_best
from dist_ssl.job.monitoring.gallery import GALLERY
from dist_ssl.job.origin import Origin, find_origin
from dist_ssl.runs import checkpoints, folder
from dist_ssl.runs.metrics import Row, is_training_row
from dist_ssl.runs.mirror import Mirror, working_copy
from dist_ssl.runs.reporting.reporter import Reporter
from dist_ssl.runs.reporting.tracker import choose_run_id
from dist_ssl.runs.status import Owner, read_status
from dist_ssl.runs.workplace import Workplace
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import Snapshot, State


class Outputs:
    """The first rank claims the folder and writes. On the others, no call does anything.

    None is a collective. A row that cannot be written is a fault for the next vote.
    """

    def __init__(self, config: Config, ranks: Ranks) -> None:
        assert config.run_dir
        self.config, self.ranks = config, ranks
        self.store = Workplace(config)
        if is_url(config.run_dir):
            self.store = (
                Mirror(config) if ranks.is_first else Workplace(config, working_copy(config))
            )
        self._owner: Owner | None = None
        self._reporter: Reporter | None = None
        self._stack = ExitStack()
        # The checkpoint that the launch starts from, until it has been read.
        self._fetched = self._stack.enter_context(ExitStack())
        self._step = 0
        self._saved_step: int | None = None
        self._rows_owed = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def run_dir(self) -> Path:
        """On this machine, also for a run in a bucket."""
        return self.store.root

    def claim(self, newest_on_any_node: int) -> Origin:
        """For the first rank."""
        store = self.store
        self._owner = owner = self._stack.enter_context(store.claim())
        previous = read_status(store.home)
        self._origin = origin = find_origin(
            self.config, store.home, previous, newest_on_any_node, self._fetched
        )
        self._run_id = choose_run_id(previous.get("wandb_id"))
        # A resume leaves the folder as it is until its settings and data have passed the checks.
        if not origin.resumes:
            owner.begin(step=0, total_steps=None, world_size=self.ranks.size, wandb_id=self._run_id)
            checkpoints.check_can_save(store)
            store.start(None)
        return origin

    def begin(self, state: State, schedule: Schedule) -> int | None:
        """Return the last step that an earlier launch evaluated."""
        if not (owner := self._owner):
            return None
        store, resumes = self.store, self._origin.resumes
        self._step, self._saved_step = state.step, state.step if resumes else None
        self._fetched.close()
        store.keep_room(_likely_size(state))
        owner.begin(
            step=state.step,
            total_steps=schedule.total_steps,
            batch_size=schedule.batch_size,
            world_size=self.ranks.size,
            wandb_id=self._run_id,
            checkpoint_step=self._saved_step,
        )
        store.start(self._saved_step)
        store.fetch(folder.PICTURES, folder.TENSORBOARD)
        remove_partial_files(store.root)
        store.put(folder.CONFIG, text.dump(self.config.saved()))
        if resumes:
            checkpoints.check_can_save(store)
        else:
            store.remove(GALLERY)
            forget_best(store)
        self._reporter = Reporter(
            store, self.config, schedule.total_steps, self._saved_step, self._run_id
        )
        self._stack.callback(self._reporter.close)
        return self._reporter.last_evaluated

    def reached(self, step: int, *, has_row: bool) -> None:
        self._step = step
        if has_row:
            self._rows_owed += 1
        if self._owner:
            self._owner.note(step=step, stepped=time.time())

    def log(self, row: Row, steps_per_s: float | None = None) -> None:
        if not (self._owner and self._reporter):
            return
        if steps_per_s:
            self._owner.update(steps_per_s=steps_per_s)
        try:
            self.store.check_lease()
            self._reporter.log(row)
            if is_training_row(row):
                self._rows_owed -= 1
            self.store.check()
        except Failure as fault:
            self.ranks.faults.append(fault)
        except OSError as error:
            self.ranks.faults.append(Failure(f"Cannot write to {self.run_dir}: {error.strerror}."))

    def picture(self, kind: str, file_name: str, draw: Callable[[], bytes]) -> None:
        if self._reporter and self.config.log.pictures:
            with self._reporter.guard(f"Drawing the {kind}"):
                self._reporter.picture(kind, file_name, draw(), self._step)

    def warn(self, title: str, advice: str) -> None:
        if self._reporter:
            self._reporter.warn(title, advice)

    def save(self, step: int, snapshot: Callable[[], Snapshot], milestone: bool) -> Future[None]:
        """Take the snapshot now, unless this step is saved, and write it in the background.

        Nor if a fault has cost a step its row, which a resume from here would never write.
        """
        owner, reporter = self._owner, self._reporter
        if not (owner and reporter) or step == self._saved_step or self._rows_owed:
            return finished(None)
        self._saved_step, taken = step, snapshot()
        taken.documents[checkpoints.STATE]["files"] = self._origin.files

        def write() -> None:
            taken.check_finite()
            # A resume relies on the rows up to its step being there.
            reporter.metrics.sync()
            self.store.save(step, taken.documents, taken.tensors, milestone=milestone)
            owner.update(checkpoint_step=step)

        return Background(write)

    def write_backbone(self, state: State) -> None:
        if self._owner:
            self.store.put(folder.BACKBONE, as_safetensors(state.weights()))

    def keep_if_best(self, state: State, row: Row, scored_on: str) -> None:
        if self._reporter:
            with self._reporter.guard("Keeping the best backbone"):
                keep_if_best(self.store, row, scored_on, state.weights)

    def verdict(self, ending: str) -> str:
        return self._reporter.report.verdict(ending, self._step) if self._reporter else ""

    def end(self, state: str, fault: Failure | None = None) -> None:
        """Raises if a bucket does not get it all, unless the run has failed already."""
        if not (self._owner and self._owner.has_begun):
            return
        error = str(fault) if state == "failed" else None
        is_ours = not self._owner.lock.is_lost
        if self._reporter and is_ours:
            self._reporter.write_last_report(state, self._step, error)
        self._owner.end(state, error)
        if self._reporter:
            self._reporter.finish_tracking(state)
        has_trained = self._saved_step is not None or "stepped" in read_status(self.store)
        if isinstance(fault, UserError) and is_ours and not has_trained:
            self.store.take_back()
        try:
            self.store.finish(lambda: bool(fault or self.ranks.stop.signal_number))
        except Failure as unsent:
            if not fault:
                raise
            if str(unsent) != error:
                say(f"Warning: {unsent}")


def _likely_size(state: State) -> int:
    """Of a checkpoint, in bytes. Most optimizers keep two numbers for each weight."""
    trained = (weight for weight in state.network.parameters() if weight.requires_grad)
    tensors = state.network.state_dict().values()
    return sum(tensor.nbytes for tensor in tensors) + 2 * sum(weight.nbytes for weight in trained)
