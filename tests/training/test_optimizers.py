import pytest
import torch
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.loading import load_config
from dist_ssl.config.schema import Optim
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.models.initial import initial_weights
from dist_ssl.training.network import Blueprint
from dist_ssl.training.optimizers import build_optimizer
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


@pytest.mark.parametrize(("began_in", "rates"), [(1, 5), (2, 7)])
def test_layer_decay_is_by_block_and_stays_by_stage_in_a_run_that_began_so(began_in, rates):
    settings = ["model.backbone=timm/test_convnext", "views.size=32", "optim.layer_decay=0.5"]
    config = load_config(TINY, [*settings, "model.args.depths=[1,1,2,2]"])
    blueprint = Blueprint(*initial_weights(config), began_in=began_in)
    state = State(config, blueprint, Hardware(config.train, torch.device("cpu")))
    scales = {it["lr_scale"] for it in state.optimizer.param_groups}
    assert scales == {0.5**depth for depth in range(rates)}


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_second_beta(name):
    bias = nn.Parameter(torch.ones(3))
    optimizer = build_optimizer([[bias]], nn.Identity(), Optim(name=name, beta2=0.75))
    bias.grad = torch.ones(3)
    optimizer.step()
    assert_close(optimizer.state[bias]["exp_avg_sq"], torch.full((3,), 0.25))
