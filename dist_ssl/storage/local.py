"""Files on a disk of this machine."""

import io
import os
import stat

from dist_ssl.storage.faults import FileFault, classify


def status_of(path: str) -> os.stat_result:
    """Raises FileFault if another try would not help, and OSError otherwise."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise _as_fault(error) from None
    if not stat.S_ISREG(status.st_mode):
        raise FileFault("is not a regular file")
    return status


def open_file(path: str) -> io.BufferedReader:
    """Raises as `status_of` does. That check comes first, since opening a FIFO would block."""
    status_of(path)
    try:
        return open(path, "rb")
    except OSError as error:
        raise _as_fault(error) from None


def stamp(status: os.stat_result) -> str:
    """A text that changes when the file does."""
    # Unlike mtime, ctime also moves when a copy keeps its source's date.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _as_fault(error: OSError) -> Exception:
    fault = classify(OSError(error.errno, error.strerror))
    return fault if isinstance(fault, FileFault) else error
