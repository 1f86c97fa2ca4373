import argparse
import json
from pathlib import Path

import torch

from benchmarks.accuracy.races import ON_A_CPU, RACES
from benchmarks.accuracy.scoring import decoded, knn_of
from benchmarks.accuracy.summary import Scored, plot_race, print_race
from benchmarks.accuracy.timing import TIMES, time_run
from benchmarks.contenders import Layout, named_layout
from benchmarks.subsets import prepared
from dist_ssl.config.loading import load_config
from dist_ssl.distributed.processes.workers import usable_cores

SPLITS, PEER, PLOTTED = ("train", "test"), "lightly", "convnet"
WITH_CURVES = (PLOTTED, "full")
# The quickest for each on two cores.
LAYOUTS = {"plain": "2x1+0", "fast": "1x2+0", PEER: "1x1+2"}
# Seed by seed, so that a machine's drift hits the recipes alike. The peer is slow, and runs once.
RUNS = [
    f"{race}/{name}/{seed}"
    for race, (_, recipes) in RACES.items()
    for seed in range(3)
    for name in recipes
    if name != PEER or seed == 0
]


def scored(folder: Path, data: Path, *, whole_curve: bool) -> Scored:
    run, kept = json.loads((folder / TIMES).read_text()), folder / "points.json"
    if not kept.exists():
        config, saved = load_config(run["recipe"][0], run["recipe"][1:]), [*run["saved"].items()]
        sets = [decoded(data / "images" / split, data / f"{split}.npz") for split in SPLITS]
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
                scored(file.parent, results / data, whole_curve=race in WITH_CURVES and not number)
                for number, file in enumerate(finished)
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
    parser.add_argument(
        "--layout",
        type=named_layout,
        action="append",
        default=[],
        metavar="RECIPE=RANKSxTHREADS+WORKERS",
    )
    options = parser.parse_intermixed_args()
    results, parts = options.results.absolute(), options.parts or [*ON_A_CPU, "report"]
    if unknown := set(parts) - {*RACES, *RUNS, "report"}:
        parser.error(f"no such part: {', '.join(unknown)}. The runs are {', '.join(RUNS)}")
    for run in (run for part in parts for run in RUNS if part in (run, run.partition("/")[0])):
        race, name, seed = run.split("/")
        if not (results / run / TIMES).exists():
            print(f"Timing {run}", flush=True)
            time_run(
                results / run,
                [*RACES[race].recipes[name].split(), f"seed={seed}"],
                prepared(RACES[race].data, options.cifar, results),
                Layout.parse((LAYOUTS | dict(options.layout))[name.partition("-")[0]]),
                in_lightly=name == PEER,
            )
    if "report" in parts:
        report(results)


if __name__ == "__main__":
    main()
