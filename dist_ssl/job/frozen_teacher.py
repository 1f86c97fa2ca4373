"""Gives every rank the model to distil, and finds the centre of its features."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from dist_ssl.config.methods import FrozenTeacherSettings
from dist_ssl.config.schema import Config
from dist_ssl.data.catalogue.dataset import Dataset
from dist_ssl.data.loading.sampling import spread_indices, spread_shards
from dist_ssl.distributed.hardware import Hardware, is_out_of_memory
from dist_ssl.distributed.world import World
from dist_ssl.errors import Failure, UserError
from dist_ssl.evaluation.features import Extractor
from dist_ssl.evaluation.trained.teachers import Identity, build_teacher, read_teacher
from dist_ssl.job.storing import BATCH
from dist_ssl.models.backbones import BackboneSpec
from dist_ssl.models.initial import PixelStatistics
from dist_ssl.models.tokens import Features
from dist_ssl.runs.checkpoints import Checkpoint
from dist_ssl.training.frozen_teacher import FrozenTeacher

T = TypeVar("T")
_IMAGES_FOR_THE_CENTRE = 256


def open_teacher(
    config: Config,
    student: BackboneSpec,
    data: Checkpoint | Callable[[], PixelStatistics],
    hardware: Hardware,
    world: World,
) -> FrozenTeacher | None:
    """None if the method has none. Only the first rank reads weights. A collective."""
    settings = config.method
    if not isinstance(settings, FrozenTeacherSettings):
        return None

    def known() -> PixelStatistics | Identity:
        return Identity.from_json(data.state["teacher"]) if isinstance(data, Checkpoint) else data()

    own, weights = world.on_each(
        lambda: read_teacher(config, known()) if world.is_first else (None, None)
    )
    identity = world.on_first(lambda: own)
    assert identity

    def build() -> FrozenTeacher:
        module, widths = build_teacher(identity.spec, weights, settings, hardware.dtype)
        return FrozenTeacher(module, identity, widths, settings, student, hardware)

    teacher = world.on_each(build)
    for tensor in teacher.module.state_dict().values() if world.size > 1 else ():
        dist.broadcast(tensor, 0, group=world.groups.device)
    return teacher


class TeacherBatch(NamedTuple):
    """One batch of whole images, cut as the teacher's own `eval` would cut them."""

    pixels: Tensor  # (N, S, S, bytes of a pixel) uint8, zero for a bad image
    is_good: Tensor  # (N,)


class Teaching(NamedTuple):
    """A teacher's passes over the training data."""

    teacher: FrozenTeacher
    dataset: Dataset
    config: Config
    world: World

    def map(
        self, work: Callable[[TeacherBatch], T], own: Sequence[np.ndarray | range], label: str
    ) -> Generator[T, None, None]:
        """`work` on each of this rank's batches. A collective: all ranks must run it to its end."""
        teacher, config = self.teacher, self.config
        # `eval.fit` may change on a resume.
        config = config.replacing("eval", fit=teacher.identity.fit)
        reader = Extractor(teacher.module, teacher.spec, config, self.world, teacher.hardware)
        wrap = teacher.hardware.host_pixels
        batches = reader.batches(self.dataset, own, label, describe=False, wrap=wrap)
        with closing(batches):
            for batch in batches:
                is_good = torch.tensor([meta.fault is None for meta in batch.metadata])
                batch.pixels[0][~is_good] = 0
                try:
                    yield work(TeacherBatch(batch.pixels[0], is_good))
                except Failure as fault:
                    self.world.faults.append(fault)

    def features(self, teacher_batch: TeacherBatch) -> Features:
        """On the host: `(N, D)`, and `(N, D')` means over the patches. Zero for a bad image."""
        dtype = self.teacher.hardware.dtype
        try:
            pooled, tokens = self.teacher.of_pixels(teacher_batch.pixels)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise UserError(
                f"The device is out of memory for the teacher's batches of {BATCH} images. Lower "
                "method.teacher_size, or choose a smaller method.teacher."
            ) from None
        parts = [pooled] if tokens is None else [pooled, tokens.mean(1, dtype=dtype)]
        parts = [part.to("cpu", dtype).where(teacher_batch.is_good[:, None], 0) for part in parts]
        if not all(part.isfinite().all() for part in parts):
            raise UserError("method.teacher gives features that are not finite. Check its weights.")
        return Features(*parts)

    def centres(self) -> list[Tensor]:
        """The means of `features` over a fixed sample of the data. A collective."""
        dataset, count = self.dataset, _IMAGES_FOR_THE_CENTRE
        indices = np.sort(spread_indices(dataset, spread_shards(dataset, count), count))
        batches = np.split(indices, range(BATCH, len(indices), BATCH))
        own = [batches[number] for number in self.world.share(len(batches))]
        found = list(self.map(partial(_sums, self.features), own, "Centring the teacher"))
        of_all = [sums for part in self.world.gather(found) for sums in part]
        good, *totals = (np.sum(terms, 0) for terms in zip(*of_all, strict=True))
        return [torch.from_numpy(total / max(1, good)) for total in totals]


def _sums(
    features: Callable[[TeacherBatch], Features], teacher_batch: TeacherBatch
) -> list[np.ndarray]:
    parts = (teacher_batch.is_good, *features(teacher_batch))
    return [part.numpy().sum(0, np.float64) for part in parts if part is not None]
