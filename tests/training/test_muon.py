import copy

import timm
import torch
from torch import nn
from torch.testing import assert_close

from dist_ssl.config.schema import Optim
from dist_ssl.methods.dino import Prototypes
from dist_ssl.training.muon import orthogonalised, share_out, weight_matrices
from dist_ssl.training.parameter_groups import build_optimizer
from tests.rigs.jobs import on_ranks

RATE, DECAY = 0.1, 0.2


def layers():
    """Wide, tall, two of one shape, an odd count of weights, and filters in both layouts."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(9, 5), nn.Linear(4, 12), nn.Linear(4, 12), nn.Conv1d(3, 8, 2))
    return model.extend(
        [nn.Conv2d(3, 8, 3), nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)]
    )


def gradients(model, step):
    generator = torch.Generator().manual_seed(step)
    return [torch.randn(weight.shape, generator=generator) for weight in model.parameters()]


def after_three_steps(world, dtype):
    model = layers()
    settings = Optim(name="muon", lr=RATE)
    optimizer = build_optimizer([], model, settings, weight_matrices(model), dtype)
    for step in range(3):
        for parameter, gradient in zip(model.parameters(), gradients(model, step), strict=True):
            parameter.grad = torch.empty_like(parameter).copy_(gradient)
        optimizer.step(torch.full((len(optimizer.groups),), RATE), torch.tensor(DECAY))
    return [weight.detach() for weight in model.parameters()]


def test_it_is_torchs_muon_on_flattened_filters_and_adamw_on_the_rest():
    model = layers()
    flat = [copy.deepcopy(weight.detach()).contiguous() for weight in model.parameters()]
    flat = [weight.flatten(1) if weight.dim() > 1 else weight for weight in flat]
    optimizers = [
        torch.optim.Muon(flat[::2], RATE, DECAY, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(flat[1::2], RATE, weight_decay=0),
    ]
    for step in range(3):
        for parameter, gradient in zip(flat, gradients(model, step), strict=True):
            parameter.grad = gradient.view(parameter.shape)
        for optimizer in optimizers:
            optimizer.step()
    ours = after_three_steps(None, torch.float32)
    assert_close(ours[1::2], flat[1::2])
    # torch iterates in bf16. The weights have moved by about 0.05.
    assert_close([weight.flatten(1) for weight in ours[::2]], flat[::2], rtol=0, atol=4e-3)


def test_singular_values_come_near_one_and_zero_stays_zero():
    matrices = torch.randn(2, 40, 12, dtype=torch.float64) * torch.logspace(0, -1.5, 12)
    matrices[1] = 0
    done = orthogonalised(1e-4 * matrices)
    left, _, right = torch.linalg.svd(matrices[0], full_matrices=False)
    values = left.T @ done[0] @ right.T
    assert_close(values, values.diag().diag())
    assert 0.65 < values.diag().min() < values.diag().max() < 1.25 and not done[1].any()


def in_both_types(world):
    return [after_three_steps(world, dtype) for dtype in (torch.float32, torch.bfloat16)]


def test_ranks_share_the_work_and_hold_the_same_bits():
    first, *others = on_ranks(3, in_both_types)
    assert_close(others, [first] * 2, rtol=0, atol=0)
    assert_close(first[0], after_three_steps(None, torch.float32))
    assert_close(first[1], first[0], rtol=0, atol=4e-3)
    shapes = ((8, 8), (64, 64), (8, 8), (8, 8))
    assert share_out(shapes, 2) == [1, 0, 1, 1] and share_out(shapes, 1024) == [1, 0, 2, 3]


def test_embeddings_prototypes_and_depthwise_filters_are_left_to_adamw():
    model = nn.ModuleDict(
        {
            "vit": timm.create_model("test_vit", depth=1, num_classes=0),
            "depthwise": nn.Conv2d(4, 4, 3, groups=4),
            "grey": nn.Conv2d(1, 4, 3),
            "table": nn.Embedding(5, 4),
            "prototypes": Prototypes(4, 9),
        }
    )
    matrices = weight_matrices(model)
    names = {name.split(".")[-2] for name, weight in model.named_parameters() if weight in matrices}
    assert names == {"proj", "qkv", "fc1", "fc2", "grey"}
