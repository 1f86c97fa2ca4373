"""Messages on stderr, results on stdout, and a sign of life during long work.

Nothing here raises because its reader has gone.
"""

import errno
import io
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from typing import IO, Any

from dist_ssl.redaction import redact

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_SECONDS_BETWEEN_LINES = 10
# The work under way, from the outermost. Each gives its line for a silence, or None.
_under_way: list[Callable[[], str | None]] = []
_last_word = time.monotonic()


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


class SafeStream(io.TextIOBase):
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
        SafeStream(sys.stderr).write(printable(text) + "\n")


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


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def breaking_silences(line: Callable[[], str | None]) -> Iterator[None]:
    """Says `line()` after each long silence. A thread does, since the work itself may not."""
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
    return breaking_silences(lambda: f"{label}: {duration(time.monotonic() - started)} so far")
