"""Distillation beside lightly-train's, and the memory that patch tokens take."""

import ctypes
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import harmonic_mean

import safetensors.torch
import torch
from torch.utils.data import DataLoader

import dist_ssl
from benchmarks import distilling_peer as peer
from benchmarks.contenders import Layout, run_in
from benchmarks.distilling_peer import BATCH, SIZE, STUDENT, WARMUP_STEPS
from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, interleave, ratio, seconds, verdict
from benchmarks.training import CORES, PRECISION
from dist_ssl.config.schema import Train
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.evaluation.trained.opening import Preprocess
from dist_ssl.models.backbones import BackboneSpec, build_backbone
from tests.rigs.files import write_shards
from tests.rigs.jobs import column, on_ranks
from tests.rigs.runs import METHODS, TINY
from tests.rigs.steps import bare_step, random_batch

_LAYOUTS = [Layout(1, CORES, 0), Layout(CORES, 1, 0)]
_TRAINED_ON, _HELD_OUT, _NEIGHBOURS = 500, 200, 20  # the first two, of each class
_TIMED_STEPS, _PEERS_SECONDS = 6, 600
# As a multiple of the peer's. With the teacher's pass, these stay well under half its time.
_OUR_STEPS = 0.6


def _classes(inputs: Inputs, part: slice) -> Path:
    """A folder with that part of each class."""
    assert inputs.cifar_folder, "this benchmark needs --cifar"
    folder = inputs.new_folder()
    for name, files in groupby(inputs.small_files, lambda it: it.parent.name):
        (folder / name).mkdir()
        for file in list(files)[part]:
            (folder / name / file.name).symlink_to(file.absolute())
    return folder


def _ours(
    images: Path, out: Path, layout: Layout, steps: int, form: str, optimizer: dict | None = None
) -> Path:
    settings = {
        "run_dir": out,
        "data.train": images,
        "data.workers": layout.workers,
        "model.backbone": STUDENT,
        "views.size": SIZE,
        "views.min_scale": peer.LEAST_CROP,
        "method.teacher": f"timm/{peer.TEACHER}",
        "method.teacher_size": SIZE,
        "method.teacher_pass": form,
        "train.batch_size": BATCH,
        "train.precision": PRECISION,
        "train.steps": steps,
        "log.every_steps": WARMUP_STEPS,
        "wandb.mode": "disabled",
        "eval.every_epochs": 0,
        "checkpoint.milestones": 0,
    }
    run_in(layout, "distill", settings | (optimizer or {}))
    return out


def _theirs(images: Path, out: Path, layout: Layout, steps: int) -> peer.Timing:
    return on_ranks(layout.ranks, peer.distil, images, out, layout, steps)[0]


def _layout(inputs: Inputs, name: str, rate: partial) -> Layout:
    if name in inputs.layouts:
        return Layout.parse(inputs.layouts[name])
    rates = {layout: rate(layout) for layout in _LAYOUTS}
    print(f"({name}: {', '.join(f'{rate:,.1f} at {layout}' for layout, rate in rates.items())})")
    return max(rates, key=rates.get)


def _our_rate(inputs: Inputs, images: Path, layout: Layout) -> float:
    steps, as_the_peer = WARMUP_STEPS + _TIMED_STEPS, {"optim.name": "adamw", "optim.lr": peer.RATE}
    out = _ours(images, inputs.new_folder(), layout, steps, "each_view", as_the_peer)
    return harmonic_mean(column(out, "images_per_s")[-_TIMED_STEPS // WARMUP_STEPS :])


def _their_rate(inputs: Inputs, images: Path, layout: Layout) -> float:
    return _theirs(images, inputs.new_folder(), layout, WARMUP_STEPS + _TIMED_STEPS).images_per_s


def _contenders(inputs: Inputs) -> tuple[Path, dict[str, partial], dict[str, Layout]]:
    images = _classes(inputs, slice(_TRAINED_ON))
    rates = {"ours": _our_rate, "lightly-train": _their_rate}
    runs = {name: partial(rate, inputs, images) for name, rate in rates.items()}
    return images, runs, {name: _layout(inputs, name, run) for name, run in runs.items()}


def speed(inputs: Inputs) -> None:
    _, runs, layouts = _contenders(inputs)
    field = {name: partial(run, layouts[name]) for name, run in runs.items()}
    ratio(interleave(field, inputs.repeats, "images/s"), "ours", "lightly-train", 1.2)


def knn(world: World, weights: Path, bank: Path, held_out: Path) -> float:
    """Both sides' students are scored by this."""
    torch.set_num_threads(CORES)
    spec, hardware = BackboneSpec(STUDENT, SIZE), Hardware(Train(), world.device)
    student, preprocess = build_backbone(spec).eval(), Preprocess(spec, "crop")
    student.load_state_dict(safetensors.torch.load_file(weights))
    student.to(memory_format=torch.channels_last)

    def features(folder: Path) -> Labelled:
        paths, names = sorted(folder.glob("*/*")), sorted(entry.name for entry in folder.iterdir())
        batches = DataLoader(
            paths, BATCH, collate_fn=lambda it: torch.stack([*map(preprocess, it)])
        )
        with torch.no_grad(), hardware.tuned(), hardware.autocast():
            rows = torch.cat([student(batch) for batch in batches]).float()
        return Labelled(
            rows, torch.tensor([names.index(path.parent.name) for path in paths]), len(paths)
        )

    classes = len(list(bank.iterdir()))
    return knn_accuracy(features(bank), features(held_out), classes, _NEIGHBOURS, world)


def accuracy(inputs: Inputs) -> None:
    """Our time is that of the whole command. The peer's is that of its steps alone."""
    images, runs, layouts = _contenders(inputs)
    held_out = _classes(inputs, slice(-_HELD_OUT, None))
    theirs, ours = inputs.new_folder(), inputs.new_folder()
    steps = round(_PEERS_SECONDS * runs["lightly-train"](layouts["lightly-train"]) / BATCH)
    their_time = _theirs(images, theirs, layouts["lightly-train"], steps).seconds
    our_time = seconds(
        partial(_ours, images, ours, layouts["ours"], round(steps * _OUR_STEPS), "once")
    )
    their_knn, our_knn = (
        on_ranks(1, knn, weights, images, held_out)[0]
        for weights in (theirs / "student.safetensors", ours / "backbone.safetensors")
    )
    print(f"lightly-train: kNN {their_knn:.1f} after {steps} steps, in {their_time:.0f} s")
    print(f"ours: kNN {our_knn:.1f} in {our_time:.0f} s, the teacher's pass included")
    is_met = our_knn >= their_knn and our_time <= their_time / 2
    print(f"=> {our_time / their_time:.2f} of its time; target 0.5: {verdict(is_met)}")


def _memory_of_a_step(world: World, *settings: str) -> float:
    step = bare_step(world, *settings)
    batch = random_batch(step)
    step(batch)
    ctypes.CDLL(None).malloc_trim(0)
    return added_memory_mb(partial(step, batch))


def memory(inputs: Inputs) -> None:
    """A ViT that is little but its 256 patches, with heads that make those wide."""
    vit = {"model.backbone": "timm/test_vit", "model.args": {"depth": 1, "patch_size": 4}}
    vit |= {"views.size": 64, "run_dir": inputs.new_folder(), "eval.every_epochs": 0}
    data = write_shards(inputs.new_folder(), [14])
    teacher = dist_ssl.train(TINY, vit | {"data.train": data, "train.steps": 1}).path
    student = ["model.backbone=timm/test_vit", "model.args={depth: 1, patch_size: 4}"]
    methods = {
        "dinov2": [*METHODS["dinov2"], "method.out_dim=1024", "views.small_crops=0"],
        "distill": [
            *METHODS["distill-each-view"],
            *(f"method.teacher={teacher}", "method.teacher_size=64", "method.hidden_dim=1024"),
        ],
    }
    for name, method in methods.items():
        for batch, chunk in ((64, 16), (256, 16), (256, 64)):
            sizes = ["views.size=64", f"train.batch_size={batch}", f"train.chunk_size={chunk}"]
            (added,) = on_ranks(1, _memory_of_a_step, *method, *student, *sizes)
            print(f"{name}, batch {batch} in chunks of {chunk}: a step adds {added:.0f} MB")
