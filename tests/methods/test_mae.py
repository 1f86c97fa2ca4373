import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.methods.mae import patch_targets
from tests.rigs.runs import METHODS
from tests.rigs.steps import bare_step, random_batch, trained

WORLD = World(torch.device("cpu"))
MAE = [*METHODS["mae"], "train.precision=fp64"]


def position(row, column):
    """For a decoder of width 8."""
    waves = (math.sin, math.cos)
    return [
        wave(position * rate) for position in (column, row) for wave in waves for rate in (1, 0.01)
    ]


def dense_loss(network, crops):
    """One image at a time, with all 16 patches in their places."""
    vit, mae, errors = network.backbone, network.method, []
    positions = [[0] * 8, *(position(*divmod(patch, 4)) for patch in range(16))]
    for image, draws in zip(crops.images, crops.uniform(16), strict=True):
        shown = sorted(draws.argsort()[:4].tolist())
        patches = vit.patch_embed.proj(image[None]).flatten(2).mT
        tokens = torch.cat([vit.cls_token, patches], 1) + vit.pos_embed
        places = [0, *(1 + place for place in shown)]
        every = mae.mask_token.repeat(17, 1)
        every[places] = mae.embedding(vit.norm(vit.blocks(tokens[:, places])))[0]
        every = every + torch.tensor(positions, dtype=every.dtype)
        painted = mae.painter(mae.norm(mae.decoder(every[None])))[0, 1:]
        for place in sorted({*range(16)} - {*shown}):
            top, left = (8 * number for number in divmod(place, 4))
            patch = image[:, top : top + 8, left : left + 8].permute(1, 2, 0).flatten()
            target = (patch - patch.mean()) / (patch.var() + 1e-6).sqrt()
            errors.append(F.mse_loss(painted[place], target))
    return torch.stack(errors).mean()


def test_a_step_has_the_loss_and_gradients_of_the_dense_formula():
    step, whole = bare_step(WORLD, *MAE, "train.chunk_size=5"), bare_step(WORLD, *MAE)
    batch, network = random_batch(step), whole.state.network
    whole.inputs.stage(batch, 0)
    whole.inputs.stage_chunk(0)
    loss = dense_loss(network, whole.inputs.chunk().main)
    loss.backward()
    assert_close(step(batch).loss, loss.detach(), rtol=0, atol=1e-10)
    ours, expected = (
        {name: weight.grad for name, weight in each.named_parameters()}
        for each in (step.state.network, network)
    )
    assert_close(ours, expected, rtol=0, atol=1e-10)


def test_a_flat_patch_of_any_channels_has_a_target_of_zero():
    assert_close(patch_targets(torch.full((2, 5, 4, 6), 3.0), (2, 3)), torch.zeros(2, 4, 30))


def test_growing_views_registers_and_average_pooling_in_bf16():
    settings = ["views.start_size=16", "model.args.reg_tokens=2", "model.args.global_pool=avg"]
    step = bare_step(WORLD, *MAE, *settings, "train.precision=bf16", "train.steps=3")
    assert all(tensor.isfinite().all() for tensor in trained(step, 3).values())
    assert all(weight.grad.any() for weight in step.state.network.parameters())


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["model.backbone=convnet", "model.args={}"], "plain timm ViT"),
        (["method.hidden_share=0.99"], "some to show and some to hide"),
        (["views.token_drop=0.5"], "views.token_drop=0"),
        (["method.out_dim=6"], "multiple of 4"),
    ],
)
def test_mistakes(settings, words):
    with pytest.raises(UserError, match=words):
        trained(bare_step(WORLD, *MAE, *settings), 1)
