"""`status.json` and the lock: who owns a run folder, and whether they are still alive.

On one machine, `flock` is the truth. Between machines it may be missing or outlive its holder, so
there the owner proves that it lives by rewriting the status every few seconds.
"""

import json
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from dist_ssl.config.loading import RUNS_STATUS
from dist_ssl.console import current_work
from dist_ssl.distributed.processes.machine import has_ended, this_machine, this_process
from dist_ssl.errors import InUse, UserError
from dist_ssl.files import try_lock
from dist_ssl.redaction import redact
from dist_ssl.storage.disk import Disk, FileLock
from dist_ssl.storage.opening import Folder, open_store
from dist_ssl.storage.store import Store

FORMAT, VERSION = "dist-ssl-run", 1
STATUS, LOCK = RUNS_STATUS, ".dist-ssl.lock"
_SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_TO_WATCH = 6.0
_SILENCE_OF_THE_DEAD = 30.0
_SECONDS_FOR_A_KILLED_OWNER_TO_END = 3.0


def read_status(run_dir: Folder) -> dict[str, Any]:
    """Empty if there is no status of ours."""
    try:
        status = json.loads(open_store(run_dir).get(STATUS) or "")
    except ValueError:
        return {}
    if not isinstance(status, dict) or status.get("format") != FORMAT:
        return {}
    if status["version"] > VERSION:
        raise UserError(f"{run_dir} was written by a newer dist-ssl. Upgrade to use it.")
    return status


def is_live(store: Store, status: dict[str, Any]) -> bool:
    if status.get("state") != "running" or has_ended(status):
        return False
    if _lock_tells(status):
        return _is_locked(Path(store.place(LOCK)))
    return time.time() - status["updated"] < status.get("most_silence", _SILENCE_OF_THE_DEAD)


def _lock_tells(status: dict[str, Any]) -> bool:
    return status["machine"] == this_machine() and status["locks_work"]


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as lock:
        return not try_lock(lock.fileno(), shared=True)
    return False


def _silent_for_long(status: dict[str, Any], watched: float, lock_is_free: bool) -> bool:
    # Clocks differ between machines, so an old time stamp alone proves nothing.
    silence = max(watched, time.time() - status["updated"])
    return watched > _SECONDS_TO_WATCH and (lock_is_free or silence > _SILENCE_OF_THE_DEAD)


class Owner:
    """Holds a run's disk, so that only `store` may write. Taking it changes no existing file."""

    def __init__(self, store: Disk) -> None:
        self.store, self.lock = store, FileLock(store, LOCK)
        self._take_lock()
        store.check_lease = self.lock.check
        self._status: dict[str, Any] = {}
        self._writing = threading.Lock()
        self._changed, self._ended = threading.Event(), threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._status.get("state") == "running":
            self._stop_beating(state="failed")
        self.lock.close()

    @property
    def has_begun(self) -> bool:
        return bool(self._status)

    def begin(self, **fields: Any) -> None:
        if not self._status:
            self._status = {
                "format": FORMAT,
                "version": VERSION,
                "state": "running",
                "error": None,
                "host": socket.gethostname(),
                "machine": this_machine(),
                **this_process(),
                "locks_work": _is_locked(self.store.root / LOCK),
            }
            self._heart.start()
        self._status.update(fields)
        self._write()

    def note(self, **fields: Any) -> None:
        """For the next heartbeat to write."""
        self._status.update(fields)

    def update(self, **fields: Any) -> None:
        """Returns at once; the file follows within a moment."""
        self._status.update(fields)
        self._changed.set()

    def end(self, state: str, error: str | None = None) -> None:
        self._stop_beating(state=state, error=error and redact(error))
        # On a full disk, the cause of the failure matters more than this.
        with suppress(OSError):
            self._write()

    def _stop_beating(self, **fields: Any) -> None:
        self._ended.set()
        self.update(**fields)
        self._heart.join()

    def _write(self) -> None:
        with self._writing, suppress(UserError):  # A displaced owner leaves the status alone.
            work = current_work() if self._status["state"] == "running" else None
            status = {**self._status, "work": work and redact(work), "updated": time.time()}
            self.store.put(STATUS, json.dumps(status, indent=1) + "\n")

    def _beat(self) -> None:
        while not self._ended.is_set():
            self._changed.wait(_SECONDS_BETWEEN_BEATS)
            self._changed.clear()
            with suppress(OSError):
                self._write()
            self._ended.wait(0.1)

    def _take_lock(self) -> None:
        first = read_status(self.store)
        by_heartbeat = first.get("state") == "running" and not _lock_tells(first)
        started = time.monotonic()
        while True:
            locked = self.lock.take()
            waited = time.monotonic() - started
            if not by_heartbeat:
                if locked:
                    return
                if waited > _SECONDS_FOR_A_KILLED_OWNER_TO_END:
                    break
            elif (now := read_status(self.store)) != first:
                if now.get("state") == "running":
                    break
                by_heartbeat = False
            elif _silent_for_long(first, waited, locked):
                self.lock.replace()
                by_heartbeat = False
            time.sleep(0.1)
        self.lock.close()
        raise InUse(self.store.location, *([first] if first else []))
