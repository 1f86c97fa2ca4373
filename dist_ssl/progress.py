"""Progress: a bar on a terminal or in a notebook, and plain lines in a job's log."""

import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, TypeVar, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from dist_ssl.console import SafeStream, breaking_silences, duration, is_first_rank

T = TypeVar("T")
_SECONDS_BETWEEN_BARS = 0.5
_SECONDS_WORTH_A_LINE = 3
# The one on the terminal, if any. Work within work joins it, as two would draw over each other.
_open_bars: list[Progress] = []


def in_notebook() -> bool:
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    return hasattr(get_shell(), "kernel")


class LiveOutput:
    """A notebook's output that is redrawn in place. It appears with its first content."""

    def __init__(self) -> None:
        self._handle: Any = None

    def draw(self, by_media_type: dict[str, str]) -> None:
        with suppress(Exception):  # As with a stream that nobody reads.
            if self._handle:
                self._handle.update(by_media_type, raw=True)
            else:
                from IPython.display import display

                self._handle = display(by_media_type, raw=True, display_id=True)

    def clear(self) -> None:
        if self._handle:
            self.draw({"text/plain": ""})


def shows_bar() -> bool:
    """Whether `progress` has a place for notes, so that they need no lines of their own."""
    return is_first_rank() and (in_notebook() or SafeStream(sys.stderr).isatty())


def tracked(label: str, items: Sequence[T], *, unit: str = "images") -> Iterator[T]:
    with progress(label, len(items), unit=unit) as advance:
        for item in items:
            yield item
            advance()


@contextmanager
def progress(
    label: str, total: int, *, unit: str = "images", done: int = 0
) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note=None)`. A job log gets the count whenever it falls silent.

    `unit` is what is counted, in the plural. After a count that `is_typical=False`, the bar's
    estimate of the time left starts afresh.
    """
    shown = shows_bar()
    cell = LiveOutput() if shown and in_notebook() else None
    bar = _open_bars[0] if _open_bars and not cell else _new_bar(as_text=bool(cell))
    task = bar.add_task(label, total=total, completed=done, unit=unit, note="")
    started = last_shown = time.monotonic()

    def advance(count: int = 1, note: str | None = None, *, is_typical: bool = True) -> None:
        nonlocal done, last_shown
        done += count
        if shown:
            if not is_typical:
                bar.reset(task, start=False, completed=done)
                own = next(candidate for candidate in bar.tasks if candidate.id == task)
                own.start_time = started
            bar.update(task, completed=done)
            if note:
                bar.update(task, note=note)
        if cell and time.monotonic() - last_shown > _SECONDS_BETWEEN_BARS:
            last_shown = time.monotonic()
            cell.draw({"text/plain": _as_text(bar)})

    def line() -> str | None:
        taken = duration(time.monotonic() - started)
        return None if shown else f"{label}: {done:,}/{total:,} {unit}, {taken} so far"

    with ExitStack() as stack:
        stack.enter_context(breaking_silences(line))
        if cell:
            stack.callback(cell.clear)
        elif bar in _open_bars:
            stack.callback(bar.remove_task, task)
        elif shown:
            stack.enter_context(bar)
            _open_bars.append(bar)
            stack.callback(_open_bars.remove, bar)
        yield advance
        if not bar.tasks[1:]:
            bar.live.transient = time.monotonic() < started + _SECONDS_WORTH_A_LINE


def _new_bar(*, as_text: bool) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.completed:,}/{task.total:,} {task.fields[unit]}", markup=False),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # rich's own way with notebooks needs ipywidgets.
    console = Console(file=cast(IO[str], SafeStream(sys.stderr)), force_jupyter=False)
    if as_text:
        console = Console(file=io.StringIO(), force_jupyter=False, color_system=None, width=120)
    return Progress(*columns, console=console, refresh_per_second=1 / _SECONDS_BETWEEN_BARS)


def _as_text(bar: Progress) -> str:
    with bar.console.capture() as captured:
        bar.console.print(bar)
    return captured.get().rstrip()
