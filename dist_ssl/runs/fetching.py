"""Reads from a bucket by way of a copy, which holds no more than the reader needs."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Data
from dist_ssl.console import still_working
from dist_ssl.runs import checkpoints, evaluations, folder, metrics
from dist_ssl.runs.checkpoints import CHECKSUMS, DATA, MODEL, OPTIMIZER, STATE
from dist_ssl.runs.status import STATUS
from dist_ssl.storage.bucket_folder import BucketFolder, temporary_copy

_ABOUT_A_MODEL = ("config.json", "preprocessor_config.json", STATUS, folder.CONFIG)
_WEIGHTS = (MODEL, "pytorch_model.bin", folder.BACKBONE)


def stored_checkpoints(bucket: BucketFolder) -> dict[int, set[str]]:
    """Each one's files, from the oldest. It is whole if it has the sums, which are written last."""
    found = defaultdict(set)
    for name in bucket.list(checkpoints.FOLDER):
        if match := re.fullmatch(r"[^/]+/step-(\d{8,})/(.+)", name):
            found[int(match[1])].add(match[2])
    return dict(sorted(found.items()))


def fetch_newest(
    bucket: BucketFolder, root: Path, files: Sequence[str] | None, known: int | None = None
) -> int | None:
    """Copy checkpoints from the newest down to the first that is good, and return its step.

    `files` is as for `checkpoints.read`. That of step `known` is known to have been whole.
    """
    damaged: set[int] = set()
    while True:
        stored = stored_checkpoints(bucket)
        whole = {step for step, names in stored.items() if CHECKSUMS in names or step == known}
        for step in damaged - whole:  # The run has just pruned it, and there is a newer one.
            shutil.rmtree(root / checkpoints.name_of(step), ignore_errors=True)
        if not whole - damaged:
            return None
        step = max(whole - damaged)
        name = checkpoints.name_of(step)
        (root / name).mkdir(parents=True)
        bucket.download_all((f"{name}/{it}" for it in _needed(files)), root)
        try:
            checkpoints.read(root / name, files)
        except checkpoints.Damaged:
            damaged.add(step)
        else:
            return step


def _needed(files: Sequence[str] | None) -> list[str]:
    return [CHECKSUMS, STATE, *([DATA, MODEL, OPTIMIZER] if files is None else files)]


@contextmanager
def on_disk(
    location: str | Path, files: Sequence[str] | None = (MODEL,), settings: Data | None = None
) -> Iterator[Path]:
    """A file, a model's folder, a run or a checkpoint. `files` is as for `checkpoints.read`."""
    if not is_url(url := os.fspath(location)):
        yield Path(location)
        return
    bucket = BucketFolder(url, settings)
    with temporary_copy(url) as copy:
        with still_working(f"Fetching {url}"):
            if not (copy.suffix and url.count("/") > 2 and bucket.download("", copy)):
                _fetch_folder(bucket, copy, files)
        yield copy


def _fetch_folder(bucket: BucketFolder, copy: Path, files: Sequence[str] | None) -> None:
    if not (names := bucket.list(deep=False)):
        return
    copy.mkdir(parents=True)
    if STATE in names or CHECKSUMS in names:
        bucket.download_all(_needed(files), copy)
    elif f"{checkpoints.FOLDER}/" not in names or fetch_newest(bucket, copy, files) is None:
        weights = [it for it in _WEIGHTS if it in names and MODEL in (files or ())]
        bucket.download_all([it for it in _ABOUT_A_MODEL if it in names] + weights[:1], copy)


@contextmanager
def records_on_disk(location: str | Path, *, of_all_below: bool = False) -> Iterator[Path]:
    """What `status` reads of a run, or what `compare` reads of each run in or under a folder."""
    if not is_url(url := os.fspath(location)):
        yield Path(location)
        return
    bucket = BucketFolder(url)
    with temporary_copy(url) as copy:
        with still_working(f"Fetching {url}"):
            if of_all_below:
                bucket.download_all(_records_of_runs(bucket), copy)
            else:
                bucket.download_all([metrics.NAME], copy)
                bucket.download_all([STATUS], copy)  # Last, since its age tells if the run lives.
                for step, names in stored_checkpoints(bucket).items():
                    if CHECKSUMS in names:
                        (copy / checkpoints.name_of(step)).mkdir(parents=True)
        yield copy


def _records_of_runs(bucket: BucketFolder) -> list[str]:
    names = bucket.list()
    own = "|".join(map(re.escape, (STATUS, metrics.NAME, folder.CONFIG, *folder.BEST_NAMES)))
    pattern = re.compile(rf"(.*?/)??({own}|{evaluations.FOLDER}/[^/]+)")
    found = filter(None, map(pattern.fullmatch, names))
    wanted = [it[0] for it in found if (it[1] or "") + STATUS in names]
    return sorted(wanted, key=lambda name: name.endswith(STATUS))
