import torch
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.schema import Optim
from dist_ssl.training.optimizers import build_optimizer


def test_lars_neither_decays_nor_scales_one_dimensional_parameters():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4)))
    )
    optimizer = build_optimizer(model, nn.Identity(), Optim(name="lars", lr=0.5, decay_1d=True))
    for group in optimizer.param_groups:
        group["weight_decay"] = 0.1
    expected = []
    for parameter in model.parameters():
        update = parameter.grad = torch.randn_like(parameter)
        if parameter.dim() > 1:
            update = update + 0.1 * parameter
            update = update * 0.001 * parameter.norm() / update.norm()
        expected.append(parameter - 0.5 * update)
    optimizer.step()
    assert_close(list(model.parameters()), expected)
