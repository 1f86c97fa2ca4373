"""Sends a run's rows, pictures and warnings everywhere they go. Only the first rank has one."""

import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from dist_ssl.config.schema import Config
from dist_ssl.console import printable, say
from dist_ssl.files import write_atomically
from dist_ssl.reporting.report import Report
from dist_ssl.reporting.tracker import Tracker
from dist_ssl.runs import folder
from dist_ssl.runs.metrics import MetricsFile, Row, read_rows

_SECONDS_BETWEEN_REPORTS = 30
# A stopping job has 30 s before torchrun kills it.
_SECONDS_FOR_WANDB = {"interrupted": 10, "failed": 20, "paused": 45, "finished": 45}
_SECONDS_FOR_AN_ARTIFACT = 900
_SHOWN = {
    "loss": "loss {:.4f}",
    "lr": "lr {:.2e}",
    "images_per_s": "{:,.0f} images/s",
    "knn_top1": "kNN {:.2f}%",
    "effective_rank": "effective rank {:.1f}",
}


def summarise(row: Row) -> str:
    return "  ".join(
        form.format(row[key]) for key, form in _SHOWN.items() if row.get(key) is not None
    )


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


class Reporter:
    """`resumed_at` is None for a run that starts afresh."""

    def __init__(
        self, run_dir: Path, config: Config, total_steps: int, resumed_at: int | None, run_id: str
    ) -> None:
        self.run_dir, self.config = run_dir, config
        self.metrics = MetricsFile(run_dir, resumed_at)
        self.report = Report(run_dir, config, total_steps)
        self.last_evaluated: int | None = None
        for row in read_rows(run_dir):
            self._note(row)
        for path in (run_dir / folder.PICTURES).glob("neighbours-*.jpg"):
            if resumed_at is None or int(path.stem.partition("-")[2]) > resumed_at:
                path.unlink()
        self.tracker = Tracker(config, run_dir, run_id)
        self._reported_at = -float("inf")

    def log(self, row: Row) -> None:
        self.metrics.append(row)
        self.tracker.log(row)
        self._note(row)
        if "loss" not in row or time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self.report.write("running", row["step"])
            self._reported_at = time.monotonic()

    def picture(self, kind: str, file_name: str, jpeg: bytes, step: int) -> None:
        path = self.run_dir / folder.PICTURES / file_name
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, jpeg, durable=False)
        self.tracker.log_picture(kind, path, step)

    def warn(self, title: str, text: str) -> None:
        say(f"Warning: {title}. {text}")
        self.report.warnings.append(f"{title}. {text}")
        self.tracker.alert(title, text)

    def write_last_report(self, state: str, step: int, error: str | None) -> None:
        with suppress(OSError):
            self.report.write(state, step, error and printable(error))

    def finish_tracking(self, state: str) -> None:
        seconds = _SECONDS_FOR_WANDB[state]
        if state == "finished" and self.config.wandb.artifact:
            self.tracker.log_backbone(self.run_dir / folder.BACKBONE)
            seconds = _SECONDS_FOR_AN_ARTIFACT
        self.tracker.finish(failed=state == "failed", seconds=seconds)

    def _note(self, row: Row) -> None:
        self.report.add(row)
        if "loss" not in row:
            self.last_evaluated = row["step"]
