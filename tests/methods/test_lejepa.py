import pytest
import torch
from torch.testing import assert_close

from dist_ssl import Clock
from dist_ssl.config.loading import build_config
from dist_ssl.distributed.collectives import Shares
from dist_ssl.methods import build_method
from dist_ssl.methods.lejepa import lejepa_loss, random_directions
from tests import dense
from tests.losses.test_losses import assert_same_with_gradient, randn

CLOCK = Clock(3, 9, 3)
METHOD = build_method(build_config({}, ["method.name=lejepa", "method.hidden_dim=4"]).method, 4)


def directions_at(clock, count, like):
    draw = torch.tensor(METHOD.step_values(clock)["draw"], dtype=torch.float64)
    return random_directions(draw, count, like)


@pytest.mark.parametrize("views", [2, 5])
def test_loss_and_gradient_equal_the_dense_formula(views):
    rows = randn(views, 7, 6)
    directions = directions_at(CLOCK, 20, rows)
    ours = lejepa_loss(rows, directions, 0.3, Shares((7,), 0))
    assert_same_with_gradient(ours, dense.lejepa(rows, directions, 0.3), rows)


def test_autocast_does_not_lower_the_precision():
    rows = randn(2, 7, 6).bfloat16()
    arguments = rows, directions_at(CLOCK, 20, rows), 0.3, Shares((7,), 0)
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = lejepa_loss(*arguments)
    assert under_autocast.dtype == torch.float32 and under_autocast == lejepa_loss(*arguments)


def test_directions_cover_the_sphere_and_follow_step_and_seed():
    clocks = CLOCK, CLOCK, Clock(4, 9, 3), Clock(3, 9, 3, seed=1)
    first, again, *others = (directions_at(clock, 20000, torch.ones(4)) for clock in clocks)
    assert torch.equal(first, again)
    assert all((first * other).sum(1).mean().abs() < 0.02 for other in others)
    assert_close(first.T @ first / 20000, torch.eye(4) / 4, rtol=0, atol=0.01)
    assert_close(first.pow(4).mean(), torch.tensor(1 / 8), rtol=0, atol=0.003)


def test_the_levels_are_reached():
    best, worst = METHOD.levels(200)
    rows = randn(1, 200, 500).expand(2, -1, -1)
    rest = directions_at(CLOCK, 500, rows), 0.05, Shares((200,), 0)
    assert lejepa_loss(rows, *rest).item() == pytest.approx(best, rel=0.1)
    assert lejepa_loss(0 * rows, *rest).item() == pytest.approx(worst)
