import copy
import math
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dist_ssl import Mask
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.methods import dinov2
from dist_ssl.methods.masking import block_masks
from dist_ssl.models.draws import keyed_uniform
from tests import dense
from tests.rigs.runs import METHODS
from tests.rigs.steps import bare_step, random_batch, trained
from tests.training.test_device_path import EXACT

CPU = torch.device("cpu")
DINOV2 = [*METHODS["dinov2"], *EXACT]


def dense_step(network, chunk):
    """The losses, and both means of the teacher's logits, with the head on every patch."""
    method, (student, teacher), main = network.method, network.adapted, chunk.main

    def logits(projector, prototypes, tokens):
        weight = F.normalize(prototypes.weight) * prototypes.gain[:, None]
        return F.normalize(projector(tokens), dim=-1) @ weight.T

    head = partial(logits, method.projector, method.prototypes)
    teachers_head = partial(logits, method.teacher_projector, method.teacher_prototypes)
    masks = block_masks(main, 4, 0.5, (0.1, 0.5))
    assert 0 < masks.any(1).sum() < len(masks)
    masked = student(main, mask=Mask(masks, method.mask_token))
    every = [row for crops in chunk.by_size for row in crops.split(student(crops).pooled)]
    pooled = torch.stack([*masked.pooled.chunk(2), *every[2:]])
    of_classes, of_patches = map(teachers_head, teacher(main, tokens=True))
    class_targets = ((of_classes - method.centre) / 0.055).unflatten(0, (2, -1))
    patch_targets = (of_patches - method.patch_centre) / 0.055
    losses = {
        "dino_loss": dense.dino(head(pooled) / 0.1, class_targets).mean(),
        "patch_loss": dense.ibot(head(masked.tokens) / 0.1, patch_targets, masks).mean(),
        "koleo_loss": 0.1 * (dense.koleo(pooled[0]).mean() + dense.koleo(pooled[1]).mean()),
    }
    return losses, of_classes.mean(0), of_patches[masks].mean(0)


@pytest.mark.parametrize("more", [[], ["train.chunk_size=5"], ["views.small_size=32"]])
def test_a_step_has_the_loss_gradients_and_centres_of_the_dense_formulas(more, monkeypatch):
    monkeypatch.setattr(dinov2, "_ROWS_AT_ONCE", 4)
    step, whole = (
        bare_step(World(CPU), *DINOV2, *more, *chunking)
        for chunking in ([], ["train.chunk_size=14"])
    )
    before, network = copy.deepcopy(trained(step)), whole.state.network
    network.load_state_dict(before)
    batch = random_batch(step)
    whole.inputs.stage(batch, 2)
    whole.inputs.stage_chunk(0)
    losses, *means = dense_step(network, whole.inputs.chunk())
    loss = sum(losses.values())
    loss.backward()
    result = step(batch)
    assert_close((result.loss, result.metrics), (loss, losses), rtol=0, atol=1e-10)
    ours, expected = (
        {name: weight.grad for name, weight in each.named_parameters() if weight.requires_grad}
        for each in (step.state.network, network)
    )
    assert_close(ours, expected, rtol=0, atol=1e-9)
    assert ours["method.mask_token"].any() and ours["method.prototypes.gain"].any()
    for name, mean in zip(("method.centre", "method.patch_centre"), means, strict=True):
        assert_close(step.state.network.state_dict()[name], 0.9 * before[name] + 0.1 * mean)


def one_mask_at_a_time(side, generator):
    budget, hidden, failures = int(generator.uniform(0.1, 0.5) * side**2), set(), 0
    while len(hidden) < budget and failures < 10:
        area = generator.uniform(4, budget - len(hidden))
        aspect = math.exp(generator.uniform(math.log(0.3), -math.log(0.3)))
        height, width = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        failures += 1
        if max(height, width) < side:
            top, left = (generator.randint(0, side - length) for length in (height, width))
            block = {(top + y) * side + left + x for y in range(height) for x in range(width)}
            if len(hidden) < len(hidden | block) <= budget:
                hidden, failures = hidden | block, 0
    return [place in hidden for place in range(side**2)]


@pytest.mark.parametrize("side", [4, 14])
def test_masks_are_distributed_as_those_of_a_loop_with_no_limit(side):
    keys, generator = torch.arange(8000), random.Random(0)
    crops = SimpleNamespace(uniform=lambda count, draw=0: keyed_uniform(keys, draw, count))
    ours = block_masks(crops, side, 0.5, (0.1, 0.5)).double()
    expected = torch.tensor([one_mask_at_a_time(side, generator) for _ in range(4000)]).double()
    assert ours.mean(1).max() <= 0.5
    assert_close(
        ours.any(1).double().mean(), expected.any(1).double().mean() / 2, rtol=0, atol=0.02
    )
    assert_close(ours.mean(), expected.mean() / 2, rtol=0, atol=0.005)
    # How often each pair of places is hidden together.
    assert_close(ours.T @ ours / 8000, expected.T @ expected / 8000, rtol=0, atol=0.025)


def test_only_the_chunks_masked_places_reach_the_head():
    step, rows = bare_step(World(CPU), *DINOV2, "train.chunk_size=2"), []
    prototypes = step.state.network.method.prototypes
    prototypes.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    step(random_batch(step))
    # Two images, two views and half of 16 patches; and the class tokens of the batch's four views.
    assert set(rows) == {2 * 2 * 8, 14 * 4}


def test_new_heads_on_a_frozen_backbone_in_bf16_with_nothing_masked():
    settings = ["train.precision=bf16", "optim.freeze_backbone_epochs=0.25", "train.chunk_size=7"]
    settings += ["method.mask_probability=0"]
    step = bare_step(World(CPU), *DINOV2, *settings)
    state, method = trained(step), step.state.network.method
    assert (
        all(tensor.isfinite().all() for tensor in state.values()) and not method.patch_centre.any()
    )


def test_koleo_of_equal_rows_has_a_finite_gradient():
    rows = torch.ones(3, 4, requires_grad=True)
    dinov2.koleo_losses(rows, Shares((3,), 0)).sum().backward()
    assert rows.grad.isfinite().all()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ([], "plain timm ViT"),
        (["method.mask_ratio=[0.5,0.1]"], "least must come first"),
        (["method.head_batch_norm=true"], "method.head_batch_norm"),
    ],
)
def test_mistakes(settings, words):
    with pytest.raises(UserError, match=words):
        trained(bare_step(World(CPU), "method.name=dinov2", *settings), 1)
