"""Messages and progress: a bar on a terminal or in a notebook, plain lines in a job log.

Nothing here raises because its reader has gone.
"""

import errno
import io
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dist_ssl.redaction import redact

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10
_SECONDS_BETWEEN_BARS = 0.5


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
    if any_rank or is_first_rank():
        _Outlet(sys.stderr).write(printable(text) + "\n")


def show(text: str) -> None:
    """A command's result, on stdout. One that is lost to a full disk does raise."""
    if is_first_rank():
        try:
            print(printable(text), flush=True)
        except OSError as error:
            if not _silence_if_unread(sys.stdout, error):
                raise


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


@contextmanager
def progress(
    label: str, total: int, *, done: int = 0, lines: bool = True
) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note=None)`. In a job log, `lines` prints the count now and then."""
    shown = shows_bar()
    cell = LiveOutput() if shown and in_notebook() else None
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # Under another bar, sys.stderr is rich's stand-in for the stream.
    outlet = cast(IO[str], _Outlet(getattr(sys.stderr, "rich_proxied_file", sys.stderr)))
    # rich's own way with notebooks needs ipywidgets.
    console = Console(file=outlet, force_jupyter=False)
    if cell:
        console = Console(file=io.StringIO(), force_jupyter=False, color_system=None, width=120)
    bar = Progress(*columns, console=console, refresh_per_second=1 / _SECONDS_BETWEEN_BARS)
    task = bar.add_task(label, total=total, completed=done, note="")
    pause = _SECONDS_BETWEEN_BARS if cell else _SECONDS_BETWEEN_LINES
    last_shown = time.monotonic()

    def advance(count: int = 1, note: str | None = None) -> None:
        nonlocal done, last_shown
        done += count
        if shown:
            bar.update(task, completed=done)
            if note:
                bar.update(task, note=note)
        if time.monotonic() - last_shown > pause:
            last_shown = time.monotonic()
            if cell:
                cell.draw({"text/plain": _as_text(bar)})
            elif lines and not shown:
                say(f"{label}: {done:,}/{total:,}")

    with ExitStack() as stack:
        if cell:
            stack.callback(cell.clear)
        elif shown:
            stack.enter_context(bar)
        yield advance


def _as_text(bar: Progress) -> str:
    with bar.console.capture() as captured:
        bar.console.print(bar)
    return captured.get().rstrip()
