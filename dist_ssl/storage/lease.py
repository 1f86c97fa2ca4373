"""One writer at a time for a folder in a bucket.

Many stores lack conditional writes, so this needs only that a listing shows every finished write.
A claimant writes an object of its own and then lists: of two at once, at least one sees the other,
and steps back. The holder rewrites a second object as a heartbeat, and writes nothing else unless
the last beat is so recent that nobody can have taken it for dead. The first is never rewritten,
since some servers lose an object whose overwriting is cut short.
"""

import json
import random
import re
import socket
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from dist_ssl.console import say
from dist_ssl.errors import Failure, InUse, TakenOver
from dist_ssl.processes.machine import has_ended, this_process
from dist_ssl.storage.bucket_folder import BucketFolder

_SECONDS_BETWEEN_BEATS = 3.0
_SILENCE_OF_THE_DEAD = 15.0
# The rest of that silence is left for a request that is on its way.
_SECONDS_THAT_A_BEAT_COVERS = 10.0
_SECONDS_BETWEEN_LOOKS = 0.5
_NAME = re.compile(r".*/(\d+)-[0-9a-f]{32}(\.beat)?")


class Lease:
    """While it is held, `bucket` changes nothing without it. Its objects are in `folder`.

    `at_each_beat` gets a client that does not try again, on the heartbeat's thread.
    """

    def __init__(self, bucket: BucketFolder, folder: str) -> None:
        self.at_each_beat: Callable[[BucketFolder], None] = lambda _: None
        self.is_lost = False
        # Whether an earlier holder ended without giving it up.
        self.was_abandoned = False
        self._guarded, self._folder = bucket, folder
        self._patient = BucketFolder(bucket.url, bucket.settings)
        hasty = {"retries": 0, "stall_seconds": min(5.0, bucket.settings.stall_seconds)}
        self._hasty = BucketFolder(bucket.url, bucket.settings.model_copy(update=hasty))
        self._name, self._safe_until = "", 0.0
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)

    def __enter__(self) -> Self:
        while not self._claim():
            time.sleep(random.SystemRandom().uniform(0, 2 * _SECONDS_BETWEEN_LOOKS))
        self._guarded.check_lease = self.check
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._ended.is_set():
            self.abandon()
            with suppress(Failure):  # The next holder only waits longer.
                self._hasty.remove(self._beat_name, self._name)

    def abandon(self) -> None:
        """Stop, and leave the sign that the work is not finished."""
        self._ended.set()
        self._heart.join()

    @property
    def is_fresh(self) -> bool:
        # Not the monotonic clock, which stands still while a machine is suspended.
        return time.time() < self._safe_until

    def check(self) -> None:
        if self.is_lost or self._ended.is_set():
            raise TakenOver(self._guarded.url)
        if not self.is_fresh:
            self._renew(self._patient)

    @property
    def _beat_name(self) -> str:
        return f"{self._name}.beat"

    def _names(self, bucket: BucketFolder) -> list[str]:
        return [name for name in bucket.list(self._folder) if _NAME.fullmatch(name)]

    def _records(self) -> dict[str, bytes]:
        found = {name: self._patient.get(name) for name in self._names(self._patient)}
        return {name: record for name, record in found.items() if record is not None}

    def _write(self, bucket: BucketFolder, name: str) -> None:
        record = {"host": socket.gethostname(), **this_process(), "beat": uuid.uuid4().hex}
        bucket.put(name, json.dumps(record))

    def _claim(self) -> bool:
        dead = self._wait_for_silence()
        turn = max(map(_turn, dead), default=0) + 1
        self._name, started = f"{self._folder}/{turn:06d}-{uuid.uuid4().hex}", time.time()
        self._write(self._patient, self._name)
        others = {name: it for name, it in self._records().items() if name != self._name}
        if not others.items() <= dead.items():
            self._patient.remove(self._name)
            return False
        self._patient.remove(*others)
        self.was_abandoned, self._safe_until = bool(dead), started + _SECONDS_THAT_A_BEAT_COVERS
        return True

    def _wait_for_silence(self) -> dict[str, bytes]:
        """Return the objects of dead holders. Clocks differ, so only watching can tell."""
        seen, since, has_said = self._records(), time.monotonic(), False
        while living := [name for name, it in seen.items() if not has_ended(_about(it))]:
            if time.monotonic() > since + _SILENCE_OF_THE_DEAD:
                break
            if not has_said:
                has_said = True
                say(
                    f"Another launch has held {self._patient.url}. Waiting up to "
                    f"{_SILENCE_OF_THE_DEAD:g} s to see whether it is alive."
                )
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            asked, now = time.monotonic(), self._records()
            for name in living:
                if now.get(name, seen[name]) != seen[name]:
                    about = _about(now[name])
                    raise InUse(
                        f"{self._patient.url} is in use by a running job (process "
                        f"{about.get('pid')} on {about.get('host')}). Stop that job, or choose "
                        "another place."
                    )
            # While the bucket is down for us, it may be for the holder too.
            if now.keys() - seen.keys() or time.monotonic() > asked + _SECONDS_BETWEEN_BEATS:
                since = time.monotonic()
            seen = now
        return seen

    def _renew(self, bucket: BucketFolder) -> None:
        started = time.time()
        # Whoever takes over removes our object, and its own once it is done.
        if self.is_fresh or self._name in self._names(bucket):
            self._write(bucket, self._beat_name)
            # A claimant that meets this beat steps back, which takes it a moment.
            for _ in range(4):
                if max(map(_turn, self._names(bucket)), default=0) <= _turn(self._name):
                    self._safe_until = started + _SECONDS_THAT_A_BEAT_COVERS
                    return
                self._safe_until = 0
                time.sleep(_SECONDS_BETWEEN_LOOKS)
        self.is_lost = True
        raise TakenOver(bucket.url)

    def _beat(self) -> None:
        while not (self._ended.wait(_SECONDS_BETWEEN_BEATS) or self.is_lost):
            with suppress(Failure):
                self._renew(self._hasty)
                self.at_each_beat(self._hasty)


def _turn(name: str) -> int:
    return int(_NAME.sub(r"\1", name))


def _about(record: bytes) -> dict[str, object]:
    with suppress(ValueError):
        return json.loads(record)
    return {}
