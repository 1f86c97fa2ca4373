"""Sends a run's rows, pictures and warnings everywhere they go. Only the first rank has one."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.errors import Stopped
from dist_ssl.progress import LiveOutput, in_notebook
from dist_ssl.runs import folder
from dist_ssl.runs.metrics import MetricsFile, Row, is_training_row, read_rows
from dist_ssl.runs.reporting.events import Events, forget_events
from dist_ssl.runs.reporting.report import SHEETS, Report, sheets_by_step
from dist_ssl.runs.reporting.tracker import Tracker
from dist_ssl.storage.disk import Disk

_SECONDS_BETWEEN_REPORTS = 30
_SECONDS_BETWEEN_LIVE_CURVES = 2
# A stopping job may have only 30 s before torchrun kills it.
_SECONDS_FOR_WANDB = {"interrupted": 10, "failed": 20, "paused": 45, "finished": 45}
_SECONDS_FOR_AN_ARTIFACT = 900
_REPORT, _PICTURES, _WANDB = "Drawing the report", "Saving a picture", "Logging to W&B"
_EVENTS = "Writing TensorBoard's events"
_SHOWN = {
    "loss": "loss {:.4f}",
    "train_accuracy": "right {:.1f}%",
    "lr": "lr {:.2e}",
    "images_per_s": "{:,.1f} images/s",
    "head_top1": "accuracy {:.2f}%",
    "head_miou": "mIoU {:.2f}%",
    "text_to_image_r1": "recall at 1 from text {:.1f}%",
    "image_to_text_r1": "from images {:.1f}%",
    "zero_shot_top1": "zero-shot {:.2f}%",
    "miou": "patch mIoU {:.2f}%",
    "knn_top1": "kNN {:.2f}%",
    "effective_rank": "effective rank {:.1f}",
}


def summarise(row: Row) -> str:
    return "  ".join(
        form.format(row[key]) for key, form in _SHOWN.items() if row.get(key) is not None
    )


class Reporter:
    """`resumed_at` is None for a run that starts afresh.

    `metrics.jsonl` is part of the run's record, so its faults raise. No other fault does.
    """

    def __init__(
        self, store: Disk, config: Config, total_steps: int, resumed_at: int | None, run_id: str
    ) -> None:
        self.store, self.config, run_dir = store, config, store.root
        self.metrics = MetricsFile(store, resumed_at)
        self.report = Report(store, config, total_steps)
        self.tracker = Tracker(config, run_dir, run_id)
        self.last_evaluated: int | None = None
        self._live = LiveOutput() if in_notebook() else None
        self._failed: set[str] = set()
        self._reported_at = self._shown_at = -float("inf")
        for row in read_rows(store):
            self._note(row)
        with self.guard(_PICTURES):
            for step, path in [sheet for kind in SHEETS for sheet in sheets_by_step(run_dir, kind)]:
                if resumed_at is None or step > resumed_at:
                    store.remove(f"{folder.PICTURES}/{path.name}")
        self._events: Events | None = None
        with self.guard(_EVENTS):
            forget_events(store)
            if config.log.tensorboard:
                self._events = Events(store, read_rows(store))
        with self.guard(_WANDB):
            self.tracker.start()

    @contextmanager
    def guard(self, activity: str) -> Iterator[None]:
        """For a block that only reports, and holds no collective. Says its first fault alone."""
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            if activity not in self._failed:
                self._failed.add(activity)
                cause = f"{type(error).__name__}: {error}"
                say(f"Warning: {activity} failed ({cause}). Training goes on.")

    def log(self, row: Row) -> None:
        self.metrics.append(row)
        self._note(row)
        with self.guard(_WANDB):
            self.tracker.log(row)
        if self._events:
            with self.guard(_EVENTS):
                self._events.add(row)
        is_due = time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS
        if is_due or not is_training_row(row):
            with self.guard(_REPORT):
                self.report.write("running", row["step"])
            self._reported_at = time.monotonic()
        if time.monotonic() - self._shown_at > _SECONDS_BETWEEN_LIVE_CURVES:
            self._show_curves()

    def picture(self, kind: str, file_name: str, jpeg: bytes, step: int) -> None:
        with self.guard(_PICTURES):
            name = f"{folder.PICTURES}/{file_name}"
            self.store.put(name, jpeg, durable=False)
            self.tracker.log_picture(kind, self.store.root / name, step)

    def warn(self, title: str, text: str) -> None:
        say(f"Warning: {title}. {text}")
        self.report.warnings.append(f"{title}. {text}")
        with self.guard(_WANDB):
            self.tracker.alert(title, text)

    def write_last_report(self, state: str, step: int, error: str | None) -> None:
        with self.guard(_REPORT):
            self.report.write(state, step, error)
        self._show_curves()

    def finish_tracking(self, state: str) -> None:
        with self.guard(_WANDB):
            seconds = _SECONDS_FOR_WANDB[state]
            if state == "finished" and self.config.wandb.artifact:
                self.tracker.log_backbone(self.store.root / folder.BACKBONE)
                seconds = _SECONDS_FOR_AN_ARTIFACT
            self.tracker.finish(state, seconds)

    def close(self) -> None:
        """Leave no thread, process or open file. A W&B run that is still open ends as failed."""
        self.finish_tracking("failed")
        self.metrics.close()
        if self._events:
            with self.guard(_EVENTS):
                self._events.close()

    def _note(self, row: Row) -> None:
        if not is_training_row(row):
            self.last_evaluated = row["step"]
        with self.guard(_REPORT):
            self.report.add(row)

    def _show_curves(self) -> None:
        if self._live:
            with self.guard(_REPORT):
                self._live.draw({"text/html": self.report.curves.html()})
        self._shown_at = time.monotonic()
