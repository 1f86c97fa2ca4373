"""Scores, effective rank and pictures of the features during training."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from dist_ssl.config.schema import Config
from dist_ssl.console import say, still_working
from dist_ssl.data.catalogue.dataset import Dataset, skipped_locations
from dist_ssl.data.loading.masks import check_mask_field
from dist_ssl.distributed.collectives import sum_over_ranks
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import leaks
from dist_ssl.evaluation.classes import Unscorable
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.head_scores import HeadScorer
from dist_ssl.evaluation.sets import (
    CAPTIONED,
    MaskedSets,
    Scores,
    Sets,
    head_scorer,
    knn_of,
    masked_sets,
    open_sets,
    take_scores,
)
from dist_ssl.files import digest_of
from dist_ssl.job.monitoring.caption_sheet import caption_sheet
from dist_ssl.job.monitoring.gallery import Gallery
from dist_ssl.job.monitoring.health import effective_rank, gram_matrix
from dist_ssl.job.monitoring.mistakes import mistakes_sheet
from dist_ssl.methods.needs import Needs
from dist_ssl.models.modes import evaluating
from dist_ssl.models.tokens import has_patches
from dist_ssl.runs.metrics import Row
from dist_ssl.runs.scores import main_kind
from dist_ssl.storage import user_cache
from dist_ssl.training.frozen_teacher import FrozenTeacher

# Takes a picture's kind, its file's name, and what draws it.
Painter = Callable[[str, str, Callable[[], bytes]], None]


def evaluation_config(config: Config, dataset: Dataset) -> Config:
    """Skipped shards of the training data must not match their namesakes in other sets."""
    skipped = skipped_locations(dataset.shards, config.data.skip_shards)
    return config.replacing("data", skip_shards=skipped)


class ScoredSets:
    """Making one is a collective. Sets that cannot be scored stop only a new run."""

    def __init__(self, config: Config, world: World, *, resumes: bool, trained_on: Dataset) -> None:
        self.sets: Sets = {}
        self.masked: MaskedSets | None = None
        self.head: HeadScorer | None = None
        # Equal for two launches whose scores can be compared.
        self.identity = ""
        # Joins each row of scores.
        self.of_teacher: Row = {}
        self._config, self._world, self._resumes = config, world, resumes
        is_former, self._has_text = trained_on.selection.is_former, trained_on.selection.captions
        # The training data, until it is known to hold no copy of an image that is scored.
        self._unchecked = trained_on if leaks.uses_labels(config) and not is_former else None
        if config.eval.every_epochs and (config.eval.train or config.eval.test):
            with self.given_up_if_unscorable():
                has_head = Needs.of(config.method).classes
                self.sets = open_sets(
                    config, world, trained_on, has_text=self._has_text, has_head=has_head
                )
                self.head = head_scorer(self.sets) if has_head else None
                settings: list[Any] = [config.eval.k, config.eval.fit, config.eval.label_field]
                if self._has_text:
                    settings.append(config.eval.prompts)
                if masked := masked_sets(self.sets, config, world):
                    probe = config.eval.probe_epochs, config.eval.focal_gamma
                    settings += [masked.train.classes.saved(), probe]
                self.masked, sets = masked, self.sets.values()
                marks = [each.fingerprint() if is_former else each.identity() for each in sets]
                self.identity = digest_of([settings, marks])
        if not resumes:
            world.on_first(lambda: check_mask_field([trained_on, *self.sets.values()], config.data))
        if captioned := self.sets.get(CAPTIONED):
            world.on_first(partial(leaks.warn_of_shared_captions, trained_on, captioned))

    def score(self, extractor: Extractor) -> Scores | None:
        """None if there is nothing to score. A collective."""
        with self.given_up_if_unscorable():
            knn = knn_of(extractor, self.sets, self.masked)
            head = self.head(extractor) if self.head else None
            if (judged := head or (knn and knn.test)) and self._unchecked is not None:
                trained, self._unchecked = self._unchecked, None
                own = np.asarray(judged.fingerprints, np.int64)
                scored = np.concatenate(self._world.gather(own))
                self._world.on_first(partial(leaks.check_copies, extractor, trained, scored))
            return take_scores(extractor, self.sets, knn, self.masked, head) if self.sets else None
        return None

    def score_teacher(self, teacher: FrozenTeacher | None) -> None:
        """Call it before the teacher gives up its weights. A collective."""
        if not (teacher and self.sets) or self._has_text:
            return
        if self.masked and not has_patches(teacher.module):
            return
        key = ("teacher", teacher.identity.saved(), teacher.hardware.precision, self.identity)
        if known := self._world.on_first(lambda: user_cache.recall(*key)):
            self.of_teacher = json.loads(known)
            return
        extractor = Extractor(
            teacher.module, teacher.spec, self._config, self._world, teacher.hardware
        )
        with still_working("Scoring the teacher"):
            score = self.score(extractor)
        if score and (kind := main_kind(score.row)):
            self.of_teacher = {f"teacher_{kind.key}": score.row[kind.key]}
            say(f"The teacher's {kind.in_text} is {score.row[kind.key]:.1f}%.")
            if self._world.is_first:
                user_cache.remember(json.dumps(self.of_teacher).encode(), *key)

    @contextmanager
    def given_up_if_unscorable(self) -> Iterator[None]:
        try:
            yield
        except Unscorable as error:
            if not self._resumes:
                raise
            say(f"Warning: the run goes on with no scores. {error}")
            self.sets, self.masked, self.head = {}, None, None


class Evaluator:
    def __init__(self, extractor: Extractor, labelled: ScoredSets, gallery: Gallery | None) -> None:
        self.extractor, self.labelled, self.gallery = extractor, labelled, gallery

    def row(self, step: int, paint: Painter) -> Row:
        """A collective. Only the first rank's row is whole."""
        row: Row = {"step": step}
        backbone, world = self.extractor.backbone, self.extractor.world
        with evaluating(backbone):
            if score := self.labelled.score(self.extractor):
                gram = sum_over_ranks(gram_matrix(score.features).to(world.device))
                row |= score.row
                row |= {"effective_rank": effective_rank(gram), **self.labelled.of_teacher}
                if score.retrieval and self.extractor.config.log.pictures:
                    dataset = self.labelled.sets[CAPTIONED]
                    draw = caption_sheet(self.extractor, dataset, score.retrieval.examples)
                    paint("captions", f"captions-{step:08d}.jpg", draw)
                if score.head and score.head.worst and self.extractor.config.log.pictures:
                    assert self.labelled.head
                    dataset = self.labelled.head.dataset
                    draw = mistakes_sheet(self.extractor, dataset, score.head.worst)
                    paint("mistakes", f"mistakes-{step:08d}.jpg", draw)
            if gallery := self.gallery:
                world.on_each(partial(self._look_at, gallery, row, paint))
        return row

    def _look_at(self, gallery: Gallery, row: Row, paint: Painter) -> None:
        if not len(gallery.pixels):
            return
        features = gallery.features(self.extractor)
        if self.extractor.config.log.health and "effective_rank" not in row:
            row["effective_rank"] = effective_rank(gram_matrix(features))
        name = f"neighbours-{row['step']:08d}.jpg"
        paint("neighbours", name, partial(gallery.neighbours_sheet, features))
        if has_patches(self.extractor.backbone):
            name = f"patches-{row['step']:08d}.jpg"
            paint("patches", name, partial(gallery.patches_sheet, self.extractor))
