"""What a frozen teacher does before the first step. With `teacher_pass: once`, that is all."""

import hashlib
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from dist_ssl.console import say
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.stored_features import (
    NO_STORES,
    StoredFeatures,
    Stores,
    data_key,
    stored_type,
)
from dist_ssl.distributed.world import World
from dist_ssl.files import digest_of, write_atomically
from dist_ssl.job.frozen_teacher import TeacherBatch, Teaching
from dist_ssl.job.storing import fill, make_folder, parts_of
from dist_ssl.runs.folder import TEACHER_FEATURES
from dist_ssl.runs.workplace import Workplace
from dist_ssl.storage.seals import seal, unseal
from dist_ssl.training.step import Step


def consult_teacher(
    step: Step, dataset: Dataset, run: Workplace, world: World, *, is_new: bool
) -> Stores:
    """A collective."""
    state, schedule = step.state, step.schedule
    teacher, method = state.network.frozen_teacher, state.network.method
    assert teacher
    teaching = Teaching(teacher, dataset, state.config, world)
    say(f"The teacher is {teacher.settings.teacher}, at {teacher.spec.size} px.")
    if is_new:
        method.set_centres(*teaching.centres())
    if teacher.sees_each_view or state.step >= schedule.last_step:
        return NO_STORES
    if schedule.total_steps < schedule.steps_per_epoch:
        say("This run is shorter than an epoch, so method.teacher_pass=each_view would be quicker.")
    store = _store_features(teaching, run, teacher.settings.teacher_cache)
    teacher.release()
    return Stores(store.rows)


def _store_features(teaching: Teaching, run: Workplace, cache: str | None) -> StoredFeatures:
    """A collective."""
    teacher, dataset, _, world = teaching
    spec, precision = teacher.spec, teacher.hardware.precision
    fed = replace(spec, pixels=replace(spec.pixels, example=""))
    model_key = digest_of([replace(teacher.identity, spec=fed).saved(), precision])
    key = world.on_first(lambda: digest_of([model_key, data_key(dataset)]))
    width, dtype = teacher.widths.pooled, stored_type(precision)
    store = StoredFeatures(run.root / TEACHER_FEATURES, key, parts_of(dataset), width, dtype)
    if cache:
        world.on_each(lambda: make_folder(Path(cache)))
    rows = partial(_Shared(cache, model_key).rows, teaching)
    fill(store, partial(teaching.map, rows, label="Teacher's pass"), "teacher", run, world)
    return store


class _Shared:
    """`method.teacher_cache`: a file for each batch, named by the teacher and the very pixels."""

    def __init__(self, folder: str | None, model_key: str) -> None:
        self._folder, self._model_key = folder, model_key

    def rows(self, teaching: Teaching, teacher_batch: TeacherBatch) -> bytes:
        if not self._folder:
            return teaching.features(teacher_batch).pooled.numpy().tobytes()
        digest = hashlib.sha256(self._model_key.encode())
        for part in teacher_batch:
            digest.update(np.ascontiguousarray(part).data)
        name = digest.hexdigest()
        path = Path(self._folder, name[:2], name)
        with suppress(OSError):
            if rows := unseal(path.read_bytes(), name):
                return rows
        rows = teaching.features(teacher_batch).pooled.numpy().tobytes()
        with suppress(OSError):  # It may be another user's, or full. That costs only time.
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, seal(rows, name), durable=False)
        return rows
