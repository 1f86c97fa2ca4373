"""The charts of a run, the same in the report and on the W&B dashboard."""

from typing import NamedTuple


class Chart(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    hint: str


SECTIONS = {
    "Learning": (
        Chart(
            "Loss against its levels",
            ("loss", "loss_best", "loss_worst"),
            "A low loss alone does not mean good features.",
        ),
        Chart("kNN accuracy (%)", ("knn_top1",), "On held-out labels. Compare runs by this."),
        Chart("Learning rate", ("lr",), ""),
        Chart("Gradient norm", ("grad_norm",), "Before clipping."),
    ),
    "Health": (
        Chart("Effective rank", ("effective_rank",), "How many directions the features use."),
        Chart("Spread of the projections", ("spread",), "1 is evenly spread, 0 is collapsed."),
        Chart(
            "Similarity",
            ("other_similarity", "partner_similarity"),
            "Other images should stay far apart, and an image's own views close.",
        ),
        Chart(
            "Partner ranks first (%)",
            ("partner_top1",),
            "Near 100 early on: the views are too easy.",
        ),
    ),
    "Speed": (
        Chart("Images per second", ("images_per_s",), "Source images, over all ranks."),
        Chart("Share of time waiting for data", ("data_wait",), "On the rank that waits most."),
        Chart("Device memory (GB)", ("device_memory_gb",), "Peak, on the fullest GPU."),
    ),
}
_LOSS = Chart("Loss", ("loss",), "Comparable only under the same method, views and batch.")
# Those of one metric, so that each run can have a line.
ACROSS_RUNS = {
    name: (*(it for it in charts if len(it.metrics) == 1), *[_LOSS] * (name == "Learning"))
    for name, charts in SECTIONS.items()
}
