"""kNN before and after adapting: python -m benchmarks.adapting CIFAR TRIAL... [KEY=VALUE...]

CIFAR holds CIFAR-10 as train/CLASS and test/CLASS. A trial is MODEL:DATA. It trains on 3,000
images without their labels; the same images, with labels, are the bank. The models are downloaded.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import dist_ssl
from dist_ssl import demo
from dist_ssl.reporting.verdict import verdict

MODELS = {
    "dinov2-s": ("vit_small_patch14_dinov2.lvd142m", 56),
    "vit-ti": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 64),
    "resnet18": ("resnet18.a1_in1k", 64),
    "resnet50": ("resnet50.a1_in1k", 64),
}
# For training and for scoring: the split, and which images of each class. Tune on `validation`.
DATA = {
    "validation": (("train", slice(300, 600)), ("train", slice(600, 800))),
    "cifar": (("train", slice(300)), ("test", slice(200))),
    "fashion": (("train", slice(300)), ("test", slice(None))),
}


def link_cifar(source: Path, chosen: slice, out: Path) -> None:
    for folder in source.absolute().iterdir():
        (out / folder.name).mkdir(parents=True)
        for image in sorted(folder.iterdir())[chosen]:
            (out / folder.name / image.name).symlink_to(image)


def write_fashion(split: str, chosen: slice, out: Path) -> None:
    sample = np.load(Path(demo.__file__).with_name("fashion-mnist.npz"))
    images, labels = sample[f"{split}_images"], sample[f"{split}_labels"]
    for label in np.unique(labels):
        (out / str(label)).mkdir(parents=True)
        for number, pixels in enumerate(images[labels == label][chosen]):
            Image.fromarray(pixels).save(out / str(label) / f"{number:04d}.png")


def trial(name: str, preset: str, cifar: Path, settings: list[str], scratch: Path) -> str:
    model, data = name.split(":")
    backbone, size = MODELS[model]
    bank, scored = scratch / "bank", scratch / "scored"
    for (split, chosen), out in zip(DATA[data], (bank, scored), strict=True):
        if data == "fashion":
            write_fashion(split, chosen, out)
        else:
            link_cifar(cifar / split, chosen, out)
    run = dist_ssl.train(
        preset,
        [
            f"model.backbone=timm/{backbone}",
            f"views.size={size}",
            # None of these changes what is learnt.
            f"run_dir={scratch / 'run'}",
            f"data.train={bank}",
            f"eval.train={bank}",
            f"eval.test={scored}",
            "eval.k=20",
            "eval.every_epochs=1000",
            "data.workers=0",
            "checkpoint.milestones=0",
            "log.pictures=false",
            "wandb.mode=disabled",
            *settings,
        ],
    )
    return verdict(run.path, run.metrics)


def main() -> None:
    trials = [f"{model}:{data}" for model in MODELS for data in DATA]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adapting", description=__doc__)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("words", nargs="+", help=f"settings, and any of: {', '.join(trials)}")
    parser.add_argument("--preset", default="adapt")
    options = parser.parse_args()
    settings = [it for it in options.words if "=" in it]
    names = [it for it in options.words if "=" not in it]
    if not names or set(names) - set(trials):
        parser.error(f"name trials from: {', '.join(trials)}")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            result = trial(name, options.preset, options.cifar, settings, Path(scratch))
        print(name, *settings, result, flush=True)


if __name__ == "__main__":
    main()
