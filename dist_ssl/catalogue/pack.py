"""Images to shuffled WebDataset shards and a manifest. The same input gives the same bytes."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from dist_ssl.catalogue import manifest, tars
from dist_ssl.catalogue.folders import FileSample, ImageFolder
from dist_ssl.catalogue.shards import Shard, is_shard_name
from dist_ssl.console import progress, say
from dist_ssl.decoding.images import BadImage, Photo, no_memory_for
from dist_ssl.errors import UserError
from dist_ssl.files import sync, try_lock, write_atomically
from dist_ssl.processes.workers import Workers, usable_cores
from dist_ssl.randomness import Purpose, permutation

_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic"}
_LOSSY = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")
_BYTES_WORTH_A_WORKER = 8 * 2**20


@dataclass
class _Job:
    path: Path
    first_key: int
    samples: list[FileSample]
    max_side: int | None


def pack(folder: Path, out: Path, shard_size: int, max_side: int | None) -> list[Shard]:
    """Images that cannot be decoded are named and left out."""
    images = ImageFolder.walk(os.path.abspath(folder))
    if not len(images):
        raise UserError(f"{folder} holds no images.")
    order = permutation(len(images), Purpose.PACK)
    firsts = range(0, len(images), shard_size)
    count = min(usable_cores(), len(firsts), int(images.files[:, 0].sum()) // _BYTES_WORTH_A_WORKER)
    shards = []
    with (
        _staging(out) as stage,
        Workers(_write_shard, count * (count > 1)) as workers,
        progress("Packing", len(images)) as advance,
    ):
        jobs = (
            _Job(
                stage / f"shard-{number:06d}.tar",
                first,
                [images.sample(row) for row in order[first : first + shard_size]],
                max_side,
            )
            for number, first in enumerate(firsts)
        )
        for shard, faults in workers.map(jobs):
            shards.append(shard)
            for fault in faults:
                say(f"Left out {fault}.")
            advance((shard.count or 0) + len(faults))
        if not any(shard.count for shard in shards):
            raise UserError(f"None of the {len(images):,} images in {folder} can be read.")
        write_atomically(
            stage / manifest.NAME, manifest.to_json(shards, str(stage), images.classes)
        )
    return [replace(shard, url=str(out / Path(shard.url).name)) for shard in shards]


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder whose files move into `out` at the end. While it exists, readers refuse `out`."""
    if out.is_file():
        raise UserError(f"{out} is a file. Give a folder for the shards.")
    if out.is_dir() and any(
        is_shard_name(it.name) or it.name == manifest.NAME for it in out.iterdir()
    ):
        raise UserError(f"{out} already holds shards or a manifest. Choose an empty folder.")
    stage = out / manifest.UNFINISHED
    stage.mkdir(parents=True, exist_ok=True)
    with (stage / "lock").open("a") as lock:
        if not try_lock(lock.fileno()):
            raise UserError(f"Another pack is writing to {out}.")
        try:
            for leftover in stage.glob("shard-*"):
                leftover.unlink()
            yield stage
        except BaseException:
            shutil.rmtree(stage, ignore_errors=True)
            raise
        for path in [*sorted(stage.glob("shard-*")), stage / manifest.NAME]:
            path.rename(out / path.name)
        sync(out)
    shutil.rmtree(stage)


def _write_shard(job: _Job) -> tuple[Shard, list[str]]:
    from webdataset import TarWriter  # Late, since it imports torch.

    faults = []
    with job.path.open("w+b") as file:
        with TarWriter(file, encoder=False, mtime=0) as archive:
            for key, sample in enumerate(job.samples, job.first_key):
                try:
                    archive.write({"__key__": f"{key:09d}", **_members(sample, job.max_side)})
                except BadImage as reason:
                    faults.append(f"{sample.path}: {reason}")
                except MemoryError:
                    raise no_memory_for(sample.path) from None
        table = tars.scan(file)
        os.fsync(file.fileno())
    return Shard(str(job.path), count=len(table), size=table.tar_size, digest=table.digest), faults


def _members(sample: FileSample, max_side: int | None) -> dict[str, bytes]:
    content = sample.read()
    photo = Photo(content)
    kind = str(photo.format)
    if max_side is None or max(photo.size) <= max_side:
        photo.pixels(reduction=8)  # Only to see that it decodes.
    else:
        across, down = (max(1, round(side * max_side / max(photo.size))) for side in photo.size)
        # Reduced decoding is coarse, so leave half of the shrinking to the filter.
        image = photo.pixels(max(photo.size) / max_side / 2)
        image = image.resize((across, down), Image.Resampling.LANCZOS)
        kind, buffer = "JPEG" if kind in _LOSSY else "PNG", io.BytesIO()
        image.save(buffer, kind, quality=95)
        content = buffer.getvalue()
    members = {_EXTENSIONS.get(kind, kind.lower()): content}
    if sample.label is not None:
        members["cls"] = str(sample.label).encode()
    members["json"] = json.dumps({"path": sample.path, "class_name": sample.class_name}).encode()
    return members
