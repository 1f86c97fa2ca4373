"""The preset `finetune` against the probe of `eval`, and against lightly-train's fine-tuning."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import dist_ssl
from benchmarks import finetuning_peer as peer
from benchmarks.contenders import Layout, run_in
from benchmarks.inputs import Inputs
from benchmarks.measure import seconds, verdict
from benchmarks.subsets import prepared
from benchmarks.training import CORES, PRECISION
from benchmarks.trials import MODELS
from tests.rigs.jobs import on_ranks

# A model, a subset, and the points by which fine-tuning should end above the probe.
_PAIRS = (
    ("dinov2-s", "cifar-1000", 12),
    ("resnet18", "cifar-1000", 0),
    ("vit-ti", "cifar-1000", 0),
    ("resnet18", "fashion-1000", 0),
    ("resnet50", "fashion-1000", 0),
)
_PEERS_EPOCHS = 10


def _layout(inputs: Inputs, name: str = "ours") -> Layout:
    return Layout.parse(inputs.layouts.get(name, f"1x{CORES}+0"))


def _images(inputs: Inputs, subset: str) -> Path:
    cifar = inputs.cifar_folder and inputs.cifar_folder.parent
    return prepared(subset, cifar, inputs.scratch).images


def _finetune(run_dir: Path, data: Path, model: str, size: int, layout: Layout, **train) -> None:
    settings = {
        "run_dir": run_dir,
        "data.train": data / "train",
        "data.workers": layout.workers,
        "model.backbone": model,
        "views.size": size,
        "train.precision": PRECISION,
        "eval.every_epochs": 0,
        "checkpoint.milestones": 0,
        "wandb.mode": "disabled",
    }
    run_in(layout, "finetune", settings | {f"train.{key}": train[key] for key in train})


def _against_the_probe(
    inputs: Inputs, data: Path, model: str, size: int, keys: tuple[str, str], target: float
) -> None:
    """`keys` are those of the probe's score and of the head's."""
    test, run_dir = {"eval.test": data / "test"}, inputs.new_folder()
    probe = dist_ssl.evaluate(model, {"views.size": size, "eval.train": data / "train", **test})
    took = seconds(partial(_finetune, run_dir, data, model, size, _layout(inputs)))
    start, end = probe[keys[0]], dist_ssl.evaluate(run_dir, test)[keys[1]]
    print(
        f"{model} at {size} px: probe {start:.1f}, fine-tuned {end:.1f} in {took:.0f} s\n"
        f"=> {end - start:+.1f}; target {target:+}: {verdict(end - start >= target)}",
        flush=True,
    )


def _classify(name: str, subset: str, target: float, inputs: Inputs) -> None:
    (model, size), keys = MODELS[name], ("linear_top1", "head_top1")
    _against_the_probe(inputs, _images(inputs, subset), f"timm/{model}", size, keys, target)


def segment(inputs: Inputs) -> None:
    assert inputs.masks_folder, "this benchmark needs --masks"
    _against_the_probe(inputs, inputs.masks_folder, peer.MODEL, 224, ("miou", "head_miou"), 5)


def race(inputs: Inputs) -> None:
    """Our time is that of the whole command. The peer's is that of its steps alone.

    Each of our runs is a whole schedule, and one epoch longer than the one before.
    """
    images = _images(inputs, "cifar-1000")
    ours_in, theirs_in = _layout(inputs), _layout(inputs, "lightly-train")
    theirs = on_ranks(
        theirs_in.ranks, peer.finetune, images, inputs.new_folder(), theirs_in, _PEERS_EPOCHS
    )[0]
    print(f"lightly-train: {theirs.top1:.1f} in {theirs.seconds:.0f} s", flush=True)
    for epochs in range(1, _PEERS_EPOCHS + 1):
        run_dir = inputs.new_folder()
        took = seconds(
            partial(_finetune, run_dir, images, peer.MODEL, peer.SIZE, ours_in, epochs=epochs)
        )
        top1 = dist_ssl.evaluate(run_dir, {"eval.test": images / "test"})["head_top1"]
        print(f"ours, {epochs} epoch(s): {top1:.1f} in {took:.0f} s", flush=True)
        if top1 >= theirs.top1:
            break
    is_met = top1 >= theirs.top1 and took <= theirs.seconds / 2
    print(f"=> {took / theirs.seconds:.2f} of its time; target 0.5: {verdict(is_met)}")


BENCHMARKS: dict[str, Callable[[Inputs], None]] = {
    **{f"classify-{pair[0]}-{pair[1]}": partial(_classify, *pair) for pair in _PAIRS},
    "segment": segment,
    "finetune-race": race,
}
