"""Where `pack` puts its shards. Readers refuse the place until it is complete."""

import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

from dist_ssl.catalogue import manifest
from dist_ssl.catalogue.shards import is_shard_name
from dist_ssl.config.schema import Data
from dist_ssl.errors import UserError
from dist_ssl.files import sync, try_lock
from dist_ssl.processes.background import OneAtATime
from dist_ssl.storage.bucket_folder import BucketFolder, temporary_copy
from dist_ssl.storage.lease import Lease


class Stage(NamedTuple):
    """The shards and then the manifest are written to `folder`."""

    folder: Path
    # Takes each shard once it is written.
    hand_over: Callable[[Path], None] = lambda _: None


def staging(out: Path | str, settings: Data) -> AbstractContextManager[Stage]:
    """Text is a bucket's URL."""
    return _on_disk(out) if isinstance(out, Path) else _in_bucket(BucketFolder(out, settings))


def _refuse_shards(out: Path | str, names: Iterable[str]) -> None:
    if any(is_shard_name(it) or it == manifest.NAME for it in names):
        raise UserError(f"{out} already holds shards or a manifest. Choose an empty folder.")


@contextmanager
def _on_disk(out: Path) -> Iterator[Stage]:
    """The files move into `out` at the end."""
    if out.is_file():
        raise UserError(f"{out} is a file. Give a folder for the shards.")
    _refuse_shards(out, (it.name for it in out.glob("*")))
    stage = out / manifest.UNFINISHED
    stage.mkdir(parents=True, exist_ok=True)
    with (stage / "lock").open("a") as lock:
        if not try_lock(lock.fileno()):
            raise UserError(f"Another pack is writing to {out}.")
        try:
            for leftover in stage.glob("shard-*"):
                leftover.unlink()
            yield Stage(stage)
        except BaseException:
            shutil.rmtree(stage, ignore_errors=True)
            raise
        for path in [*sorted(stage.glob("shard-*")), stage / manifest.NAME]:
            path.rename(out / path.name)
        sync(out)
    shutil.rmtree(stage)


@contextmanager
def _in_bucket(bucket: BucketFolder) -> Iterator[Stage]:
    """Each shard leaves the disk once it is sent. The lease marks the set as unfinished."""

    def own_shards() -> list[str]:
        return [it for it in bucket.list(deep=False) if re.fullmatch(r"shard-\d{6,}\.tar", it)]

    def refuse_others(*, was_cut_short: bool) -> None:
        left = own_shards() if was_cut_short else []
        _refuse_shards(bucket.url, bucket.list(deep=False).keys() - left)

    refuse_others(was_cut_short=bool(bucket.list(manifest.UNFINISHED)))
    with Lease(bucket, manifest.UNFINISHED) as lease, temporary_copy(bucket.url) as stage:
        refuse_others(was_cut_short=lease.was_abandoned)
        stage.mkdir(parents=True)
        sender = OneAtATime()

        def send(path: Path) -> None:
            bucket.put(path.name, path)
            path.unlink()

        try:
            bucket.remove(*own_shards())
            yield Stage(stage, lambda path: sender.start(lambda: send(path)))
            sender.wait()
            send(stage / manifest.NAME)
        except BaseException:
            lease.abandon()  # The next pack clears what this one has sent.
            raise
