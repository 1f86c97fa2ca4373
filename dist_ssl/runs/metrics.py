"""`metrics.jsonl`: one row a line, with steps that never fall."""

import io
import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dist_ssl.storage.disk import Disk
from dist_ssl.storage.opening import Folder, open_store

NAME = "metrics.jsonl"
Row = dict[str, Any]


def is_training_row(row: Row) -> bool:
    """A row holds either the numbers of a training step or the scores of an evaluation."""
    return "loss" in row


def _rows_and_ends(run_dir: Folder) -> Iterator[tuple[Row, int]]:
    """Stops at a line that a kill has cut."""
    lines = io.BytesIO(open_store(run_dir).get(NAME) or b"")
    for line in lines:
        if line.endswith(b"\n"):
            with suppress(ValueError):
                yield json.loads(line), lines.tell()


def read_rows(run_dir: Folder) -> Iterator[Row]:
    return (row for row, _ in _rows_and_ends(run_dir))


class MetricsFile:
    """Opens for a run that goes on from `step`. Later rows are dropped: those steps run again."""

    def __init__(self, store: Disk, step: int | None) -> None:
        self._file, keep = store.append_to(NAME), 0
        for row, end in _rows_and_ends(store):
            if step is None or row["step"] > step:
                break
            keep = end
        self._file.truncate(keep)

    def append(self, row: Row) -> None:
        plain = {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in row.items()
        }
        self._file.write(json.dumps(plain).encode() + b"\n")
        self._file.flush()

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # A row that the disk refused has been reported.
            self._file.close()
