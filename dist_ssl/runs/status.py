"""`status.json` and the lock: who owns a run folder, and whether they are still alive.

On one machine, `flock` is the truth. Between machines it may be missing or outlive its holder, so
there the owner proves that it lives by rewriting the status every few seconds.
"""

import json
import os
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from dist_ssl.errors import InUse, TakenOver, UserError
from dist_ssl.files import try_lock
from dist_ssl.processes.machine import this_machine
from dist_ssl.redaction import redact
from dist_ssl.runs.store import Store

FORMAT, VERSION = "dist-ssl-run", 1
STATUS, LOCK = "status.json", ".dist-ssl.lock"
_SECONDS_BETWEEN_BEATS = 2.0
_SECONDS_TO_WATCH = 6.0
_SILENCE_OF_THE_DEAD = 30.0
_SECONDS_FOR_A_KILLED_OWNER_TO_END = 3.0


def read_status(run_dir: Path) -> dict[str, Any]:
    """Empty if there is no status of ours."""
    return parse_status(Store(run_dir).get(STATUS), run_dir)


def parse_status(content: bytes | None, run_dir: Path) -> dict[str, Any]:
    try:
        status = json.loads(content or "")
    except ValueError:
        return {}
    if not isinstance(status, dict) or status.get("format") != FORMAT:
        return {}
    if status["version"] > VERSION:
        raise UserError(f"{run_dir} was written by a newer dist-ssl. Upgrade to use it.")
    return status


def is_live(run_dir: Path, status: dict[str, Any]) -> bool:
    if status.get("state") != "running":
        return False
    if _lock_tells(status):
        return _is_locked(run_dir / LOCK)
    return time.time() - status["updated"] < _SILENCE_OF_THE_DEAD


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
    """The lease on a run folder: only its `store` may write. Taking it changes no existing file."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir, self.store = run_dir, Store(run_dir, self.check_still_owner)
        self._lock = self._take_lock()
        self.previous = read_status(run_dir)
        self._status: dict[str, Any] = {}
        self._writing = threading.Lock()
        self._changed = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.has_begun:
            self.update(state=self._status["state"].replace("running", "failed"))
            self._heart.join()
        self._lock.close()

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
                "pid": os.getpid(),
                "locks_work": _is_locked(self.run_dir / LOCK),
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
        self._status.update(state=state, error=error and redact(error))
        # On a full disk, the cause of the failure matters more than this.
        with suppress(OSError):
            self._write()

    def was_displaced(self) -> bool:
        """Whether another machine took this process for dead, and the folder with it."""
        try:
            return os.stat(self.run_dir / LOCK).st_ino != os.fstat(self._lock.fileno()).st_ino
        except FileNotFoundError:
            return False

    def check_still_owner(self) -> None:
        if self.was_displaced():
            raise TakenOver(f"{self.run_dir}")

    def _write(self) -> None:
        with self._writing, suppress(UserError):  # A displaced owner leaves the status alone.
            status = {**self._status, "updated": time.time()}
            self.store.put(STATUS, json.dumps(status, indent=1) + "\n")

    def _beat(self) -> None:
        while True:
            time.sleep(0.1)
            self._changed.wait(_SECONDS_BETWEEN_BEATS)
            self._changed.clear()
            if self._status["state"] != "running":
                return
            with suppress(OSError):
                self._write()

    def _take_lock(self) -> Any:
        path = self.run_dir / LOCK
        lock = path.open("ab")
        first = read_status(self.run_dir)
        by_heartbeat = first.get("state") == "running" and not _lock_tells(first)
        started = time.monotonic()
        while True:
            locked = try_lock(lock.fileno())
            waited = time.monotonic() - started
            if not by_heartbeat:
                if locked:
                    return lock
                if waited > _SECONDS_FOR_A_KILLED_OWNER_TO_END:
                    break
            elif (now := read_status(self.run_dir)) != first:
                if now.get("state") == "running":
                    break
                by_heartbeat = False
            elif _silent_for_long(first, waited, locked):
                # A new file frees us from a stale lock, and tells its holder, should it wake.
                path.unlink(missing_ok=True)
                lock, stale = path.open("ab"), lock
                stale.close()
                by_heartbeat = False
            time.sleep(0.1)
        lock.close()
        owner = f" (process {first['pid']} on {first['host']})" if first else ""
        raise InUse(
            f"{self.run_dir} is in use by a running job{owner}. Stop that job, or choose another "
            "run_dir."
        )
