"""A run in a bucket: the job writes to a copy on its own disk, and a thread sends that on."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from dist_ssl.config.schema import Config
from dist_ssl.console import say, still_working
from dist_ssl.errors import Failure, InUse, TakenOver, as_failure
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints, folder, metrics
from dist_ssl.runs.status import STATUS, Owner, is_live, read_status
from dist_ssl.runs.uploads import Uploads
from dist_ssl.runs.workplace import Workplace
from dist_ssl.storage.bucket_store import BucketStore
from dist_ssl.storage.disk import Disk
from dist_ssl.storage.node_cache import NodeCache
from dist_ssl.storage.store import Store, as_bytes

# A versioned bucket keeps every write, so rounds grow rarer as a launch goes on.
_SECONDS_BETWEEN_ROUNDS, _SHARE_OF_AGE = (15.0, 600.0), 0.2
_SECONDS_BETWEEN_STATUSES, _SECONDS_AFTER_A_FAULT = 60.0, 2.0
# The job reads these again, and must not take a cleared copy for a run without them.
_IN_MEMORY = (STATUS, *folder.BEST_NAMES)
# The next launch of the same run on this machine can use these.
_KEPT_HERE = (f"{folder.TEACHER_FEATURES}/", f"{folder.WANDB}/")


def working_copy(config: Config) -> Path:
    """The same for each launch on a machine, which so finds what the last one could not send."""
    assert config.run_dir
    home = NodeCache(config.data).folder / f"runs-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    return home / digest_of(config.run_dir) / config.run_dir


class _Outage(NamedTuple):
    since: float
    last_fault_at: float
    fault: Failure


class Mirror(Workplace):
    """Nothing of this launch is sent before `start`."""

    home: BucketStore

    def __init__(self, config: Config) -> None:
        super().__init__(config, working_copy(config))
        self.location = str(config.run_dir)
        self.home = BucketStore(self.location, config.data)
        self.home.scratch = self.root
        self._lease = self.home.lease(folder.LEASES)
        self._uploads = Uploads(self.home, self.root, config.checkpoint.keep)
        self._in_memory: dict[str, bytes | None] = dict.fromkeys(_IN_MEMORY)
        self._phase: Literal["training", "ending", "ended"] = "training"
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._wake, self._sending_status = threading.Event(), threading.Lock()
        self._last_status: tuple[object, float] = None, 0.0
        self._outage: _Outage | None = None
        self._was_cleared = False
        self._is_urgent: Callable[[], bool] = lambda: False

    @contextmanager
    def claim(self) -> Iterator[Owner]:
        if is_live(Disk(self.root), local := read_status(self.root)):
            raise InUse(self.location, local)
        folder.check_is_free(self.home)
        with self._lease, closing(self._uploads), self._room:
            status, same = read_status(self.home), ("machine", "pid", "wandb_id")
            if was_last := local and all(local[key] == status.get(key) for key in same):
                self._send_what_was_left()
            self._names_before = set(self.home.list())
            self._clear([name for name in _KEPT_HERE if was_last or name in self._names_before])
            self._in_memory |= {name: self.home.get(name) for name in folder.BEST_NAMES}
            try:
                with Owner(self) as owner:
                    self.keep_room(checkpoints.largest_size(self.home))
                    yield owner
            finally:
                self._leave()

    def place(self, name: str = "") -> str:
        return self.home.place(name)

    def get(self, name: str, start: int = 0, stop: int | None = None) -> bytes | None:
        if name in self._in_memory:
            content = self._in_memory[name]
        elif (content := self._uploads.log(name)) is None:
            return super().get(name, start, stop)
        return content and content[start:stop]

    def put(self, name: str, content: bytes | str, *, durable: bool = True) -> None:
        self._note_change(name, as_bytes(content))
        super().put(name, content, durable=durable)

    def remove(self, *names: str) -> None:
        for name in names:
            self._note_change(name, None)
        super().remove(*names)

    def append_to(self, name: str) -> BinaryIO:
        """It begins as the bucket has it."""
        log = super().append_to(name)
        log.truncate(0)
        log.write(self._stored_rows() if name == metrics.NAME else b"")
        log.flush()
        self._uploads.follow(name, log)
        return log

    def fetch(self, *folders: str) -> None:
        names = [f"{top}/{name}" for top in folders for name in self.home.list(top, deep=True)]
        lacking = [name for name in names if not (self.root / name).exists()]
        for name in lacking:
            self._path_to_write(name)
        with still_working(f"Fetching {self}"):
            self.home.download(lacking, self.root)
        self._uploads.note_as_sent(names)

    def start(self, checkpoint_step: int | None) -> None:
        if not self._thread.ident:
            self._uploads.newest = checkpoint_step
            self._send_status(self.home)
            self._lease.after_each_renewal = self._send_status
            self._thread.start()

    def check(self) -> None:
        if self._lease.is_lost:
            raise TakenOver(self.location)
        minutes = self.config.checkpoint.outage_minutes
        outage, moved_at = self._outage, self._uploads.moved_at
        if outage and time.monotonic() > max(outage.since, moved_at) + 60 * minutes:
            why = f"has taken nothing for {minutes:g} minutes (checkpoint.outage_minutes)"
            raise self._unsent(why)

    def finish(self, is_urgent: Callable[[], bool]) -> None:
        """The final status goes last. Once it is urgent, the wait lasts only while uploads move."""
        if not self._thread.ident:
            return
        self._phase, self._is_urgent = "ending", is_urgent
        urgent_since, storage = None, self.home.storage
        self._wake.set()
        with still_working(f"Uploading to {self}"):
            while self._thread.is_alive():
                self.check()
                if is_urgent() and not urgent_since:
                    urgent_since = time.monotonic()
                    storage.settings = storage.settings.model_copy(update={"retries": 1})
                if urgent_since:
                    has_failed = (outage := self._outage) and outage.last_fault_at > urgent_since
                    if has_failed or not self._lease.is_fresh:
                        raise self._unsent("does not take uploads")
                self._thread.join(0.1)
        if self._phase == "ending":
            raise TakenOver(self.location)

    def _keep(self, step: int, milestone: bool, write: Callable[[], None]) -> None:
        for is_last_try in (False, True):  # The copy may be cleared in the middle of one.
            try:
                write()
                rows = self.get(metrics.NAME) or b""
                self._uploads.add_checkpoint(step, rows, milestone=milestone)
                break
            except (OSError, Failure):
                if is_last_try:
                    raise
                shutil.rmtree(self.root / checkpoints.name_of(step), ignore_errors=True)
        self._wake.set()

    def _leave(self) -> None:
        if self._phase == "ended" or not self._thread.ident:
            self._clear(_KEPT_HERE)  # While the lease is ours, no other launch here is in the copy.
        elif self._lease.is_fresh and read_status(self).get("state") in ("failed", "interrupted"):
            with suppress(Failure):  # A bucket that takes no checkpoint may still take this.
                self._send_status(self._lease.without_retries, is_final=True)
        self._phase = "ended"
        self._wake.set()

    def _path_to_write(self, name: str) -> Path:
        if not self.root.exists():
            working_copy(self.config)  # Only its owner may look into it.
            self._was_cleared = True
        return super()._path_to_write(name)

    def _note_change(self, name: str, content: bytes | None) -> None:
        self.check_lease()
        if name in self._in_memory:
            self._in_memory[name] = content
        if not name.startswith((STATUS, checkpoints.FOLDER)):  # Those have ways of their own.
            self._uploads.change(name, content)

    def _unsent(self, why: str) -> Failure:
        cause = f" {self._outage.fault}" if self._outage else ""
        return Failure(
            f"{self} {why}. What it lacks is in {self.root}, and the same command on this machine "
            f"sends it. Elsewhere, the run goes on from the bucket's checkpoint.{cause}"
        )

    def _stored_rows(self) -> bytes:
        """Those of the checkpoint, if the file itself has lost any."""
        rows, step = self.home.get(metrics.NAME) or b"", self._uploads.newest
        if step is None:
            return rows
        at_least = self.home.get(f"{checkpoints.name_of(step)}/{metrics.NAME}") or b""
        return rows if rows.startswith(at_least) else at_least

    def _send_what_was_left(self) -> None:
        """The copy is as the last launch left it, perhaps during an outage."""
        left, stored = Disk(self.root), max(checkpoints.saved(self.home), default=-1)
        unsent = [step for step in checkpoints.saved(left) if step > stored]
        steps = [step for step in unsent if checkpoints.is_sound(left, step)]
        if not steps or (rows := left.get(metrics.NAME)) is None:
            return
        say(f"Sending the checkpoint of step {steps[-1]:,}, which the last launch left here.")
        apart = (".", STATUS, checkpoints.FOLDER, *_KEPT_HERE)
        for name in [name for name in left.list(deep=True) if not name.startswith(apart)]:
            if (content := left.get(name)) is not None:
                self._uploads.change(name, content)
        for step in steps:
            is_milestone = left.holds(f"{checkpoints.name_of(step)}/{checkpoints.MILESTONE}")
            self._uploads.add_checkpoint(step, rows, milestone=is_milestone)
        with still_working(f"Uploading to {self}"):
            self._uploads.send()

    def _clear(self, kept: Iterable[str]) -> None:
        for path in [path for path in self.root.glob("*") if f"{path.name}/" not in kept]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(True)
        with suppress(OSError):
            for path in [self.root, *self.root.parents][: self.location.count("/") + 1]:
                path.rmdir()

    def _send_status(self, bucket: Store, *, is_final: bool = False) -> None:
        """As the bucket's readers should see it: running, until all has been sent."""
        with self._sending_status:
            status, fault = read_status(self), self._outage and str(self._outage.fault)
            news = status.get("total_steps"), self._uploads.newest, bool(fault), self._phase
            last_news, sent_at = self._last_status
            is_due = news != last_news or time.monotonic() > sent_at + _SECONDS_BETWEEN_STATUSES
            if is_final and not status:
                bucket.remove(STATUS)
            elif status and (is_final or is_due) and self._phase != "ended":
                if not is_final:
                    upload = fault or self._uploads.describe()
                    status |= {"state": "running", "error": None, "upload": upload}
                status |= {"checkpoint_step": self._uploads.newest, "locks_work": False}
                status |= {"updated": time.time(), "most_silence": 2.5 * _SECONDS_BETWEEN_STATUSES}
                bucket.put(STATUS, json.dumps(status, indent=1) + "\n")
                self._last_status = news, time.monotonic()
            if is_final:
                self._phase = "ended"

    def _keep_up(self) -> None:
        launched, (least, most) = time.monotonic(), _SECONDS_BETWEEN_ROUNDS
        while self._phase != "ended" and not self._lease.is_lost:
            self._wake.clear()
            started, is_last = time.monotonic(), self._phase == "ending"
            pause = min(most, max(least, _SHARE_OF_AGE * (started - launched)))
            try:
                self._uploads.send()
                if self._outage:
                    self._outage = None
                    say(f"{self} takes uploads again.")
                self._uploads.send_features(lambda: self._is_urgent())
                if is_last:
                    self._send_status(self.home, is_final=True)
                elif self._was_cleared:  # The report shows them.
                    self.fetch(folder.PICTURES)
                    self._was_cleared = False
            except Exception as error:
                self._note_fault(as_failure(error))
                pause = _SECONDS_AFTER_A_FAULT
            self._wake.wait(0 if self._phase == "ended" else pause)

    def _note_fault(self, fault: Failure) -> None:
        if not (self._outage or isinstance(fault, TakenOver)):
            say(
                f"Warning: an upload failed. The run goes on, and keeps trying for "
                f"{self.config.checkpoint.outage_minutes:g} minutes. {fault}"
            )
        now = time.monotonic()
        self._outage = _Outage(self._outage.since if self._outage else now, now, fault)
