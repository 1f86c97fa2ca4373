"""Whole training beside the peers and the bare model, each at its own best layout."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from benchmarks import batch_norm, contenders, loss
from benchmarks.contenders import Layout, Work
from benchmarks.inputs import Inputs
from benchmarks.measure import Rates, interleave, ratio
from benchmarks.peers import PEERS, is_installed, peer_server
from dist_ssl.distributed.hardware import has_native_bf16
from dist_ssl.distributed.processes.workers import usable_cores
from tests.rigs.jobs import on_ranks

CORES = usable_cores()
HALF = max(1, CORES // 2)
LAYOUTS = [Layout(1, CORES, 0), Layout(1, CORES, HALF), Layout(1, HALF, HALF), Layout(CORES, 1, 0)]
# What `train.precision=auto` gives on this CPU.
PRECISION = "bf16" if has_native_bf16(torch.device("cpu")) else "fp32"


def _work(
    inputs: Inputs,
    files: list[Path],
    backbone: str,
    size: int,
    batch: int,
    *,
    warmup: int,
    steps: int,
    precision: str = PRECISION,
) -> Work:
    """With images to spare, so that no contender pays for the end of an epoch."""
    images = inputs.packed(files, batch * (2 * warmup + steps))
    return Work(images, backbone, size, batch, 0.5 * (size > 32), precision, warmup, steps)


def _ours(inputs: Inputs, work: Work, layout: Layout) -> float:
    return contenders.ours(work, layout, inputs.new_folder())


def _best_layout(
    name: str, run: Callable[[Work, Layout], float], work: Work, layouts: list[Layout]
) -> Layout:
    if len(layouts) == 1:
        return layouts[0]
    probe = replace(work, warmup=2, steps=4)
    rates = {layout: run(probe, layout) for layout in layouts}
    print(f"({name}: {', '.join(f'{rate:,.0f} at {layout}' for layout, rate in rates.items())})")
    return max(rates, key=rates.get)


def _race(inputs: Inputs, work: Work, layouts: list[Layout], rounds: int) -> Rates:
    print(f"{work.backbone}, {work.size} px, batch {work.batch}, {work.precision}", flush=True)
    with peer_server() as peer:
        runs = {"ours": partial(_ours, inputs)}
        for name in PEERS:
            if is_installed(name):
                runs[name] = partial(peer, name)
            else:
                print(f"The peer {name} is absent: the bench extra installs it.")
        runs["bare"] = partial(peer, "bare")
        field = {}
        for name, run in runs.items():
            choices = [
                replace(layout, workers=0) if name == "bare" else layout for layout in layouts
            ]
            if name in inputs.layouts:
                choices = [Layout.parse(inputs.layouts[name])]
            best = _best_layout(name, run, work, list(dict.fromkeys(choices)))
            print(f"{name} runs with {best} (ranks x threads + workers)", flush=True)
            field[name] = partial(run, work, best)
        return interleave(field, rounds, "images/s")


def _report(
    rates: Rates, target: float, against: str | None = None, target_of_bare: float | None = None
) -> None:
    """The target is held `against` that peer, or else the quicker one."""
    peers = [name for name in PEERS if name in rates]
    against = against or max(peers, key=lambda name: median(rates[name]), default=None)
    for name in peers:
        ratio(rates, "ours", name, target if name == against else None)
    ratio(rates, "ours", "bare", target_of_bare)


def resnet18_32(inputs: Inputs) -> None:
    work = _work(inputs, inputs.small_files, "resnet18", 32, 256, warmup=4, steps=16)
    _report(_race(inputs, work, LAYOUTS, inputs.repeats), 1.5, "lightly-train")


def resnet18_224(inputs: Inputs) -> None:
    work = _work(inputs, inputs.photo_files, "resnet18", 224, 16, warmup=3, steps=12)
    _report(_race(inputs, work, LAYOUTS, inputs.repeats), 1.2, "lightly-train")


def two_ranks(inputs: Inputs) -> None:
    """Each rank has one core. The same share is what a job has when it is given more GPUs."""
    one, two = (Layout(ranks, 1, 0, pinned=True) for ranks in (1, 2))
    for backbone, batch, warmup, steps, target in (
        ("resnet18_cifar", 64, 2, 6, 1.8),
        ("convnet", 256, 10, 40, 1.7),
    ):
        doubled = _work(
            inputs, inputs.small_files, backbone, 32, 2 * batch, warmup=warmup, steps=steps
        )
        work = replace(doubled, batch=batch)
        field = {
            "1 rank": partial(_ours, inputs, work, one),
            "2 ranks, same batch": partial(_ours, inputs, work, two),
            "2 ranks, same share": partial(_ours, inputs, doubled, two),
        }
        rates = interleave(field, inputs.repeats, f"images/s, {backbone}, {batch}, {PRECISION}")
        ratio(rates, "2 ranks, same batch", "1 rank", target)
        ratio(rates, "2 ranks, same share", "1 rank")


def on_gpu(inputs: Inputs) -> None:
    """With no search for layouts and two rounds, to fit into minutes."""
    assert torch.cuda.is_available(), "this benchmark needs a GPU"
    print(torch.cuda.get_device_name())
    layout = Layout(1, 1, min(16, max(1, CORES - 1)))
    work = _work(
        inputs, inputs.photo_files, "resnet50", 224, 128, warmup=40, steps=80, precision="bf16"
    )
    for backbone, of_peer, of_bare in (
        ("resnet50", 2.4, 0.95),
        ("timm/vit_small_patch16_224", 3, 0.9),
    ):
        own = replace(work, backbone=backbone, compiles=True, replays=True)
        rates = _race(inputs, own, [layout], min(2, inputs.repeats))
        _report(rates, of_peer, target_of_bare=of_bare)
    print(*on_ranks(1, loss.on_gpu))
    batch_norm.run(inputs)
