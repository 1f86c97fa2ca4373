"""Each two-view method's loss with small crops, against dense formulas."""

import pytest
import torch
from torch.testing import assert_close

from dist_ssl import Clock
from dist_ssl.config.loading import build_config
from dist_ssl.methods import build_method
from tests import dense


def expected_loss(name, method, views, teacher_views):
    rows = [method.projector(view) for view in views]
    if name in ("simclr", "dcl"):
        loss = dense.nt_xent if name == "simclr" else dense.decoupled
        pairs = [(0, 1), (1, 2), (0, 3), (1, 4)]
        return sum(loss(torch.cat([rows[a], rows[b]]), 0.1).mean() for a, b in pairs) / 4
    teacher = rows[:2] if name == "simsiam" else map(method.teacher_projector, teacher_views)
    targets, rows = torch.cat(list(teacher)).detach(), list(map(method.predictor, rows))
    queries = [torch.cat([rows[a], rows[b]]) for a, b in [(0, 1), (2, 2), (3, 3), (4, 4)]]
    if name == "mocov3":
        return (
            sum(method.scale * dense.query_key(query, targets, 1.0).mean() for query in queries) / 4
        )
    return sum(dense.cosine(targets, query).mean() for query in queries) / 4


@pytest.mark.parametrize("name", ["simclr", "dcl", "byol", "simsiam", "mocov3"])
def test_each_small_crop_adds_a_term_to_the_mean(name):
    settings = [f"method.name={name}", "method.hidden_dim=16", "method.out_dim=16"]
    method = build_method(build_config({}, settings).method, 4).double()
    views = torch.randn(5, 6, 4, dtype=torch.float64, requires_grad=True)
    teacher_views = list(torch.randn(2, 6, 4, dtype=torch.float64))
    loss, projections, _ = method(list(views), teacher_views, Clock(0, 10, 5))
    expected = expected_loss(name, method, views, teacher_views)
    assert_close(loss, expected)
    assert_close(*(torch.autograd.grad(value, views) for value in (loss, expected)))
    assert_close(projections, torch.cat([method.projector(view) for view in views[:2]]))
