"""Messages and progress: a bar on a terminal or in a notebook, plain lines in a job log.

Nothing here raises because its reader has gone.
"""

import errno
import io
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import IO, Any, TypeVar, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from dist_ssl.redaction import redact

T = TypeVar("T")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_BARS = 0.5
_SECONDS_WORTH_A_LINE = 3
# The work under way, from the outermost. Each gives its line for a silence, or None.
_under_way: list[Callable[[], str | None]] = []
_last_word = time.monotonic()
# The one on the terminal, if any. Work within work joins it, as two would draw over each other.
_open_bars: list[Progress] = []


def printable(text: str) -> str:
    """Text with no credentials, and nothing that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def is_first_rank() -> bool:
    # A caller's own process group sets no variable. Whoever has one has imported torch.
    distributed: Any = sys.modules.get("torch.distributed")
    if hasattr(distributed, "is_initialized") and distributed.is_initialized():
        return distributed.get_rank() == 0
    return os.environ.get("RANK", "0") == "0"


def _silence_if_unread(stream: IO[str], error: OSError) -> bool:
    """Python flushes again at exit, and a stream with no reader would make the status 120."""
    if is_unread := error.errno in (errno.EPIPE, errno.EIO):
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    return is_unread


class _Outlet(io.TextIOBase):
    """A standard stream that drops what it cannot deliver. None is one that was never open."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        with suppress(AttributeError, OSError, ValueError):
            return self._stream.isatty()
        return False

    def write(self, text: str) -> int:
        with suppress(AttributeError, OSError, ValueError):
            try:
                self._stream.write(text)
                self._stream.flush()
            except OSError as error:
                _silence_if_unread(self._stream, error)
        return len(text)


def say(text: str, *, any_rank: bool = False) -> None:
    """A message, on stderr."""
    global _last_word
    if any_rank or is_first_rank():
        _last_word = time.monotonic()
        _Outlet(sys.stderr).write(printable(text) + "\n")


def show(text: str) -> None:
    """A command's result, on stdout. One that is lost to a full disk does raise."""
    if is_first_rank():
        try:
            print(printable(text), flush=True)
        except OSError as error:
            if not _silence_if_unread(sys.stdout, error):
                raise


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Such as `1 shard` or `3,000 shards`. `plural` is for a noun that does not just add an s."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {plural or noun + 's'}"


def count_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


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
    return is_first_rank() and (in_notebook() or _Outlet(sys.stderr).isatty())


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def _breaking_silences(line: Callable[[], str | None]) -> Iterator[None]:
    """From a thread, so that work which reports nothing for long is still heard of."""
    ended, started = threading.Event(), time.monotonic()

    def watch() -> None:
        while not ended.wait(_SECONDS_BETWEEN_LINES / 10):
            is_due = time.monotonic() > max(started, _last_word) + _SECONDS_BETWEEN_LINES
            if is_due and _under_way[-1:] == [line] and (text := line()):
                say(text)

    thread = threading.Thread(target=watch, daemon=True)
    _under_way.append(line)
    try:
        thread.start()
        yield
    finally:
        ended.set()
        _under_way.remove(line)
        thread.join()


def current_work() -> str | None:
    """The line of the innermost work under way, such as `Compiling: 0:00:40 so far`."""
    return next((line() for line in _under_way[-1:]), None)


def still_working(label: str) -> AbstractContextManager[None]:
    """For work of no known length."""
    started = time.monotonic()
    return _breaking_silences(lambda: f"{label}: {duration(time.monotonic() - started)} so far")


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
        stack.enter_context(_breaking_silences(line))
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
    console = Console(file=cast(IO[str], _Outlet(sys.stderr)), force_jupyter=False)
    if as_text:
        console = Console(file=io.StringIO(), force_jupyter=False, color_system=None, width=120)
    return Progress(*columns, console=console, refresh_per_second=1 / _SECONDS_BETWEEN_BARS)


def _as_text(bar: Progress) -> str:
    with bar.console.capture() as captured:
        bar.console.print(bar)
    return captured.get().rstrip()
