"""The charts of a run, the same in the report and on the W&B dashboard."""

from typing import NamedTuple


class Chart(NamedTuple):
    title: str
    metrics: tuple[str, ...]
    hint: str


CAPTIONS = "Images and text"
SECTIONS = {
    CAPTIONS: (
        Chart("Mean recall at 1 (%)", ("mean_recall_r1",), "Of both ways. Compare runs by this."),
        Chart(
            "Recall from text (%)",
            ("text_to_image_r1", "text_to_image_r5"),
            "A caption's image is the nearest, or among the nearest five.",
        ),
        Chart(
            "Recall from images (%)",
            ("image_to_text_r1", "image_to_text_r5"),
            "One of an image's captions is the nearest, or among the nearest five.",
        ),
        Chart("Zero-shot accuracy (%)", ("zero_shot_top1",), "From the classes' names alone."),
        Chart("Scale of the logits", ("scale",), "Learnt. It rises as pairs are told apart."),
        Chart("Captions that are cut (%)", ("captions_cut",), "See method.context_length."),
    ),
    "Learning": (
        Chart(
            "Loss against its levels",
            ("loss", "loss_best", "loss_worst"),
            "A low loss alone does not mean good features.",
        ),
        Chart("Accuracy (%)", ("head_top1",), "Of the model's own head, on held-out labels."),
        Chart("mIoU (%)", ("head_miou",), "Of the model's own head, on held-out masks."),
        Chart("Training accuracy (%)", ("train_accuracy",), "On the views of one batch."),
        Chart("kNN accuracy (%)", ("knn_top1",), "On held-out labels. Compare runs by this."),
        Chart("Patch mIoU (%)", ("miou",), "Of a linear probe on patch features, on masks."),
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
# Those of one metric, so that each run can have a line.
ACROSS_RUNS = {
    name: tuple(chart for chart in charts if len(chart.metrics) == 1)
    for name, charts in SECTIONS.items()
}
ACROSS_RUNS["Learning"] += (
    Chart("Loss", ("loss",), "Comparable only under the same method, views and batch."),
)
