"""Parquet against its bare decoder, and how tables grow with their rows. On one core."""

import io
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np
import pyarrow.parquet as pq
import simplejpeg
from PIL import Image

from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, interleave, ratio, seconds, verdict
from dist_ssl.config.schema import Data
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.reading import Reader
from dist_ssl.distributed.processes.ranks import Ranks
from tests.rigs.files import write_parquet

_BATCH, _ROWS = 250, 10_000


class _Decoding:
    """A cutter that makes no views, so that both sides do the same work."""

    sizes, transform = (), None

    def draws(self, seeds: np.ndarray) -> np.ndarray:
        return seeds

    def cut(self, source, draws, only=None) -> list:
        source.array()
        return []


def _write(inputs: Inputs, files: list[Path], rows: int, row_group: int) -> Path:
    """Bytes after a JPEG's end make each row differ, as real ones do."""
    jpegs = islice(cycle([path.read_bytes() for path in files[:1000]]), rows)
    images = [(f"{n}.jpg", jpeg + b"%d" % n) for n, jpeg in enumerate(jpegs)]
    labels = [n % 10 for n in range(rows)]
    return write_parquet(inputs.new_folder() / "a.parquet", images, labels, "abcdefghij", row_group)


def _open(table: Path) -> tuple[Dataset, Reader]:
    settings = Data(cache_dir=str(table.with_name("cache")))
    dataset = open_dataset(Search([str(table)], settings), Ranks())
    return dataset, Reader(ShardStore(settings), _Decoding())


def _read(table: Path, count: int) -> None:
    """In a run's order."""
    dataset, reader = _open(table)
    order = Order(dataset.counts, 0, _BATCH, 32)
    for step in range(count // _BATCH):
        indices = order.indices(step, range(_BATCH))
        reader.read(dataset.samples(indices), order.view_seeds(step, indices, 2), [])


def _with_pillow(jpeg: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(jpeg)).convert("RGB"))


def _bare(table: Path, decode: Callable[[bytes], np.ndarray]) -> None:
    """In the file's order, and with no checksum."""
    for batch in pq.ParquetFile(table).iter_batches(_BATCH, use_threads=False):
        for jpeg in batch["image"].field("bytes").to_pylist():
            decode(jpeg)


def _speed(inputs: Inputs, name: str, files: list[Path], row_group: int) -> None:
    table = _write(inputs, files, _ROWS, row_group)

    def first_epoch() -> None:
        shutil.rmtree(table.with_name("cache"), ignore_errors=True)
        _read(table, _ROWS)

    works = {
        "pyarrow and simplejpeg": partial(_bare, table, simplejpeg.decode_jpeg),
        "pyarrow and Pillow": partial(_bare, table, _with_pillow),
        "ours, with unpacking": first_epoch,
        "ours": partial(_read, table, _ROWS),
    }
    timed = {name: lambda work=work: _ROWS / seconds(work) for name, work in works.items()}
    rates = interleave(timed, inputs.repeats, f"images/s, {name}, row groups of {row_group:,}")
    for bare in ("pyarrow and Pillow", "pyarrow and simplejpeg"):
        ratio(rates, "ours", bare, 0.8)
        ratio(rates, "ours, with unpacking", bare)
    shutil.rmtree(table.parent)


def _shrunk(inputs: Inputs, side: int) -> list[Path]:
    folder = inputs.new_folder()
    for number, path in enumerate(inputs.photo_files[:64]):
        photo = Image.open(path).convert("RGB").resize((side, side))
        photo.save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())


def _first_batch(table: Path) -> tuple[float, float]:
    started = perf_counter()
    memory = added_memory_mb(partial(_read, table, _BATCH))
    return perf_counter() - started, memory


def _write_csv(inputs: Inputs, files: list[Path], rows: int) -> Path:
    """Many paths to the same thousand files, through linked folders."""
    folder, real = inputs.new_folder(), inputs.linked(files, 1000)
    names = sorted(path.relative_to(real) for path in real.rglob("*.jpg"))
    with (folder / "a.csv").open("w") as table:
        table.write("path,label\n")
        for number in range(rows // len(names)):
            (folder / str(number)).symlink_to(real)
            table.writelines(f"{number}/{name},{name.parent}\n" for name in names)
    return folder / "a.csv"


def _growth(inputs: Inputs) -> None:
    small = inputs.small_files
    writers = {
        "CSV": partial(_write_csv, inputs, small),
        "Parquet": partial(_write, inputs, small, row_group=10_000),
    }
    for name, write in writers.items():
        figures = []
        for rows in (50_000, 500_000):
            table = write(rows)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                figures.append(fresh.submit(_first_batch, table).result())
            print(
                "{}, {:,} rows: first batch in {:.1f} s, {:.0f} MB".format(name, rows, *figures[-1])
            )
            shutil.rmtree(table.parent)
        for what, few, many in zip(("time", "memory"), *figures, strict=True):
            print(f"=> {name} {what} x {many / few:.1f}; limit 12: {verdict(many / few <= 12)}")


def run(inputs: Inputs) -> None:
    for name, files in {"32 px": inputs.small_files, "128 px": _shrunk(inputs, 128)}.items():
        for row_group in (100, 10_000):
            _speed(inputs, name, files, row_group)
    _growth(inputs)
