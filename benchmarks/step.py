"""What a step costs the host: launches, CPU time for each photo, compiling, and idle GPU time."""

import json
import resource
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import contenders
from benchmarks.contenders import Layout, Work
from benchmarks.inputs import Inputs
from benchmarks.measure import spread, verdict
from dist_ssl.config.loading import load_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.processes.workers import usable_cores
from dist_ssl.distributed.world import World
from dist_ssl.job.feed import open_feed
from dist_ssl.job.origin import Origin
from dist_ssl.job.setup import set_up
from tests.rigs.jobs import on_ranks
from tests.rigs.steps import bare_step, python_launches, random_batch, trained

_TRACED_STEPS = 3


def _launches(world: World, preset: str) -> tuple[int, int]:
    settings = ["train.batch_size=4", "train.replay=true", "views.start_size=null"]
    step = bare_step(world, *settings, "train.compile=false", config=preset)
    ordinary = python_launches(step)
    trained(step, 3)
    return ordinary, python_launches(step)


def launches(inputs: Inputs) -> None:
    for preset in ("imagenet/simclr", "imagenet/fast", "imagenet/dino"):
        ((ordinary, replayed),) = on_ranks(1, _launches, preset)
        outcome = f"target under 30: {verdict(replayed < 30)}"
        print(f"{preset}: {ordinary:,} operations as it is, {replayed} replayed; {outcome}")


def _host_time(world: World, shards: Path, chunk_size: int, rounds: int) -> list[list[float]]:
    """Microseconds for each photo: in all, and of those for the copy that a GPU makes itself."""
    batch_size, steps = 64, 8
    settings = [f"data.train={shards}", "data.workers=1", "model.backbone=convnet"]
    settings += [f"train.batch_size={batch_size}", f"train.chunk_size={chunk_size}"]
    config = load_config("imagenet/simclr", [*settings, "train.replay=false"])
    dataset = open_dataset(Search(config.data.train, config.data), world)
    order, step, *_ = set_up(config, dataset, Origin(), Hardware(config.train, world.device), world)
    times = []
    with open_feed(dataset, order, step, world) as feed:
        for _ in range(1 + rounds):
            started, copying = time.process_time(), 0.0
            for _ in range(steps):
                step.inputs.stage(feed.next(), 0)
                before = time.thread_time()
                for number in range(step.chunks.count):
                    step.inputs.stage_chunk(number)
                copying += time.thread_time() - before
            seconds = time.process_time() - started, copying
            times.append([1e6 * taken / (steps * batch_size) for taken in seconds])
    return times[1:]


def host_time(inputs: Inputs) -> None:
    shards = inputs.packed(inputs.photo_files, 1024).shards
    for chunk_size in (64, 16):
        (times,) = on_ranks(1, _host_time, shards, chunk_size, inputs.repeats)
        own = [total - copying for total, copying in times]
        print(
            f"chunks of {chunk_size}: {spread(own)} µs of the rank for each photo; target 40: "
            f"{verdict(max(own) <= 40)}. With the copy to the device, which a CPU makes itself: "
            f"{spread([total for total, _ in times])} µs"
        )


def _cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def _first_steps_excess(world: World, *, by_block: bool, has_blocks: bool = True) -> float:
    step = bare_step(world, "train.batch_size=4", "train.compile=true", config="imagenet/dino")
    for backbone in step.state.network.adapted:
        backbone.compiles_blocks = by_block
        backbone._blocks = backbone._blocks if has_blocks else []
    marks = [_cpu_seconds()]
    for _ in range(2):
        step(random_batch(step)).loss.item()
        marks.append(_cpu_seconds())
    return (marks[1] - marks[0]) - (marks[2] - marks[1])


def _compile_times(world: World, by_block: bool) -> tuple[float, float]:
    """Told of no blocks, a step compiles only its views, heads and loss. Then the ViT is new."""
    rest = _first_steps_excess(world, by_block=True, has_blocks=False)
    return rest, _first_steps_excess(world, by_block=by_block)


def compile_time(inputs: Inputs) -> None:
    """CPU seconds, the C++ compiler's too, that the first step takes more than the second."""
    times = []
    for name, by_block in (("block by block", True), ("whole", False)):
        # Inductor keeps precompiled headers in the temporary folder, whatever its cache's place.
        cold = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), inputs.new_folder())
        cold["TORCHINDUCTOR_COMPILE_THREADS"] = 1
        ((rest, vit),) = on_ranks(1, _compile_times, by_block, env=cold)
        print(
            f"{name}: {vit:.0f} s for the ViT, {rest:.0f} s for views, heads and loss", flush=True
        )
        times.append((vit, vit + rest))
    for part, ours, before in zip(("the ViT", "the whole step"), *times, strict=True):
        print(f"=> {part}: {ours / before:.2f}; target a third: {verdict(3 * ours <= before)}")


def _step_and_kernel_ms(inputs: Inputs, work: Work, layout: Layout) -> tuple[float, float]:
    """From the real command, with a profile of three steps before those that are timed."""
    run_dir, traced = inputs.new_folder(), work.warmup - 2 * _TRACED_STEPS
    rate = contenders.ours(work, layout, run_dir, {"log.profile_at_step": traced})
    (trace,) = run_dir.glob("profile/*.json")
    events = json.loads(trace.read_text())["traceEvents"]
    microseconds = sum(event["dur"] for event in events if event.get("cat") == "kernel")
    return 1000 * work.batch / rate, microseconds / 1000 / _TRACED_STEPS


def gpu_idle(inputs: Inputs) -> None:
    assert torch.cuda.is_available(), "this benchmark needs a GPU"
    layout = Layout(1, 1, min(16, max(1, usable_cores() - 1)))
    for files, backbone, size, batch, target in (
        (inputs.photo_files, "resnet50", 224, 64, 1.1),
        (inputs.small_files, "resnet18_cifar", 32, 128, 1.3),
    ):
        images = inputs.packed(files, batch * 160)
        work = Work(images, backbone, size, batch, 0.5 * (size > 32), "bf16", 40, 80)
        work = replace(work, compiles=True, replays=True)
        step, kernels = _step_and_kernel_ms(inputs, work, layout)
        print(
            f"{backbone}, {batch} images: {step:.1f} ms a step, {step / kernels:.2f} times its "
            f"kernels; target {target}: {verdict(step <= target * kernels)}",
            flush=True,
        )
