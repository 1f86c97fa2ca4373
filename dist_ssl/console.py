"""Messages and progress on stderr: a bar on a terminal, plain lines in a job log."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dist_ssl.redaction import redact

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10


def printable(text: str) -> str:
    """Text with no credentials, and nothing that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str, *, any_rank: bool = False) -> None:
    if any_rank or is_first_rank():
        print(printable(text), file=sys.stderr, flush=True)


def count_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


@contextmanager
def progress(
    label: str, total: int, *, done: int = 0, lines: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note=None)`. In a job log, `lines` prints the count now and then."""
    shown = sys.stderr.isatty() and is_first_rank()
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, disable=not shown)
    task = bar.add_task(label, total=total, completed=done, note="")
    last_line = time.monotonic()

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal done, last_line
        done += count
        if shown:
            bar.update(task, completed=done)
            if note:
                bar.update(task, note=note)
        elif lines and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{label}: {done:,}/{total:,}")

    if shown:
        with bar:
            yield advance
    else:
        yield advance
