"""A run in a bucket: the job works in a copy on its own disk, and a thread keeps the bucket up."""

import json
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from dist_ssl.config.schema import Config
from dist_ssl.console import say, still_working
from dist_ssl.errors import Failure, InUse, TakenOver, as_failure
from dist_ssl.files import digest_of
from dist_ssl.runs import checkpoints, folder, metrics
from dist_ssl.runs.checkpoints import STATE
from dist_ssl.runs.fetching import fetch_newest, stored_checkpoints
from dist_ssl.runs.status import STATUS, is_live, parse_status, read_status
from dist_ssl.runs.uploads import Uploads
from dist_ssl.storage.bucket_folder import BucketFolder, Copy
from dist_ssl.storage.lease import Lease
from dist_ssl.storage.node_cache import NodeCache

_LEASES = ".leases"
_SECONDS_BETWEEN_ROUNDS, _SECONDS_AFTER_A_FAULT = 15.0, 2.0
# The metrics are sent whole, and grow.
_MOST_SHARE_OF_TIME = 0.1
# Of use only on this machine, and to the same run.
_KEPT_HERE = (folder.TEACHER_FEATURES, folder.WANDB)


def working_copy(config: Config) -> Copy:
    """The same for each launch on a machine, which so finds what the last one could not send."""
    assert config.run_dir
    home = NodeCache(config.data).folder / f"runs-{os.getuid()}"
    home.mkdir(mode=0o700, exist_ok=True)
    return Copy.of(config.run_dir, home / digest_of(config.run_dir))


class Mirror:
    """Entering takes the lease and fills `root`. Nothing of this launch is sent before `start`."""

    def __init__(self, config: Config, root: Path) -> None:
        assert config.run_dir
        self.root, self._minutes = root, config.checkpoint.outage_minutes
        self._bucket = BucketFolder(config.run_dir, config.data)
        self._lease = Lease(self._bucket, _LEASES)
        self._uploads = Uploads(self._bucket, root, config.checkpoint.keep)
        self._thread = threading.Thread(target=self._keep_up, daemon=True)
        self._wake, self._sending_status = threading.Event(), threading.Lock()
        self._is_ending = self._is_done = self._is_closed = False
        # Since when rounds have failed, and why the last one did.
        self._outage: tuple[float, Failure] | None = None

    def __enter__(self) -> Self:
        if is_live(self.root, local := read_status(self.root)):
            raise InUse(
                f"{self.root} is in use by a running job (process {local['pid']} on this machine). "
                "Stop that job, or choose another run_dir."
            )
        self._refuse_other_files()
        with ExitStack() as stack:
            stack.enter_context(self._lease)
            with still_working(f"Fetching {self.root}"):
                self._fill()
            stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._wake.set()
        # While the lease is ours, no other launch on this machine is in the copy.
        if self._is_done or not self._thread.ident:
            self._clear(_KEPT_HERE)
        self._lease.__exit__()

    def start(self) -> None:
        if not self._thread.ident:
            self._send_status(self._bucket)
            self._lease.at_each_beat = self._send_status
            self._thread.start()

    def hurry(self) -> None:
        """There is a new checkpoint."""
        self._wake.set()

    def check(self) -> None:
        """Raise if the run must not go on."""
        if self._lease.is_lost:
            raise TakenOver(self._bucket.url)
        if (outage := self._outage) and time.monotonic() > outage[0] + 60 * self._minutes:
            why = f"has taken nothing for {self._minutes:g} minutes (checkpoint.outage_minutes)"
            raise self._unsent(why)

    def finish(self, is_urgent: Callable[[], bool]) -> None:
        """Wait until the bucket has everything, the final status last."""
        self._is_ending = True
        self._wake.set()
        with still_working(f"Uploading to {self.root}"):
            while self._thread.ident and not self._is_done:
                self.check()
                self._thread.join(0.2)
                if is_urgent() and not (self._is_done or self._lease.is_fresh):
                    raise self._unsent("does not answer")

    def _unsent(self, why: str) -> Failure:
        cause = f" {self._outage[1]}" if self._outage else ""
        return Failure(
            f"{self.root} {why}. What it lacks is in {self.root!s}, and the same command on this "
            f"machine sends it. Elsewhere, the run goes on from the bucket's checkpoint.{cause}"
        )

    def _refuse_other_files(self) -> None:
        names = {it.rstrip("/") for it in self._bucket.list(deep=False)}
        is_ours = names and (
            parse_status(self._bucket.get(STATUS), self.root)
            or self._bucket.list(_LEASES)
            or any(STATE in it for it in stored_checkpoints(self._bucket).values())
        )
        if not is_ours:
            folder.refuse_taken_names(self.root, names.__contains__)

    def _fill(self) -> None:
        status, local = parse_status(self._bucket.get(STATUS), self.root), read_status(self.root)
        was_last = local and all(local[it] == status.get(it) for it in ("machine", "pid"))
        if is_same_run := local and local["wandb_id"] == status.get("wandb_id") and was_last:
            self._uploads.send_what_was_left()
        self._clear(_KEPT_HERE if is_same_run else ())
        self.root.mkdir(parents=True, exist_ok=True)
        names = [it for it in self._bucket.list(deep=False) if it in folder.READ_ON_A_RESUME]
        for name in (folder.PICTURES, folder.TENSORBOARD):
            names += self._bucket.list(name)
        self._bucket.download_all(names, self.root)
        if status:  # The lease has settled who is alive.
            state = status["state"].replace("running", "interrupted")
            (self.root / STATUS).write_text(json.dumps(status | {"state": state}))
        step = fetch_newest(self._bucket, self.root, None, status.get("checkpoint_step"))
        self._uploads.begin(step)
        if step is not None:
            self._mend_rows(step)

    def _mend_rows(self, step: int) -> None:
        """Some servers lose a file whose overwriting is cut short."""
        rows = self._bucket.get(f"{checkpoints.name_of(step)}/{metrics.NAME}")
        path = self.root / metrics.NAME
        if rows and not (path.exists() and path.read_bytes().startswith(rows)):
            path.write_bytes(rows)

    def _clear(self, kept: tuple[str, ...]) -> None:
        for path in [it for it in self.root.glob("*") if it.name not in kept]:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
        with suppress(OSError):
            for path in [self.root, *self.root.parents][: self._bucket.url.count("/") + 1]:
                path.rmdir()

    def _send_status(self, bucket: BucketFolder, *, is_final: bool = False) -> None:
        """As the bucket's readers should see it: running, until all has been sent."""
        with self._sending_status:
            if self._is_done or not (status := read_status(self.root)):
                return
            status |= {} if is_final else {"state": "running", "error": None}
            status |= {"checkpoint_step": self._uploads.newest, "locks_work": False}
            bucket.put(STATUS, json.dumps(status | {"updated": time.time()}, indent=1) + "\n")
            self._is_done = is_final

    def _keep_up(self) -> None:
        while not (self._is_done or self._is_closed or self._lease.is_lost):
            self._wake.clear()
            started, is_last = time.monotonic(), self._is_ending
            try:
                self._uploads.send()
                if is_last:
                    self._send_status(self._bucket, is_final=True)
            except Exception as error:
                self._note_fault(started, as_failure(error))
                self._wake.wait(_SECONDS_AFTER_A_FAULT)
                continue
            if self._outage:
                self._outage = None
                say(f"{self.root} takes uploads again.")
            if not is_last:
                pause = (time.monotonic() - started) / _MOST_SHARE_OF_TIME
                self._wake.wait(max(_SECONDS_BETWEEN_ROUNDS, pause))

    def _note_fault(self, started: float, fault: Failure) -> None:
        if not (self._outage or isinstance(fault, TakenOver)):
            say(
                f"Warning: an upload failed. The run goes on, and keeps trying for "
                f"{self._minutes:g} minutes. {fault}"
            )
        self._outage = self._outage[0] if self._outage else started, fault
