"""Evaluation and pictures during training. They change no weight, buffer or random state."""

from pathlib import Path

import torch

from dist_ssl.catalogue.dataset import Dataset, skipped_locations
from dist_ssl.distributed.collectives import sum_over_ranks
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.knn import knn_accuracy
from dist_ssl.evaluation.labelled import extract_labelled, open_labelled_sets
from dist_ssl.loading.loader import Batch
from dist_ssl.loading.order import Order
from dist_ssl.monitoring.gallery import Gallery
from dist_ssl.monitoring.health import effective_rank, gram_matrix
from dist_ssl.reporting import pictures
from dist_ssl.reporting.reporter import Reporter
from dist_ssl.runs.metrics import Row
from dist_ssl.training.step import Step
from dist_ssl.views.colour import draw_parameters

_PAIRS = 12


class Evaluator:
    """Making one is a collective."""

    def __init__(self, step: Step, dataset: Dataset, order: Order, run_dir: Path) -> None:
        self.state, self.world = step.state, step.world
        self.config = config = step.state.config
        skipped = skipped_locations(dataset.shards, config.data.skip_shards)
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"skip_shards": skipped})}
        )
        backbone = self.state.network.evaluated
        self.extractor = Extractor(
            backbone, self.state.spec, config, self.world, step.hardware.dtype
        )
        self.sets = self.gallery = None
        if config.eval.every_epochs and (config.eval.train or config.eval.test):
            self.sets = open_labelled_sets(config, self.world)
        if config.eval.every_epochs and (
            config.log.pictures or (config.log.health and not self.sets)
        ):
            self.gallery = Gallery.open(run_dir, dataset, order, self.extractor)

    def row(self, reporter: Reporter | None) -> Row:
        """A collective. Only the first rank's row is whole."""
        row: Row = {"step": self.state.step}
        backbone = self.extractor.backbone
        was_training = backbone.training
        backbone.eval()
        try:
            if self.sets:
                bank, test, classes = extract_labelled(self.extractor, self.sets)
                row["knn_top1"] = knn_accuracy(
                    bank, test, len(classes), self.config.eval.k, self.world
                )
                gram = sum_over_ranks(gram_matrix(test.features).to(self.world.device))
                row["effective_rank"] = effective_rank(gram)
            if self.gallery:
                # Not to be stopped halfway: its thread would go on using the backbone.
                self.world.on_each(lambda: self._look_at_gallery(row, reporter), stop_after=None)
        finally:
            backbone.train(was_training)
        return row

    def _look_at_gallery(self, row: Row, reporter: Reporter | None) -> None:
        if not (reporter and self.gallery and len(self.gallery.pixels)):
            return
        features = self.gallery.features(self.extractor)
        if self.config.log.health and not self.sets:
            row["effective_rank"] = effective_rank(gram_matrix(features))
        if self.config.log.pictures:
            sheet = self.gallery.neighbours_sheet(features)
            reporter.picture("neighbours", f"neighbours-{row['step']:08d}.jpg", sheet, row["step"])


def pairs_sheet(step: Step, batch: Batch) -> bytes:
    """The two main views of the batch's first images, as the backbone gets them."""
    rows = []
    for view in range(2):
        seeds = batch.plan.seeds[:_PAIRS, view]
        parameters = torch.from_numpy(draw_parameters(step.state.config.views, view, seeds))
        pixels = batch.pixels[view][step.chunks.rows[view][:_PAIRS]]
        images = step.inputs.augment.colours(pixels, parameters.to(step.hardware.dtype))
        rows.append(list((255 * images).round().byte().permute(0, 2, 3, 1).numpy()))
    return pictures.sheet(rows)
