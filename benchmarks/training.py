"""Whole training beside lightly and beside the bare model, each at its own best layout."""

from collections.abc import Callable
from functools import partial

import torch

from benchmarks import batch_norm, contenders, loss
from benchmarks.contenders import Layout, Work
from benchmarks.inputs import Inputs
from benchmarks.measure import Rates, interleave, ratio
from dist_ssl.distributed.hardware import has_native_bf16
from dist_ssl.processes.workers import usable_cores
from tests.rigs.jobs import on_ranks

CORES = usable_cores()
PRECISIONS = ["fp32", "bf16"] if has_native_bf16(torch.device("cpu")) else ["fp32"]
HALF = max(1, CORES // 2)
LAYOUTS = [Layout(CORES, 0), Layout(HALF, HALF), Layout(CORES, HALF)]


def _ours(inputs: Inputs, work: Work, precision: str, layout: Layout) -> float:
    return contenders.ours(work, precision, layout, inputs.new_folder())


def _at_its_best(
    name: str, run: Callable[[Layout], float], layouts: list[Layout]
) -> Callable[[], float]:
    best = max(layouts, key=run) if len(layouts) > 1 else layouts[0]
    print(f"{name} runs with {best}", flush=True)
    return partial(run, best)


def _race(inputs: Inputs, work: Work, *, bare: bool = False) -> Rates:
    field = {}
    for precision in PRECISIONS:
        entries = {
            "ours": (partial(_ours, inputs), [*LAYOUTS, Layout(1, 0, ranks=CORES)]),
            "lightly": (contenders.lightly, [*LAYOUTS, Layout(HALF, CORES)]),
            **({"bare": (contenders.bare, LAYOUTS[:1])} if bare else {}),
        }
        for name, (run, layouts) in entries.items():
            label = f"{name} {precision}"
            field[label] = _at_its_best(label, partial(run, work, precision), layouts)
    return interleave(field, inputs.repeats, "images/s")


def _beside_lightly(rates: Rates, target: float, target_with_bf16: float) -> None:
    ratio(rates, "ours fp32", "lightly fp32", target)
    if "ours bf16" in rates:
        ratio(rates, "ours bf16", "lightly fp32", target_with_bf16)
        ratio(rates, "ours bf16", "lightly bf16")


def _small(inputs: Inputs, backbone: str) -> Work:
    if backbone == "convnet":
        return Work(inputs.small, backbone, 32, 256, blur=0.0, warmup=10, steps=20)
    return Work(inputs.small, backbone, 32, 64, blur=0.0, warmup=4, steps=4)


def convnet_32(inputs: Inputs) -> None:
    _beside_lightly(_race(inputs, _small(inputs, "convnet")), 2, 2)


def convnet_224(inputs: Inputs) -> None:
    work = Work(inputs.photos, "convnet", 224, 32, blur=0.5, warmup=4, steps=8)
    _beside_lightly(_race(inputs, work), 1.2, 1.2)


def resnet18(inputs: Inputs) -> None:
    rates = _race(inputs, _small(inputs, "resnet18_cifar"), bare=True)
    _beside_lightly(rates, 1.1, 2)
    for precision in PRECISIONS:
        ratio(rates, f"ours {precision}", f"bare {precision}", 0.95)


def two_ranks(inputs: Inputs) -> None:
    """Each rank has one core and the same share, as when a job is given more GPUs."""
    for backbone in ("convnet", "resnet18_cifar"):
        work = _small(inputs, backbone)
        doubled = Work(**{**vars(work), "batch": 2 * work.batch})
        field = {
            "1 rank": partial(_ours, inputs, work, PRECISIONS[-1], Layout(1, 0, 1, True)),
            "2 ranks, same share": partial(
                _ours, inputs, doubled, PRECISIONS[-1], Layout(1, 0, 2, True)
            ),
            "2 ranks, same batch": partial(
                _ours, inputs, work, PRECISIONS[-1], Layout(1, 0, 2, True)
            ),
        }
        rates = interleave(field, inputs.repeats, f"images/s, {backbone}, {PRECISIONS[-1]}")
        for name in list(field)[1:]:
            ratio(rates, name, "1 rank", 1.8)


def on_gpu(inputs: Inputs) -> None:
    """With no search for layouts and two rounds, to fit into minutes."""
    assert torch.cuda.is_available(), "this benchmark needs a GPU"
    print(torch.cuda.get_device_name())
    layout = Layout(1, min(16, max(1, CORES - 1)))
    for work in (
        Work(inputs.photos, "resnet50", 224, 128, blur=0.5, warmup=40, steps=40),
        Work(inputs.small, "resnet18_cifar", 32, 512, blur=0.0, warmup=40, steps=80),
    ):
        field = {
            "ours bf16": partial(_ours, inputs, work, "bf16", layout),
            "bare bf16": partial(contenders.bare, work, "bf16", layout),
            **{
                f"lightly {it}": partial(contenders.lightly, work, it, layout)
                for it in ("fp32", "bf16")
            },
        }
        rates = interleave(field, min(2, inputs.repeats), f"images/s, {work.backbone}")
        ratio(rates, "ours bf16", "lightly fp32", 2)
        ratio(rates, "ours bf16", "lightly bf16")
        ratio(rates, "ours bf16", "bare bf16", 0.9)
    print(*on_ranks(1, loss.on_gpu))
    batch_norm.run(inputs)
