"""kNN before and after training, for each of some recipes. Nothing is timed.

A recipe is "SUBSET PRESET SETTING...", in quotes. @FILE gives one on each line.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import dist_ssl
from benchmarks.subsets import SUBSETS, prepared
from dist_ssl.runs.reporting.verdict import verdict

# Each stands for two settings.
MODELS = {
    "dinov2-s": ("vit_small_patch14_dinov2.lvd142m", 56),
    "vit-ti": ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", 64),
    "resnet18": ("resnet18.a1_in1k", 64),
    "resnet50": ("resnet50.a1_in1k", 64),
}


def _spelt_out(word: str) -> list[str]:
    if word not in MODELS:
        return [word]
    backbone, size = MODELS[word]
    return [f"model.backbone=timm/{backbone}", f"views.size={size}"]


def trial(recipe: str, home: Path) -> str:
    subset, preset, *words = recipe.split()
    shards = prepared(subset, None, home).shards
    with tempfile.TemporaryDirectory() as run_dir:
        # None of these changes what is learnt.
        common = {
            "run_dir": run_dir,
            "data.train": shards / "train",
            "data.workers": 0,
            "eval.train": shards / "train",
            "eval.test": shards / "test",
            "eval.k": SUBSETS[subset].neighbours,
            "eval.every_epochs": 10**6,
            "train.compile": False,
            "checkpoint.milestones": 0,
            "log.pictures": False,
            "wandb.mode": "disabled",
        }
        settings = [f"{key}={value}" for key, value in common.items()]
        settings += [setting for word in words for setting in _spelt_out(word)]
        try:
            run = dist_ssl.train(preset, settings)
        except (dist_ssl.Failure, RuntimeError) as fault:
            return f"{recipe}: {fault}"
        losses = [row["loss"] for row in run.metrics if "loss" in row]
        return (
            f"{recipe}: loss {losses[0]:.3f} to {losses[-1]:.3f}. {verdict(run.path, run.metrics)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.trials", description=__doc__, fromfile_prefix_chars="@"
    )
    parser.add_argument("recipes", nargs="+", help=f"subsets: {', '.join(SUBSETS)}")
    parser.add_argument("--cifar", type=Path, help="holds train and test, in class folders")
    parser.add_argument("--home", type=Path, default=Path("build/subsets"), help="keeps subsets")
    parser.add_argument("--jobs", type=int, default=1, help="trials at a time")
    options = parser.parse_args()
    subsets = {recipe.split()[0] for recipe in options.recipes}
    if unknown := subsets - set(SUBSETS):
        parser.error(f"no such subset: {', '.join(unknown)}")
    for name in subsets:
        prepared(name, options.cifar, options.home)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for done in as_completed(
            pool.submit(trial, recipe, options.home) for recipe in options.recipes
        ):
            print(done.result(), flush=True)


if __name__ == "__main__":
    main()
