"""The `doctor` command: checks of a machine or cluster, each problem with its fix."""

import os
import shutil
import statistics
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from socket import gethostname
from typing import NamedTuple

import torch

import dist_ssl
from dist_ssl.config.fields import is_url
from dist_ssl.config.schema import Config
from dist_ssl.console import count_bytes, counted
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.collectives import sum_over_ranks
from dist_ssl.distributed.driver import missing_kernels
from dist_ssl.distributed.hardware import has_native_bf16
from dist_ssl.distributed.rdma import active_adapters, obstacle
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, Stopped, UserError
from dist_ssl.evaluation.sets import open_sets
from dist_ssl.job.origin import Origin, open_training_data
from dist_ssl.job.trial import try_steps
from dist_ssl.methods.needs import Needs
from dist_ssl.runs.mirror import working_copy
from dist_ssl.runs.reporting.wandb_client import is_logged_in
from dist_ssl.storage.opening import open_store

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"
_LITTLE_SPACE = 2**30
_COLLECTIVE_BYTES = 32 * 2**20
_SMALL_BYTES = 4000  # About what a batch-norm layer sends, which waits on latency alone.
_SECONDS_FOR_A_FILE_TO_SHOW = 3


class Finding(NamedTuple):
    verdict: str
    topic: str
    text: str


def examine(config: Config | None, world: World, show: Callable[[str], None]) -> None:
    """A collective. Raises if there is a problem; notes are not problems."""
    verdicts = []
    for finding in _findings(config, world):
        show(f"{finding.verdict:<8} {finding.topic:<14} {finding.text}")
        verdicts.append(finding.verdict)
    if PROBLEM in verdicts:
        problems = counted(verdicts.count(PROBLEM), "problem")
        raise UserError(f"doctor found {problems}, listed above.").on_all_ranks()


def _findings(config: Config | None, world: World) -> Iterator[Finding]:
    in_bucket = config and is_url(config.run_dir or "")
    run_dir = Path(config.run_dir if config and config.run_dir else "runs").absolute()
    if config and in_bucket:
        run_dir = working_copy(config)
    nearest = _nearest_folder(run_dir)
    nodes = world.gather(_of_this_node(world, nearest, config) if world.local_rank == 0 else [])
    for alike in zip(*filter(None, nodes), strict=True):
        yield from dict.fromkeys(alike)
    if len({node[0] for node in nodes if node}) > 1:
        yield Finding(PROBLEM, "versions", "The nodes differ. Use one image on all of them.")
    yield _collective(world)
    yield _bucket(config, world) if config and in_bucket else _run_folder(nearest, world)
    if world.on_first(is_logged_in):
        yield Finding(OK, "W&B", "a key is set")
    else:
        yield Finding(NOTE, "W&B", "Not logged in, so runs log offline. Set WANDB_API_KEY.")
    if config:
        yield from _of_config(config, world)


def _nearest_folder(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.is_dir())


def _of_this_node(world: World, run_folder: Path, config: Config | None) -> list[Finding]:
    # A source tree that is not installed has no metadata.
    packages = [f"dist-ssl {dist_ssl.__version__}"]
    packages += [f"{name} {version(name)}" for name in ("torch", "torchvision", "Pillow")]
    findings = [
        Finding(OK, "versions", f"Python {sys.version.split()[0]}, {', '.join(packages)}"),
        _devices(world, config),
        _rdma(world),
    ]
    cache = Path((config and config.data.cache_dir) or tempfile.gettempdir())
    for topic, path, fix in (
        ("shared memory", Path("/dev/shm"), "NCCL needs more: docker run --shm-size=8g."),
        ("disk", run_folder, "Make room, or choose another run_dir."),
        ("cache disk", cache, "For remote shards, set data.cache_dir to a larger disk."),
    ):
        free = shutil.disk_usage(_nearest_folder(path)).free
        text = f"{count_bytes(free)} free in {path} on {gethostname()}"
        findings.append(
            Finding(OK, topic, text)
            if free >= _LITTLE_SPACE
            else Finding(NOTE, topic, f"Only {text}. {fix}")
        )
    return findings


def _devices(world: World, config: Config | None) -> Finding:
    precision = "bf16" if has_native_bf16(world.device) else "fp32"
    if world.device.type != "cuda":
        return Finding(
            NOTE,
            "devices",
            f"No GPU, so training runs on the CPU in {precision}. If there is one, check "
            f"nvidia-smi, docker's --gpus, and that the driver suits CUDA {torch.version.cuda}.",
        )
    if fault := missing_kernels(world.device):
        return Finding(PROBLEM, "devices", fault)
    may_compile = not config or config.train.compile is not False
    if may_compile and not (shutil.which("gcc") or shutil.which("clang")):
        return Finding(
            PROBLEM, "devices", "torch.compile needs gcc. Install it, or set train.compile=false."
        )
    gpu = torch.cuda.get_device_properties(world.device)
    text = f"{torch.cuda.device_count()} x {gpu.name}, {count_bytes(gpu.total_memory)}, {precision}"
    return Finding(OK, "devices", text)


def _rdma(world: World) -> Finding:
    adapters = ", ".join(active_adapters())
    if not adapters:
        return Finding(OK, "RDMA", "no active InfiniBand or RoCE adapter; nodes talk over TCP")
    if os.environ.get("NCCL_IB_DISABLE") == "1" or os.environ.get("NCCL_NET") == "Socket":
        return Finding(NOTE, "RDMA", f"NCCL_IB_DISABLE or NCCL_NET keeps NCCL off {adapters}.")
    if fault := obstacle():
        matters = world.device.type == "cuda" and world.size > world.local_size
        text = f"NCCL cannot use {adapters} on {gethostname()}. {fault}"
        return Finding(PROBLEM if matters else NOTE, "RDMA", text)
    return Finding(OK, "RDMA", f"{adapters} can be used")


def _time_sums(size: int, rounds: int, world: World) -> tuple[list[float], bool]:
    """The seconds of each all-reduce of `size` bytes, and whether all sums were right."""
    own = torch.full((size // 4,), world.rank % 7 + 1.0, device=world.device)
    expected = sum(rank % 7 + 1 for rank in range(world.size))
    seconds, right = [], True
    for _ in range(rounds):
        started = time.perf_counter()
        total = sum_over_ranks(own)
        total[0].item()  # Waits for the device.
        seconds.append(time.perf_counter() - started)
        right = right and bool((total == expected).all())
    return seconds, right


def _collective(world: World) -> Finding:
    if world.size == 1:
        return Finding(
            NOTE, "collective", "One rank. Run doctor under torchrun to test the network."
        )
    seconds, right = _time_sums(_COLLECTIVE_BYTES, 4, world)
    small, small_is_right = _time_sums(_SMALL_BYTES, 21, world)
    if not all(world.gather(right and small_is_right)):
        return Finding(
            PROBLEM,
            "collective",
            "all_reduce gave a wrong sum. Find the bad link with NCCL_DEBUG=INFO.",
        )
    rate = 2 * (world.size - 1) / world.size * _COLLECTIVE_BYTES / min(seconds)
    return Finding(
        OK,
        "collective",
        f"all_reduce over {world.size} ranks is right; bus bandwidth {count_bytes(rate)}/s; "
        f"{count_bytes(_SMALL_BYTES)} take {1000 * statistics.median(small):.2f} ms",
    )


def _run_folder(folder: Path, world: World) -> Finding:
    def sees_marker() -> bool:
        deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_SHOW
        while not marker.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        return marker.exists()

    marker = folder / f".dist-ssl-doctor-{world.gather(uuid.uuid4().hex)[0]}"
    try:
        world.on_first(marker.touch)
        try:
            seen = world.gather((gethostname(), world.on_each(sees_marker)))
        finally:
            world.on_first(marker.unlink)
    except Failure as fault:
        return Finding(
            PROBLEM, "run folder", f"Cannot write to {folder} ({fault}). Choose another run_dir."
        )
    if blind := sorted({host for host, does in seen if not does}):
        text = f"{folder} is not shared with {', '.join(blind)}. Put run_dir on a shared disk."
        return Finding(PROBLEM, "run folder", text)
    return Finding(OK, "run folder", f"{folder} is writable, and all ranks see it")


def _bucket(config: Config, world: World) -> Finding:
    """After a restart, any node may be the first."""
    bucket, name = open_store(str(config.run_dir), config.data), f".doctor-{uuid.uuid4().hex}"

    def try_it() -> None:
        bucket.put(name, b"")
        bucket.list(deep=False)
        bucket.get(name)
        bucket.remove(name)

    try:
        world.on_each(try_it if world.local_rank == 0 else lambda: None)
    except Stopped:
        raise
    except Failure as fault:
        return Finding(PROBLEM, "run folder", str(fault))
    return Finding(OK, "run folder", f"all nodes can write, list, read and delete in {bucket}")


def _of_config(config: Config, world: World) -> Iterator[Finding]:
    sets = {
        "data.train": config.data.train,
        "eval.train": config.eval.train,
        "eval.test": config.eval.test,
    }
    topic, datasets = "", {}
    try:
        for topic, sources in sets.items():
            if sources:
                if topic == "data.train":
                    found = open_training_data(config, Origin(), None, world)
                else:
                    label_field = config.eval.label_field
                    search = Search(sources, config.data, whole_names=True, label_field=label_field)
                    found = open_dataset(search, world)
                datasets[topic] = found
                size = f"{counted(len(found), 'sample')} in {counted(len(found.shards), 'shard')}"
                yield Finding(OK, topic, size)
        if datasets.keys() - {"data.train"}:
            topic = "labels"
            needs, trained_on = Needs.of(config.method), datasets.get("data.train")
            open_sets(config, world, trained_on, has_text=needs.captions, has_head=needs.classes)
        topic = "one step"
        yield Finding(OK, topic, try_steps(config, datasets.get("data.train"), world))
    except Failure as fault:
        if isinstance(fault, Stopped) or not fault.shared:
            raise
        yield Finding(PROBLEM, topic, str(fault))
