import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.loading import load_config
from dist_ssl.config.releases import Behaviour
from dist_ssl.config.schema import Optim
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.models.initial import initial_weights
from dist_ssl.training.network import Blueprint
from dist_ssl.training.parameter_groups import build_optimizer
from dist_ssl.training.state import State
from tests.rigs.runs import TINY


def test_lars_neither_decays_nor_scales_one_dimensional_parameters():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Sequential(nn.Linear(3, 4), nn.Sequential(nn.BatchNorm1d(4), nn.LayerNorm(4)))
    )
    optimizer = build_optimizer(
        [list(model.parameters())], nn.Identity(), Optim(name="lars", lr=0.5, decay_1d=True)
    )
    expected = []
    for parameter in model.parameters():
        update = parameter.grad = torch.randn_like(parameter)
        if parameter.dim() > 1:
            update = update + 0.1 * parameter
            update = update * 0.001 * parameter.norm() / update.norm()
        expected.append(parameter - 0.5 * update)
    optimizer.step(torch.tensor([0.5]), torch.tensor(0.1))
    assert_close(list(model.parameters()), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_they_are_torchs_under_a_moving_rate_and_decay(name, dtype):
    torch.manual_seed(0)
    ours = nn.Conv2d(3, 4, 3).to(dtype, memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = build_optimizer([list(ours.parameters())], nn.Identity(), Optim(name=name))
    groups = [{"params": [theirs.weight]}, {"params": [theirs.bias], "weight_decay": 0}]
    stock = torch.optim.SGD(groups, 1, 0.9) if name == "sgd" else torch.optim.AdamW(groups)
    for step in range(1, 5):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = other.grad = torch.randn_like(mine)
        rates, decay = [0.1 / step, 0.03 * step], 0.1 * step
        optimizer.step(torch.tensor(rates, dtype=dtype), torch.tensor(decay, dtype=dtype))
        for group, rate in zip(stock.param_groups, rates, strict=True):
            group["lr"] = rate
        stock.param_groups[0]["weight_decay"] = decay
        stock.step()
    tolerance = 10 * torch.finfo(dtype).eps
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=tolerance)
    assert_close(optimizer.state[ours.weight], stock.state[theirs.weight], rtol=0, atol=tolerance)


@pytest.mark.parametrize(("began_in", "rates"), [(1, 5), (2, 7)])
def test_layer_decay_is_by_block_and_stays_by_stage_in_a_run_that_began_so(began_in, rates):
    settings = ["model.backbone=timm/test_convnext", "views.size=32", "optim.layer_decay=0.5"]
    config = load_config(TINY, [*settings, "model.args.depths=[1,1,2,2]"])
    blueprint = Blueprint(*initial_weights(config), behaviour=Behaviour(began_in))
    state = State(config, blueprint, Hardware(config.train, torch.device("cpu")))
    scales = {group.lr_scale for group in state.optimizer.groups}
    assert scales == {0.5**depth for depth in range(rates)}


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_second_beta(name):
    bias = nn.Parameter(torch.ones(3))
    optimizer = build_optimizer([[bias]], nn.Identity(), Optim(name=name, beta2=0.75))
    bias.grad = torch.ones(3)
    optimizer.step(torch.tensor([0.1]), torch.tensor(0.0))
    assert_close(optimizer.state[bias]["exp_avg_sq"], torch.full((3,), 0.25))
