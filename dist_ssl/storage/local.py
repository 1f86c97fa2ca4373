"""Files on a disk of this machine."""

import io
import os
import stat

from dist_ssl.storage.faults import FileFault, classify


def status_of(path: str) -> os.stat_result:
    """Raises FileFault for what another try would not mend, and OSError for the rest."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise _lasting_or_itself(error) from None
    if not stat.S_ISREG(status.st_mode):
        raise FileFault("is not a regular file")
    return status


def open_file(path: str) -> io.BufferedReader:
    """As `status_of`. A plain `open` of a FIFO would wait for ever."""
    status_of(path)
    try:
        return open(path, "rb")
    except OSError as error:
        raise _lasting_or_itself(error) from None


def stamp(status: os.stat_result) -> str:
    # Unlike mtime, ctime also moves when a copy keeps its source's date.
    return f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}"


def _lasting_or_itself(error: OSError) -> Exception:
    fault = classify(OSError(error.errno, error.strerror))
    return fault if isinstance(fault, FileFault) else error
