"""Scores, effective rank and neighbours during training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from dist_ssl.catalogue.dataset import Dataset, skipped_locations
from dist_ssl.config.schema import Config
from dist_ssl.console import say
from dist_ssl.distributed.collectives import sum_over_ranks
from dist_ssl.distributed.world import World
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.knn import knn_score
from dist_ssl.evaluation.labelled import open_labelled_sets
from dist_ssl.files import digest_of
from dist_ssl.monitoring.gallery import Gallery
from dist_ssl.monitoring.health import effective_rank, gram_matrix
from dist_ssl.runs.metrics import Row

# Takes a picture's kind, its file's name, and what draws it.
Painter = Callable[[str, str, Callable[[], bytes]], None]


def evaluation_config(config: Config, dataset: Dataset) -> Config:
    """Skipped shards of the training data must not match their namesakes in other sets."""
    skipped = skipped_locations(dataset.shards, config.data.skip_shards)
    return config.model_copy(
        update={"data": config.data.model_copy(update={"skip_shards": skipped})}
    )


class LabelledSets:
    """Making one is a collective. Sets that cannot be scored stop only a new run."""

    def __init__(self, config: Config, world: World, *, resumes: bool, as_released: bool) -> None:
        self.sets: list[Dataset] | None = None
        # Equal for two launches whose scores can be compared.
        self.identity = ""
        self._resumes = resumes
        if config.eval.every_epochs and (config.eval.train or config.eval.test):
            with self.given_up_if_unscorable():
                self.sets = open_labelled_sets(config, world, as_released=as_released)
                settings = [config.eval.k, config.eval.fit, config.eval.label_field]
                self.identity = digest_of([settings, [it.fingerprint() for it in self.sets]])

    @contextmanager
    def given_up_if_unscorable(self) -> Iterator[None]:
        try:
            yield
        except Unscorable as error:
            if not self._resumes:
                raise
            say(f"Warning: the run goes on with no scores. {error}")
            self.sets = None


class Evaluator:
    def __init__(
        self, extractor: Extractor, labelled: LabelledSets, gallery: Gallery | None
    ) -> None:
        self.extractor, self.labelled, self.gallery = extractor, labelled, gallery

    def row(self, step: int, paint: Painter) -> Row:
        """A collective. Only the first rank's row is whole."""
        row: Row = {"step": step}
        backbone, world = self.extractor.backbone, self.extractor.world
        was_training = backbone.training
        backbone.eval()
        try:
            if sets := self.labelled.sets:
                with self.labelled.given_up_if_unscorable():
                    score = knn_score(self.extractor, sets)
                    gram = sum_over_ranks(gram_matrix(score.test.features).to(world.device))
                    row |= {"knn_top1": score.top1, "knn_error": score.error}
                    row["effective_rank"] = effective_rank(gram)
            if gallery := self.gallery:
                world.on_each(partial(self._look_at, gallery, row, paint))
        finally:
            backbone.train(was_training)
        return row

    def _look_at(self, gallery: Gallery, row: Row, paint: Painter) -> None:
        if not len(gallery.pixels):
            return
        features = gallery.features(self.extractor)
        if self.extractor.config.log.health and "effective_rank" not in row:
            row["effective_rank"] = effective_rank(gram_matrix(features))
        name = f"neighbours-{row['step']:08d}.jpg"
        paint("neighbours", name, partial(gallery.neighbours_sheet, features))
