"""Time and memory at sizes that the tests cannot afford."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import torch

from benchmarks import loss
from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, seconds, verdict
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.job import launch
from dist_ssl.job.monitoring.evaluator import Evaluator
from dist_ssl.job.monitoring.monitor import Monitor
from tests.rigs.jobs import Job, column, on_ranks, run_cli

_QUIET = ["wandb.mode=disabled", "eval.every_epochs=0", "optim.warmup_epochs=0", "data.workers=0"]


def _fresh_process(*arguments: object) -> tuple[float, float]:
    """Seconds and peak MB of a Python process on one thread, with all its imports."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak, status = 0.0, Path(f"/proc/{process.pid}/status")
    # getrusage would count this process's own memory, which the child has until it starts.
    while process.poll() is None:
        time.sleep(0.02)
        lines = [line for line in status.read_text().splitlines() if line.startswith("VmHWM")]
        peak = int(lines[0].split()[1]) * 1.024e-3 if lines else peak
    assert process.returncode == 0, arguments
    return time.perf_counter() - started, peak


def _train(inputs: Inputs, shards: Path, *settings: str) -> tuple[Path, float]:
    run_dir = inputs.new_folder()
    command = [
        "-m",
        "dist_ssl",
        "train",
        "cifar10/quick",
        f"run_dir={run_dir}",
        f"data.train={shards}",
    ]
    return run_dir, _fresh_process(*command, *_QUIET, *settings)[1]


def big_batch(inputs: Inputs) -> None:
    def loss_seconds(batch: int) -> float:
        rows = torch.randn(2 * batch, 128, requires_grad=True)
        return min(seconds(partial(loss.both_ways, loss.ours, rows)) for _ in range(2))

    rates = []
    for batch, steps, every in ((256, 200, 100), (32768, 2, 1)):
        settings = [f"train.batch_size={batch}", "train.chunk_size=256", f"train.steps={steps}"]
        run_dir, peak = _train(inputs, inputs.small.shards, *settings, f"log.every_steps={every}")
        whole = column(run_dir, "images_per_s")[-1]
        rates.append(batch / (batch / whole - loss_seconds(batch)))
        print(f"batch {batch:,}: {whole:,.0f} images/s, {rates[-1]:,.0f} without the loss")
    share = rates[1] / rates[0]
    print(f"=> peak {peak:,.0f} MB; target 3,000: {verdict(peak < 3000)}")
    print(f"=> speed {share:.0%} of batch 256's; target 65%: {verdict(share >= 0.65)}")


_FIRST_BATCH = """
import sys
from dist_ssl.config.schema import Data, Views
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.data.loading.loader import Loader, Plan
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.views.geometry import RandomCrops

dataset = open_dataset(Search([sys.argv[1]], Data()), Ranks())
order = Order(dataset.counts, 0, 65536, 32)
assert len(dataset) == 10**9
step = (100 * order.steps_per_epoch - 1) * (sys.argv[2] == "last")
indices = order.indices(step, range(65536 // 1024))
reader = Reader(ShardStore(Data()), RandomCrops(Views(size=32)))
with Loader(dataset, [Plan(indices, order.view_seeds(step, indices, 2))], reader, 64, 0) as loader:
    assert len(loader.next().result().metadata) == 64
"""


def billion(inputs: Inputs) -> None:
    """100,000 links to one real shard of 10,000 images."""
    folder = inputs.new_folder()
    Job(
        "pack", inputs.linked(inputs.small_files, 10_000), folder, "--shard-size", 10_000
    ).succeeds()
    manifest = json.loads((folder / "manifest.json").read_text())
    (entry,) = manifest["shards"]
    manifest["shards"] = [entry | {"path": f"{number}.tar"} for number in range(100_000)]
    for link in manifest["shards"]:
        (folder / link["path"]).symlink_to(entry["path"])
    (folder / "manifest.json").write_text(json.dumps(manifest))
    for step in ("first", "last"):
        taken, peak = _fresh_process("-c", _FIRST_BATCH, folder / "manifest.json", step)
        outcome = verdict(taken < 5 and peak < 500)
        print(f"=> {step} step: {taken:.1f} s, {peak:.0f} MB; target 5 s, 500 MB: {outcome}")


def growth(inputs: Inputs) -> None:
    figures = []
    for count in (50_000, 500_000):
        images, shards = inputs.linked(inputs.small_files, count), inputs.new_folder()
        packing, _ = _fresh_process("-m", "dist_ssl", "pack", images, shards)
        (shards / "manifest.json").unlink()
        indexing, _ = _fresh_process("-m", "dist_ssl", "index", shards)
        _, peak = _train(inputs, shards, "train.steps=200")
        print(
            f"{count:,}: pack {packing:.1f} s, index {indexing:.1f} s, trainer {peak:.0f} MB",
            flush=True,
        )
        figures.append((packing, indexing, peak))
        shutil.rmtree(shards)
    for name, most, small, large in zip(
        ("pack", "index", "memory"), (12, 12, 1.25), *figures, strict=True
    ):
        print(f"=> {name} x {large / small:.2f}; limit {most}: {verdict(large / small <= most)}")


def _knn_memory(world: World) -> float:
    bank, test = (
        Labelled(torch.randn(n, 512), torch.randint(1000, (n,)), n) for n in (1_280_000, 2048)
    )
    return added_memory_mb(lambda: knn_accuracy(bank, test, 1000, 200, world))


def knn(inputs: Inputs) -> None:
    (added,) = on_ranks(1, _knn_memory)
    print(
        f"=> {added:.0f} MB beyond a bank of 1,280,000 x 512; target 1,000: {verdict(added < 1000)}"
    )


def _timing_health(*arguments: str) -> None:
    def timed(method):
        def call(*args):
            started = time.perf_counter()
            result = method(*args)
            print(time.perf_counter() - started, flush=True)
            return result

        return call

    Monitor.row, Evaluator.row, launch.open_gallery = map(
        timed, (Monitor.row, Evaluator.row, launch.open_gallery)
    )
    run_cli(*arguments)


def health(inputs: Inputs) -> None:
    """All the time spent on rows, effective rank and neighbours, in two epochs with no labels."""
    # Else the gallery, which reads first, pays for the indexing.
    Job("index", inputs.small.shards).succeeds()
    settings = [
        f"run_dir={inputs.new_folder()}",
        f"data.train={inputs.small.shards}",
        "train.epochs=2",
    ]
    job = Job("train", "cifar10/quick", *settings, "wandb.mode=disabled", target=_timing_health)
    whole = seconds(job.succeeds)
    start, *later = map(float, job.stdout.split())
    share = (start + sum(later)) / whole
    print(f"{start:.2f} s once, to sample the gallery; {sum(later):.2f} s in the run")
    print(f"=> {share:.1%} of {whole:.0f} s; target under 2%: {verdict(share < 0.02)}")
