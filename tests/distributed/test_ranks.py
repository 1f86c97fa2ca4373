"""The mathematics on several ranks, each with its own data, against one process."""

import copy
import math
from functools import partial

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.testing import assert_close

from dist_ssl import all_gather, losses
from dist_ssl.config.loading import load_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.distributed.batch_norm import PassContext, connect_batch_norm, spread_batch_norm
from dist_ssl.distributed.collectives import Shares, sum_over_ranks
from dist_ssl.distributed.hardware import Hardware
from dist_ssl.distributed.normalising import Rows
from dist_ssl.job.origin import Origin
from dist_ssl.job.setup import set_up
from dist_ssl.losses import tiles
from tests import dense
from tests.rigs.gpu_stand_ins import cuda_kernels_on_a_cpu
from tests.rigs.jobs import on_ranks
from tests.rigs.plugins import Halved
from tests.rigs.runs import METHODS, TINY, data_for
from tests.rigs.steps import feed_without_a_teachers_pass


def check_losses(world, counts):
    tiles.TILE_ROWS["cpu"] = 4
    torch.manual_seed(0)
    rows, keys, upstream = torch.randn(3, 2, sum(counts), 6, dtype=torch.float64)
    own = slice(sum(counts[: world.rank]), sum(counts[: world.rank + 1]))
    known = Shares(counts, world.rank) if all(counts) else True
    for ours, reference in (
        (
            lambda x, k, how: losses.contrastive_loss(x, 0.2, how, gather=True),
            lambda x, k: dense.nt_xent(x, 0.2),
        ),
        (
            lambda x, k, how: losses.contrastive_loss(x, 0.01, how, gather=known),
            lambda x, k: dense.nt_xent(x, 0.01),
        ),
        (
            lambda x, k, how: losses.decoupled_contrastive_loss(x, 0.2, how, gather=True),
            lambda x, k: dense.decoupled(x, 0.2),
        ),
        (
            lambda x, k, how: losses.query_key_loss(x, k, 0.2, how, gather=True),
            lambda x, k: dense.query_key(x, k, 0.2),
        ),
        (
            lambda x, k, how: losses.cosine_sim_loss(k, x, how, gather=True),
            lambda x, k: dense.cosine(k, x),
        ),
    ):
        whole, mine = rows.clone().requires_grad_(), rows[:, own].clone().requires_grad_()
        expected = reference(whole.flatten(0, 1), keys.flatten(0, 1)).view(2, -1)
        inputs = mine.flatten(0, 1), keys[:, own].flatten(0, 1)
        each = ours(*inputs, "none").view(2, counts[world.rank])
        assert_close(each, expected[:, own])
        wanted = torch.autograd.grad(expected, whole, upstream[..., 0], retain_graph=True)[0]
        assert_close(torch.autograd.grad(each, mine, upstream[:, own, 0])[0], wanted[:, own])
        mean = ours(*inputs, "mean")
        assert_close(sum_over_ranks(mean) / world.size, expected.mean())
        wanted = torch.autograd.grad(expected.mean(), whole)[0]
        assert_close(torch.autograd.grad(mean, mine)[0] / world.size, wanted[:, own])
    mine = rows[0, own].clone().requires_grad_()
    joined = all_gather(mine)
    assert_close(joined, rows[0])
    assert_close(torch.autograd.grad(joined, mine, upstream[0])[0] / world.size, upstream[0, own])


@pytest.mark.parametrize("counts", [(5, 5), (4, 1, 6), (3, 0, 2)])
def test_gathered_losses_and_raw_gradients(counts):
    on_ranks(len(counts), check_losses, counts)


def loss_of_identical_rows(world):
    return losses.contrastive_loss(torch.ones(8, 3), 0.5, gather=True).item()


def test_eight_identical_embeddings_a_view_on_two_ranks():
    assert on_ranks(2, loss_of_identical_rows) == pytest.approx([math.log(15)] * 2)


def check_batch_norm(world):
    """Two views, of which the ranks hold 3, 5 and 0 images, and 4, 3 and 1, among five rows."""
    torch.manual_seed(0)
    first, second = [(range(3), range(4)), (range(3, 8), range(4, 7)), ((), [7])][world.rank]
    present = torch.arange(5) < torch.tensor([[len(first)], [len(second)]])
    own, real = [*first, *(8 + number for number in second)], present.flatten()
    kinds = (nn.BatchNorm2d, partial(nn.BatchNorm2d, momentum=None), BatchNormAct2d, Halved)
    for dtype, tolerance in ((torch.float64, 1e-10), (torch.float32, 1e-4), (torch.bfloat16, 0.1)):
        for kind in kinds:
            stock = kind(4).to(torch.promote_types(dtype, torch.float32))
            nn.init.normal_(stock.weight)
            ours = copy.deepcopy(stock)
            spread_batch_norm(ours, PassContext(Rows(2, present, (len(first), len(second)))))
            connect_batch_norm(ours, world.groups)
            images, upstream = torch.rand(2, 16, 4, 3, 3).to(dtype)
            images[3:12] += 5  # dark on the first rank, bright on the second
            whole = images.contiguous(memory_format=torch.channels_last).requires_grad_()
            mine = torch.full_like(whole[:10], 99).index_put((real,), whole[own].detach())
            expected = torch.cat([stock(view) for view in whole.chunk(2)])
            output = ours(mine.requires_grad_())[real]
            expected.backward(upstream)
            output.backward(upstream[own])
            assert_close(
                (output, mine.grad[real], sum_over_ranks(ours.weight.grad), ours.state_dict()),
                (expected[own], whole.grad[own], stock.weight.grad, stock.state_dict()),
                atol=tolerance,
                rtol=tolerance,
            )
            assert not mine.grad[~real].any()
            assert_close(ours.eval()(images), stock.eval()(images), atol=tolerance, rtol=tolerance)


def check_batch_norm_with_both_kinds_of_kernels(world):
    check_batch_norm(world)
    with cuda_kernels_on_a_cpu():
        check_batch_norm(world)


def test_batch_norm_is_that_of_one_process():
    on_ranks(3, check_batch_norm_with_both_kinds_of_kernels)


def two_steps(world, shards):
    results = {}
    for name, settings in METHODS.items():
        for chunk in (14, 4):
            plain = ["optim.name=sgd", "optim.lr=0.05", "optim.clip_grad_norm=null"]
            common = ["train.precision=fp64", f"train.chunk_size={chunk}"]
            common.append(f"data.train={data_for(settings, shards)}")
            config = load_config(str(TINY), [*settings, *plain, *common])
            dataset = open_dataset(Search(config.data.train, config.data), world)
            hardware = Hardware(config.train, world.device)
            order, step, *_ = set_up(config, dataset, Origin(), hardware, world)
            with feed_without_a_teachers_pass(dataset, order, step, world) as feed:
                loss = [step(feed.next()).loss for _ in range(2)][-1]
            network = step.state.network
            # A view would be pickled with DDP's whole bucket.
            gradients = {
                name: None if weight.grad is None else weight.grad.clone()
                for name, weight in network.named_parameters()
            }
            results[name, chunk] = (
                sum_over_ranks(loss) / world.size,
                gradients,
                network.state_dict(),
            )
    return results


def test_a_step_has_the_same_loss_and_raw_gradients_on_one_two_and_three_ranks(shards):
    (alone,) = on_ranks(1, two_steps, shards)
    for ranks in (2, 3):
        first, *others = on_ranks(ranks, two_steps, shards)
        assert_close(first, alone, rtol=0, atol=1e-9)
        assert_close(others, [first] * len(others), rtol=0, atol=0)
