"""`metrics.jsonl`: one row a line, with steps that never fall."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

NAME = "metrics.jsonl"
Row = dict[str, Any]


def _rows_and_ends(path: Path) -> Iterator[tuple[Row, int]]:
    """Stops at a line that a kill has cut."""
    if not path.exists():
        return
    end = 0
    with path.open("rb") as file:
        for line in file:
            end += len(line)
            if not line.endswith(b"\n"):
                return
            try:
                yield json.loads(line), end
            except ValueError:
                continue


def read_rows(run_dir: Path) -> Iterator[Row]:
    return (row for row, _ in _rows_and_ends(run_dir / NAME))


class MetricsFile:
    """Opens for a run that goes on from `step`. Later rows are dropped: those steps run again."""

    def __init__(self, run_dir: Path, step: int | None) -> None:
        keep = 0
        for row, end in _rows_and_ends(run_dir / NAME):
            if step is None or row["step"] > step:
                break
            keep = end
        self._file = (run_dir / NAME).open("ab")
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
