import math
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dist_ssl import losses
from dist_ssl.losses import tiles
from dist_ssl.methods.dino import distillation_losses
from tests import dense


def randn(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_()


def assert_same_with_gradient(ours, reference, rows):
    assert_close(ours, reference, rtol=1e-9, atol=1e-9)
    upstream = randn(*ours.shape, seed=1)
    gradients = [torch.autograd.grad(loss, rows, upstream)[0] for loss in (ours, reference)]
    assert_close(*gradients, rtol=1e-8, atol=1e-8)


@given(st.integers(2, 20), st.sampled_from([2, 6, 512]), st.sampled_from([0.001, 0.039, 0.04, 0.5]))
def test_tiled_losses_equal_the_dense_formulas(images, tile, temperature):
    rows, keys = randn(2 * images, 5), randn(2 * images, 5, seed=2)
    with patch.dict(tiles.TILE_ROWS, cpu=tile):
        for ours, reference, inputs in (
            (losses.contrastive_loss, dense.nt_xent, [rows]),
            (losses.decoupled_contrastive_loss, dense.decoupled, [rows]),
            (losses.query_key_loss, dense.query_key, [rows, keys]),
        ):
            result = ours(*inputs, temperature, "none")
            assert_same_with_gradient(result, reference(*inputs, temperature), rows)
            assert_close(ours(*inputs, temperature), result.mean())
            assert_close(ours(*inputs, temperature, "sum"), result.sum())


@given(
    st.lists(st.sampled_from([-2, -1, 0, 1, 2**62, 2**62 + 1]), min_size=1, max_size=20),
    st.sampled_from([2, 6, 512]),
    st.sampled_from([0.001, 0.5]),
)
def test_supcon_equals_the_dense_formula(labels, tile, temperature):
    rows, labels = randn(2 * len(labels), 5), torch.tensor(labels)
    with patch.dict(tiles.TILE_ROWS, cpu=tile):
        result = losses.supervised_contrastive_loss(rows, labels, temperature, "none")
        assert_same_with_gradient(result, dense.supcon(rows, labels, temperature), rows)
    assert_close(losses.supervised_contrastive_loss(rows, labels, temperature), result.mean())


def test_supcon_keeps_no_matrix_and_without_labels_is_nt_xent():
    rows, kept = randn(600, 4), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: kept.append(it.numel()) or it, lambda it: it
    ):
        ours = losses.supervised_contrastive_loss(rows, torch.full((300,), -1), 0.1)
    assert max(kept) <= rows.numel()
    assert_same_with_gradient(ours, losses.contrastive_loss(rows, 0.1), rows)


@pytest.mark.parametrize("gamma", [0.5, 2])
def test_focal_weight_of_the_contrastive_loss(gamma):
    rows = randn(12, 4)
    ours = losses.contrastive_loss(rows, 0.3, "none", focal_gamma=gamma)
    assert_same_with_gradient(ours, dense.nt_xent(rows, 0.3, gamma), rows)


def test_cosine_loss_and_that_targets_get_no_gradient():
    feats, projs = randn(8, 4), randn(8, 4, seed=3)
    ours = losses.cosine_sim_loss(feats, projs, "none")
    assert_same_with_gradient(ours, dense.cosine(feats, projs), projs)
    (losses.cosine_sim_loss(feats, projs) + losses.query_key_loss(projs, feats)).backward()
    assert feats.grad is None


@pytest.mark.parametrize("views", [2, 5])
def test_dino_loss_equals_the_sum_over_pairs(views):
    student, teacher = randn(views, 6, 9), randn(2, 6, 9, seed=4).detach()
    assert_same_with_gradient(
        distillation_losses(student, teacher), dense.dino(student, teacher), student
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("temperature", [0.001, 0.04])
def test_extremes_stay_finite_and_a_zero_row_gets_no_gradient(dtype, temperature):
    rows = randn(8, 16).detach().to(dtype)
    rows[2], rows[5] = 0, rows[1]
    rows.requires_grad_()
    for loss in (
        losses.contrastive_loss(rows, temperature),
        losses.contrastive_loss(rows, temperature, focal_gamma=0.3),
        losses.decoupled_contrastive_loss(rows, temperature),
        losses.query_key_loss(rows, rows, temperature),
        losses.supervised_contrastive_loss(rows, torch.tensor([0, -1, 0, 1]), temperature),
        losses.cosine_sim_loss(rows, rows),
    ):
        (gradient,) = torch.autograd.grad(loss, rows)
        assert loss.dtype == torch.float32 and loss.isfinite() and gradient.isfinite().all()
        assert gradient.any() and not gradient[2].any()


def test_autocast_does_not_lower_the_precision():
    rows = randn(16, 8).float()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = losses.contrastive_loss(rows, 0.1)
    assert under_autocast == losses.contrastive_loss(rows, 0.1)


@pytest.mark.parametrize("temperature", [0.01, 1])
def test_one_image_has_zero_loss_and_gradient(temperature):
    rows = randn(2, 3)
    loss = losses.contrastive_loss(rows, temperature)
    assert loss == 0 and not torch.autograd.grad(loss, rows)[0].any()


def test_the_levels_are_reached():
    best, worst = losses.contrastive_loss_best_worst(4, 0.5)
    assert losses.contrastive_loss(torch.eye(4).repeat(2, 1), 0.5).item() == pytest.approx(best)
    assert losses.contrastive_loss(torch.ones(8, 3), 0.5).item() == pytest.approx(worst)
    assert losses.contrastive_loss_best_worst(4, 0.001) == (0, math.log(7))


def test_focal_loss():
    logits, target = randn(5, 4, 3), torch.randint(4, (5, 3), generator=torch.manual_seed(0))
    entropy = F.cross_entropy(logits, target, reduction="none")
    expected = 0.25 * (1 - (-entropy).exp()) ** 2 * entropy
    assert_same_with_gradient(losses.focal_loss(logits, target, 0.25, 2, "none"), expected, logits)
    assert_close(losses.focal_loss(logits, target, 1, 0), entropy.mean())
    huge = torch.tensor([[1e4, -1e4], [-1e4, 1e4]], requires_grad=True)
    loss = losses.focal_loss(huge, torch.tensor([0, 0]), 1, 0.5)
    assert loss == 1e4 and torch.autograd.grad(loss, huge)[0].isfinite().all()


def test_bad_arguments():
    rows, classes = torch.ones(4, 2), torch.zeros(4, dtype=torch.int64)
    for call in (
        lambda: losses.contrastive_loss(rows, 0),
        lambda: losses.contrastive_loss(rows, -1),
        lambda: losses.contrastive_loss(rows[:3]),
        lambda: losses.contrastive_loss(rows, 1, "average"),
        lambda: losses.contrastive_loss_best_worst(4, 0),
        lambda: losses.supervised_contrastive_loss(rows, classes),
        lambda: losses.supervised_contrastive_loss(rows, rows[0]),
        lambda: losses.cosine_sim_loss(rows, rows[:2]),
        lambda: losses.cosine_sim_loss(rows, rows, "average"),
        lambda: losses.focal_loss(rows, classes[:3], 1),
        lambda: losses.focal_loss(rows, classes.to("meta"), 1),
        lambda: losses.focal_loss(rows, classes, 1, reduction="average"),
    ):
        with pytest.raises(ValueError):
            call()
    with pytest.raises(TypeError):
        losses.focal_loss([[1, 2]], classes, 1)


def test_imports_are_light():
    program = """
import sys, dist_ssl
assert "torch" not in sys.modules
import dist_ssl.losses
assert not {"torchvision", "timm", "wandb", "PIL", "pydantic", "pyarrow"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
