"""The patch probe: its score, time and memory, and what `adapt` does to patch features."""

from pathlib import Path

import torch

import dist_ssl
from benchmarks.inputs import Inputs
from benchmarks.measure import added_memory_mb, interleave, ratio, seconds, verdict
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import TINY

_MODEL = "timm/vit_small_patch14_dinov2.lvd142m"
_LEAST_MIOU = 49


def _sets(folder: Path | None) -> dict[str, Path]:
    if folder is None:
        raise SystemExit("Give --masks, a folder whose train and test hold images and masks.")
    return {"eval.train": folder / "train", "eval.test": folder / "test"}


@torch.no_grad()
def _features_alone(images: list[Path]) -> None:
    vit, preprocess = dist_ssl.load_backbone(_MODEL, {"eval.fit": "stretch"})
    for first in range(0, len(images), 32):
        vit.forward_features(torch.stack(list(map(preprocess, images[first : first + 32]))))


def probe(inputs: Inputs) -> None:
    """`eval` as a whole, against a bare loop that only computes the same patch features."""
    sets, scores = _sets(inputs.masks_folder), {}
    images = [path for folder in sets.values() for path in sorted(folder.glob("images/*"))]
    dist_ssl.load_backbone(_MODEL)  # So that neither pays for the imports or the download.
    contenders = {
        "probe": lambda: scores.update(dist_ssl.evaluate(_MODEL, sets)),
        "features alone": lambda: _features_alone(images),
    }
    rates = {
        name: lambda work=work: len(images) / seconds(work) for name, work in contenders.items()
    }
    ratio(interleave(rates, inputs.repeats, "images/s"), "probe", "features alone", 0.5)
    met = verdict(scores["miou"] >= _LEAST_MIOU)
    print(f"mIoU {scores['miou']:.2f} ± {scores['miou_error']:.1f}; target {_LEAST_MIOU}: {met}")


def adapt(inputs: Inputs) -> None:
    """The preset as it is, on the training frames without their masks."""
    sets = _sets(inputs.masks_folder)
    settings = {"run_dir": inputs.new_folder(), "data.train": sets["eval.train"]}
    settings |= {"model.backbone": _MODEL, "eval.every_epochs": 10**6, "wandb.mode": "disabled"}
    run = dist_ssl.train("adapt", settings | sets)
    before, after = (row["miou"] for row in run.metrics if "miou" in row)
    print(f"mIoU {before:.2f} to {after:.2f}; no lower: {verdict(after >= before)}", end="; ")
    print(f"2 higher: {verdict(after >= before + 2)}")


def _memory_of_eval(_: object, model: Path, sets: dict[str, Path]) -> float:
    return added_memory_mb(lambda: dist_ssl.evaluate(model, sets))


def memory(inputs: Inputs) -> None:
    """With DINOv2-S's grid and width, but no blocks to wait for. Both sets are repeated."""
    sets = _sets(inputs.masks_folder)
    vit = {"model.backbone": _MODEL, "model.args": {"depth": 0}, "views.size": 224}
    settings = {"run_dir": inputs.new_folder(), "data.train": sets["eval.train"], "train.steps": 1}
    model = dist_ssl.train(TINY, settings | vit).path
    for times in (1, 10, 30):
        copies = {key: inputs.new_folder() for key in sets}
        for key, folder in sets.items():
            for copy in range(times):
                (copies[key] / f"{copy}").symlink_to(folder.absolute())
        (added,) = on_ranks(1, _memory_of_eval, model, copies)
        print(f"{times} times the images: eval adds {added:,.0f} MB")
