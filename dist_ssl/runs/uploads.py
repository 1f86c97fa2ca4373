"""Sends what a run's working copy has gained, in an order that a kill cannot make wrong."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dist_ssl.console import say
from dist_ssl.runs import checkpoints, folder, metrics
from dist_ssl.runs.checkpoints import CHECKSUMS, MILESTONE
from dist_ssl.runs.fetching import stored_checkpoints
from dist_ssl.runs.status import STATUS
from dist_ssl.storage.bucket_folder import BucketFolder

_OUTBOX = ".outbox"
# The status and good checkpoints have ways of their own. W&B's service has its online runs.
_NOT_PLAIN = (STATUS, folder.TEACHER_FEATURES, f"{checkpoints.FOLDER}/step-", f"{folder.WANDB}/")
_OFFLINE_RUNS = f"{folder.WANDB}/offline-run-"


class Uploads:
    """For one thread. The job goes on writing and pruning in `root` meanwhile."""

    def __init__(self, bucket: BucketFolder, root: Path, keep: int) -> None:
        self._bucket, self._root, self._keep = bucket, root, keep
        # The step of the bucket's newest good checkpoint.
        self.newest: int | None = None
        self._sent: dict[str, tuple[int, int]] = {}
        self._damaged: list[int] = []
        self._is_pruned = True

    def begin(self, newest: int | None) -> None:
        """`root` has just been fetched, with the checkpoints down to the good one of `newest`."""
        self.newest = newest
        fetched = self._plain_files().items()
        self._sent = {name: it for name, it in fetched if not name.startswith(_OFFLINE_RUNS)}
        self._damaged = [step for step in checkpoints.saved(self._root) if step != newest]

    def send_what_was_left(self) -> None:
        """`root` is as the last launch left it, perhaps during an outage."""
        stored = stored_checkpoints(self._bucket)
        self.newest = max((step for step in stored if CHECKSUMS in stored[step]), default=None)
        for path in self._unsent().values():
            try:
                checkpoints.read(path)
            except checkpoints.Damaged:
                shutil.rmtree(path)
        if steps := self._unsent():
            say(f"Sending the checkpoint of step {max(steps):,}, which the last launch left here.")
            self.send()

    def send(self) -> None:
        """The other files go first, since a resume relies on the rows and the best backbone."""
        with self._outbox() as outbox:
            pinned = self._pin_checkpoints(outbox)
            self._send_plain_files(outbox)
            while self._damaged:  # The job has renamed them, so they are among the plain files.
                self._remove(self._damaged[-1], stored_checkpoints(self._bucket))
                self._damaged.pop()
            for step in pinned:
                self._commit(step, outbox)
        if not self._is_pruned:
            self._prune()

    @contextmanager
    def _outbox(self) -> Iterator[Path]:
        outbox = self._root / _OUTBOX
        shutil.rmtree(outbox, ignore_errors=True)
        outbox.mkdir()
        try:
            yield outbox
        finally:
            shutil.rmtree(outbox, ignore_errors=True)

    def _unsent(self) -> dict[int, Path]:
        last = -1 if self.newest is None else self.newest
        return {step: it for step, it in checkpoints.saved(self._root).items() if step > last}

    def _pin_checkpoints(self, outbox: Path) -> list[int]:
        """Link those that are worth sending, so that pruning cannot take them away."""
        while True:
            unsent = self._unsent()
            steps = [n for n, it in unsent.items() if n == max(unsent) or (it / MILESTONE).exists()]
            try:
                for step in steps:
                    name = checkpoints.name_of(step)
                    shutil.copytree(self._root / name, outbox / name, copy_function=_link_or_copy)
                    # Else it was pruned while it was being listed.
                    (self._root / name).stat()
                return steps
            except OSError:
                if self._unsent() == unsent:
                    raise
                shutil.rmtree(outbox / checkpoints.FOLDER, ignore_errors=True)

    def _plain_files(self) -> dict[str, tuple[int, int]]:
        found = {}
        for top, folders, files in os.walk(self._root):
            inside = os.path.relpath(top, self._root) + "/"
            folders[:] = [it for it in folders if not it.startswith(".")]
            for name in ((inside + it).removeprefix("./") for it in files if it[0] != "."):
                if name.startswith(_OFFLINE_RUNS) or not name.startswith(_NOT_PLAIN):
                    with suppress(FileNotFoundError):
                        about = (self._root / name).stat()
                        found[name] = about.st_size, about.st_mtime_ns
        return found

    def _send_plain_files(self, outbox: Path) -> None:
        present = self._plain_files()
        for name in [it for it in present if present[it] != self._sent.get(it)]:
            try:
                copy = shutil.copyfile(self._root / name, outbox / "file")  # It may be growing.
            except FileNotFoundError:
                continue
            self._bucket.put(name, copy)
            self._sent[name] = present[name]
        self._bucket.remove(*(gone := self._sent.keys() - present.keys()))
        self._sent = {name: it for name, it in self._sent.items() if name not in gone}

    def _commit(self, step: int, outbox: Path) -> None:
        name = checkpoints.name_of(step)
        with suppress(FileNotFoundError):
            shutil.copyfile(self._root / metrics.NAME, outbox / name / metrics.NAME)
        for file in sorted(os.listdir(outbox / name), key=lambda it: it == CHECKSUMS):
            self._bucket.put(f"{name}/{file}", outbox / name / file)
        self.newest, self._is_pruned = step, False
        # The bucket keeps it now, and a container's disk is small.
        (self._root / name / MILESTONE).unlink(missing_ok=True)

    def _prune(self) -> None:
        """Also what killed uploads have left."""
        stored = stored_checkpoints(self._bucket)
        kept = [step for step, names in stored.items() if CHECKSUMS in names][-self._keep :]
        for step, names in stored.items():
            if step not in kept and step != self.newest and MILESTONE not in names:
                self._remove(step, stored)
        self._is_pruned = True

    def _remove(self, step: int, stored: dict[int, set[str]]) -> None:
        name, files = checkpoints.name_of(step), stored.get(step, set())
        for some in (files & {CHECKSUMS}, files - {CHECKSUMS}):
            self._bucket.remove(*(f"{name}/{it}" for it in some))


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
