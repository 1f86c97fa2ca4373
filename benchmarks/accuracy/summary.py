"""The finished runs of a race, as lines and as a plot."""

from pathlib import Path
from statistics import mean
from typing import NamedTuple

COLOURS = {"fast": "#d55e00", "plain": "#0072b2", "lightly": "#666666"}
LABELS = {
    "fast": "cifar10/fast",
    "plain": "cifar10/quick, 10 epochs",
    "lightly": "lightly, 10 epochs",
}


class Scored(NamedTuple):
    seconds: float
    # Seconds since the start, and kNN. The last is that of the final weights.
    points: list[tuple[float, float]]

    @property
    def knn(self) -> float:
        return self.points[-1][1]


def print_race(runs: dict[str, list[Scored]]) -> None:
    """`runs` has each recipe's seeds."""
    seconds = {name: mean(seed.seconds for seed in seeds) for name, seeds in runs.items()}
    knn = {name: mean(seed.knn for seed in seeds) for name, seeds in runs.items()}
    for name, seeds in runs.items():
        each = ", ".join(f"{seed.knn:.1f} in {seed.seconds:.0f} s" for seed in seeds)
        print(f"{name}: kNN {knn[name]:.2f} in {seconds[name]:.1f} s ({each})")
    for name in (run for run in runs if run.startswith("fast")):
        for other in (run for run in runs if not run.startswith("fast")):
            share, gain = seconds[name] / seconds[other], knn[name] - knn[other]
            print(f"=> {name} takes {share:.1%} of the time of {other}, and scores {gain:+.2f}")


def plot_race(runs: dict[str, list[Scored]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.4, 3.4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for name, seeds in runs.items():
        colour = COLOURS[name]
        axes.plot(*zip(*seeds[0].points, strict=True), ".-", color=colour, label=LABELS[name])
        ends = [seed.seconds for seed in seeds], [seed.knn for seed in seeds]
        axes.plot(*ends, "o", color=colour, fillstyle="none")
    axes.set(xlabel="Wall time since the command began (s)", ylabel="kNN accuracy (%)", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(file)
