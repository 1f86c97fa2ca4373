import argparse
import json
from pathlib import Path

import torch

from benchmarks.accuracy.races import RACES
from benchmarks.accuracy.scoring import decoded, knn_of
from benchmarks.accuracy.summary import Scored, plot_race, print_race
from benchmarks.accuracy.timing import TIMES, time_run
from benchmarks.contenders import Layout
from benchmarks.inputs import ImageSet
from dist_ssl.catalogue.pack import pack
from dist_ssl.config.loading import load_config
from dist_ssl.demo import write_sample
from dist_ssl.processes.workers import usable_cores

SPLITS, PEER, PLOTTED = ("train", "test"), "lightly", "convnet"
# Seed by seed, so that a machine's drift hits the recipes alike. The peer is slow, and runs once.
RUNS = [
    f"{race}/{name}/{seed}"
    for race, (_, recipes) in RACES.items()
    for seed in range(3)
    for name in recipes
    if name != PEER or seed == 0
]


def training_set(folder: Path, cifar: Path | None) -> ImageSet:
    """Fills `folder`, which is named after the data, with `images/SPLIT` and `shards`."""
    images = folder / "images"
    if not images.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if folder.name == "fashion-mnist":
            for split in SPLITS:
                write_sample(split, images / split)
        elif cifar:
            images.symlink_to(cifar.absolute())
        else:
            raise SystemExit("Give --cifar, the folder that holds CIFAR-10's train and test.")
    if not (folder / "shards/manifest.json").exists():
        pack(images / "train", folder / "shards", shard_size=1000, max_side=None)
    return ImageSet(images / "train", folder / "shards")


def scored(folder: Path, data: Path, *, whole_curve: bool) -> Scored:
    run, kept = json.loads((folder / TIMES).read_text()), folder / "points.json"
    if not kept.exists():
        config, saved = load_config(run["recipe"][0], run["recipe"][1:]), [*run["saved"].items()]
        sets = [decoded(data / "images" / it, data / f"{it}.npz") for it in SPLITS]
        points = [
            (seconds, knn_of(folder / weights, config, *sets))
            for weights, seconds in (saved if whole_curve else saved[-1:])
        ]
        kept.write_text(json.dumps(points))
    return Scored(run["seconds"], json.loads(kept.read_text()))


def report(results: Path) -> None:
    torch.set_num_threads(usable_cores())
    for race, (data, recipes) in RACES.items():
        runs = {
            name: [
                scored(it.parent, results / data, whole_curve=race == PLOTTED and not number)
                for number, it in enumerate(finished)
            ]
            for name in recipes
            if (finished := sorted(results.glob(f"{race}/{name}/*/{TIMES}")))
        }
        if runs:
            print(f"\n## {race} on {data}")
            print_race(runs)
        if runs and race == PLOTTED:
            plot_race(runs, results / "fast.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy")
    parser.add_argument("results", type=Path, help="keeps each finished run, which is not repeated")
    parser.add_argument("parts", nargs="*", help="any of RACE, RACE/RECIPE/SEED and report")
    parser.add_argument("--cifar", type=Path, help="holds train and test, in class folders")
    for option, default in (("--layout", "1x1+1"), ("--peer-layout", "1x1+2")):
        parser.add_argument(
            option, type=Layout.parse, default=default, help="RANKSxTHREADS+WORKERS"
        )
    options = parser.parse_intermixed_args()
    results, parts = options.results.absolute(), options.parts or [*RACES, "report"]
    if unknown := set(parts) - {*RACES, *RUNS, "report"}:
        parser.error(f"no such part: {', '.join(unknown)}. The runs are {', '.join(RUNS)}")
    for run in (it for part in parts for it in RUNS if part in (it, it.partition("/")[0])):
        race, name, seed = run.split("/")
        if not (results / run / TIMES).exists():
            print(f"Timing {run}", flush=True)
            time_run(
                results / run,
                [*RACES[race].recipes[name].split(), f"seed={seed}"],
                training_set(results / RACES[race].data, options.cifar),
                options.peer_layout if name == PEER else options.layout,
                in_lightly=name == PEER,
            )
    if "report" in parts:
        report(results)


if __name__ == "__main__":
    main()
