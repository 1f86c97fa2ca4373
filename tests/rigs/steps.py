"""A training step with no loader, on any device."""

from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from dist_ssl.config.loading import load_config
from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.data.loading.loader import Batch, Plan
from dist_ssl.data.loading.reading import Metadata
from dist_ssl.data.loading.stored_features import stored_type
from dist_ssl.data.loading.tokens import draw_captions
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.job.feed import open_feed
from dist_ssl.job.frozen_teacher import open_teacher
from dist_ssl.methods.needs import Needs
from dist_ssl.models.initial import PixelStatistics, initial_weights
from dist_ssl.models.initial_text import initial_text
from dist_ssl.models.task_heads import Classes
from dist_ssl.models.weights import host_copy
from dist_ssl.training.chunks import Chunks
from dist_ssl.training.made_up import made_up_stores
from dist_ssl.training.network import Blueprint
from dist_ssl.training.replay.tape import Tape
from dist_ssl.training.schedule import Schedule
from dist_ssl.training.state import State
from dist_ssl.training.step import Step
from tests.rigs.runs import TINY

# torch has no meta kernel for this form of the operator.
_META = torch.library.Library("aten", "IMPL")
_META.impl("_fused_adamw_.tensor_lr", lambda *_, **__: None, "Meta")
# Traces and partitions as Inductor does, and generates no code.
QUICK_BACKEND = "aot_eager_decomp_partition"
# Seven images in three chunks: shares are uneven, and some rank has no image of some chunk.
AWKWARD = ["model.backbone=tests.rigs.plugins:Awkward", "train.batch_size=7", "train.chunk_size=3"]


def bare_step(world, *settings, config=TINY):
    source, config = str(config), load_config(str(config), settings)
    if Needs.of(config.method).captions and not config.was_chosen("method.text_model"):
        config = load_config(
            source, [*settings, "method.text_model=tiny", "method.tokenizer=bytes"]
        )
    hardware, batch_size = Hardware(config.train, world.device), config.train.batch_size
    spec, weights = initial_weights(config)
    teacher = open_teacher(config, spec, PixelStatistics, hardware, world)
    needs, text, classes = Needs.of(config.method), initial_text(config, weights), None
    if needs.classes:
        masks = MaskClasses.of_values(range(3)) if needs.masks else None
        classes = Classes(("0", "1", "2"), masks)
    blueprint = Blueprint(spec, weights, frozen_teacher=teacher, text=text, classes=classes)
    state = State(config, blueprint, hardware)
    chunks = Chunks(
        world.shares(batch_size),
        -(-batch_size // (config.train.chunk_size or batch_size)),
        len(config.views.sizes),
        apart=state.network.depends_on_chunks,
    )
    return Step(state, Schedule(config, steps_per_epoch=4), chunks, hardware, world)


def random_batch(step):
    """This rank's share of a batch that is the same on any layout."""
    generator, network = np.random.default_rng(step.state.step), step.state.network
    sizes = step.sizes.cut_at(step.state.step)
    count, own = step.chunks.shares.total, step.chunks.shares.own
    seeds = generator.integers(0, 2**62, (count, len(sizes)))
    pixels = [generator.integers(0, 256, (count, side, side, 3), np.uint8) for side in sizes]
    indices = np.arange(count)[own]
    metadata = [Metadata(str(index), label=index % 3) for index in indices.tolist()]
    if network.needs.masks:
        masks = generator.choice(np.uint8([0, 1, 2, 255]), (count, 1, sizes[0], sizes[0]))[own]
        metadata = [meta._replace(mask=mask) for meta, mask in zip(metadata, masks, strict=True)]
    batch = Batch(
        Plan(indices, seeds[own]), [torch.from_numpy(view[own]) for view in pixels], metadata
    )

    def stored(width):
        return generator.normal(size=(count, width))[own].astype(
            stored_type(step.hardware.precision)
        )

    if teacher := network.frozen_teacher:
        batch.stored = stored(teacher.widths.pooled)
    if text := network.text_spec:
        metadata = [
            Metadata("", captions=(f"{index} cats", "dog " * (index + 1)))
            for index in indices.tolist()
        ]
        batch.captions = draw_captions(metadata, seeds[own, 0], text.tokenizer)
    if not network.needs.pixels:
        batch.pixels, batch.stored = [], stored(network.width)
    if network.needs.stored_captions:
        batch.stored_captions = stored(network.text.width)
    return batch


def trained(step, steps=2):
    """The network's state after some steps."""
    for _ in range(steps):
        step(random_batch(step))
    return host_copy(step.state.network)


class _Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view
        return function(*args, **(kwargs or {}))


def python_launches(step):
    """The operations, other than views, of one more step. A recording's replay counts as one."""
    batch, replay = random_batch(step), Tape.replay

    def as_one(tape):
        launches.count += 1
        with _disable_current_modes():
            return replay(tape)

    step.replayer._replays.clear()
    with patch.object(Tape, "replay", as_one), _Launches() as launches:
        step(batch)
    return launches.count


def feed_without_a_teachers_pass(dataset, order, step, world):
    return open_feed(dataset, order, step, world, made_up_stores(step.state.network, step.hardware))
