"""The losses of `classify` and `segment` are means over all labels of the whole batch."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.loading import load_config
from dist_ssl.data.loading.labels import class_of
from dist_ssl.distributed.world import World
from dist_ssl.models.task_heads import Predictor
from dist_ssl.training.schedule import Schedule
from tests.rigs.runs import METHODS
from tests.rigs.steps import bare_step, random_batch

EXACT = ["train.precision=fp64", "model.freeze_batch_norm=true"]


def partly_labelled(step):
    """Its images differ in how many labels they have. Also returns the targets; -1 is none."""
    batch = random_batch(step)
    for row, meta in enumerate(batch.metadata):
        if meta.mask is not None:
            meta.mask[0, :row] = 255
        if row % 5 == 0:
            batch.metadata[row] = meta._replace(label=None, mask=None)
    if step.state.network.needs.masks:
        masks = torch.from_numpy(batch.masks_at(0, np.arange(len(batch.metadata)))).long()
        return batch, masks.masked_fill(masks == 255, -1)
    return batch, torch.tensor(list(map(class_of, batch.metadata)))


def logits_of(step, batch):
    """In one chunk, from the network as `predict` runs it."""
    step.inputs.stage(batch, 0)
    step.inputs.stage_chunk(0)
    network, images = step.state.network, step.inputs.chunk().main.images
    logits = Predictor(network.backbone.eval(), network.head)(images).log()
    return F.interpolate(logits, images.shape[2:], mode="bilinear") if logits.dim() == 4 else logits


@pytest.mark.parametrize("method", ["classify", "segment"])
@pytest.mark.parametrize(("gamma", "smoothing", "balance"), [(0, 0.2, 0), (2, 0, 1)])
def test_the_loss_and_its_gradient_are_those_of_plain_torch(method, gamma, smoothing, balance):
    settings = [*METHODS[method], *EXACT, f"method.focal_gamma={gamma}", "optim.name=sgd"]
    settings += [f"method.label_smoothing={smoothing}", f"method.class_balance={balance}"]
    world, counts = World(torch.device("cpu")), torch.tensor([6, 3, 1])
    chunked, whole = bare_step(world, *settings, "train.chunk_size=4"), bare_step(world, *settings)
    probe = nn.Linear(128, 3)
    for step in (chunked, whole):
        step.state.network.method.start_from(probe, counts)
    batch, targets = partly_labelled(whole)
    logits, is_labelled = logits_of(whole, batch), targets >= 0
    rows, classes = logits.movedim(1, -1)[is_labelled], targets[is_labelled]
    misses = 1 - rows.softmax(1)[range(len(classes)), classes]
    weights = counts.sum() / (3 * counts.double()) if balance else torch.ones(3)
    losses = F.cross_entropy(rows, classes, reduction="none", label_smoothing=smoothing)
    expected = (losses * misses**gamma * weights[classes]).mean()
    expected.backward()
    gradients = [weight.grad for weight in whole.state.network.parameters()]

    result = chunked(batch)
    assert_close(result.loss, expected)
    assert_close(result.grad_norm, nn.utils.get_total_norm(gradients))
    accuracy = 100 * (rows.argmax(1) == classes).double().mean()
    assert_close(result.metrics["train_accuracy"], accuracy)


@pytest.mark.parametrize("method", ["classify", "segment"])
def test_a_batch_with_no_label_has_no_loss(method):
    step = bare_step(World(torch.device("cpu")), *METHODS[method])
    batch = random_batch(step)
    batch.metadata = [meta._replace(label=None, mask=None) for meta in batch.metadata]
    result = step(batch)
    assert result.loss == 0 and result.grad_norm == 0


def test_a_short_run_still_warms_up():
    def rates(*settings):
        schedule = Schedule(load_config("finetune", ["train.steps=8", *settings]), 1)
        return [schedule.lr(step) / schedule.peak_lr for step in range(8)]

    assert rates()[:3] == pytest.approx([0.1, 0.2, 0.3]) and rates()[-1] < 0.1
    assert rates("optim.warmup_epochs=0")[0] == 1
