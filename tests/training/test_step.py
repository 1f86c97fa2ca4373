"""The step against plain PyTorch, and what a method may do in it."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from dist_ssl.data.views.colour import Augment, Normalise, draw_parameters
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.models.backbones import ConvNet
from dist_ssl.training.chunks import Chunks, chunk_of
from tests import dense
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import METHODS
from tests.rigs.steps import bare_step, random_batch, trained

CPU = torch.device("cpu")
EXACT = ["train.precision=fp64", "optim.name=sgd", "optim.lr=0.05", "optim.warmup_epochs=0"]
VIT = ["model.backbone=timm/test_vit", "views.size=32", "model.args={depth: 2}"]
PLUGINS = "tests.rigs.plugins"


def views_of(step, batch):
    spec, views = step.state.spec, step.state.config.views
    augment = Augment(views, Normalise(spec.mean, spec.std, CPU, torch.float64))
    return [
        augment(pixels, torch.from_numpy(draw_parameters(views, view, batch.plan.seeds[:, view])))
        for view, pixels in enumerate(batch.pixels)
    ]


def in_plain_pytorch(step, chunks):
    """Two steps of SimCLR with stock layers: a pass for each view of each chunk, and one graph."""
    head = [nn.Linear(128, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU()]
    head += [nn.Linear(16, 8, bias=False), nn.BatchNorm1d(8)]
    method = nn.ModuleDict({"projector": nn.Sequential(*head)})
    model = nn.ModuleDict({"backbone": ConvNet(), "method": method}).double()
    model.load_state_dict(step.state.network.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for step.state.step in range(2):
        images, features = views_of(step, random_batch(step)), torch.zeros(2, 14, 128).double()
        for chunk in range(chunks):
            for view in range(2):
                rows = [
                    image
                    for image in range(14)
                    if (image + view * (image // chunks)) % chunks == chunk
                ]
                features[view, rows] = model.backbone(images[view][rows])
        optimizer.zero_grad()
        dense.nt_xent(torch.cat(list(map(method.projector, features))), 0.1).mean().backward()
        optimizer.param_groups[0]["lr"] = step.schedule.lr(step.state.step)
        optimizer.step()
    return model.state_dict()


def simclr(world, chunk_size):
    return bare_step(world, *EXACT, "optim.weight_decay=0", f"train.chunk_size={chunk_size}")


def simclr_in_one_chunk_and_in_three(world):
    return [trained(simclr(world, size)) for size in (14, 5)]


def test_a_step_with_batch_norm_and_chunks_is_plain_pytorchs():
    expected = [in_plain_pytorch(simclr(World(CPU), 14), chunks) for chunks in (1, 3)]
    assert_close(simclr_in_one_chunk_and_in_three(World(CPU)), expected, rtol=0, atol=1e-10)
    assert_close(on_ranks(3, simclr_in_one_chunk_and_in_three), [expected] * 3, rtol=0, atol=1e-10)


def backbone_calls(*settings, **config):
    step, calls = bare_step(World(CPU), *settings, **config), []
    for backbone in filter(None, step.state.network.adapted):
        first = next(backbone.module.children())
        first.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    step(random_batch(step))
    return calls


def test_views_of_one_size_share_a_pass_and_the_last_chunk_runs_once():
    small = ["views.size=32", "views.small_size=16", "views.small_crops=8", "train.batch_size=4"]
    small += ["model.args.depth=1", "method.hidden_dim=8", "method.out_dim=8"]
    assert backbone_calls(*small, config="imagenet/dino") == [8, 32, 8]
    # Two chunks: student and teacher for each, then the student again for the first.
    assert backbone_calls("method.name=byol", "train.chunk_size=7") == [14] * 5
    assert backbone_calls("train.chunk_size=7", "optim.freeze_backbone_epochs=1") == [14] * 2
    assert backbone_calls(*VIT, f"method.name={PLUGINS}:FillsIn", "train.chunk_size=7") == [14] * 2


CASES = {
    "losses of single images": [*VIT, f"method.name={PLUGINS}:FillsIn"],
    "those and one of the batch": [*VIT, f"method.name={PLUGINS}:FillsInAndContrasts"],
    "the same on a frozen backbone": [
        *VIT,
        f"method.name={PLUGINS}:FillsInAndContrasts",
        "optim.freeze_backbone_epochs=0.25",
    ],
    "dropout of every kind in a ViT": [
        *VIT,
        *METHODS["dino"],
        *(f"model.args.{kind}_rate=0.2" for kind in ("drop", "attn_drop", "proj_drop", "pos_drop")),
        "model.args.patch_drop_rate=0",
        "model.args.drop_path_rate=0.2",
    ],
}
WITH_BATCH_NORM = {
    "ghostnet": ["model.backbone=timm/ghostnet_050", "views.size=32", "train.batch_size=8"],
    "rexnet": ["model.backbone=timm/rexnet_100", "model.args.depth_mult=0.3", "train.batch_size=8"],
    "recomputed": [f"model.backbone={PLUGINS}:Recomputing", *METHODS["dino"], "train.chunk_size=5"],
}


def all_cases(world, *more):
    cases = {name: [*case, *more] for name, case in CASES.items()} | WITH_BATCH_NORM
    return {
        name: trained(bare_step(world, *EXACT, *case, "optim.lr=1e-4"))
        for name, case in cases.items()
    }


def test_own_passes_and_dropout_are_the_same_on_any_layout():
    alone = all_cases(World(CPU))
    assert_close(on_ranks(2, all_cases, "train.chunk_size=5"), [alone] * 2, rtol=0, atol=1e-8)
    assert all(alone[name]["method.token"].any() for name in list(CASES)[:3])
    plain = [*EXACT, *WITH_BATCH_NORM["recomputed"], "model.args.recomputes=false", "optim.lr=1e-4"]
    kept = trained(bare_step(World(CPU), *plain))
    for name in ("backbone.0.weight", "backbone.1.weight"):
        assert_close(alone["recomputed"][name], kept[name], rtol=0, atol=1e-12)


def test_recomputed_dropout_gets_the_gradient_of_its_own_masks():
    step = bare_step(
        World(CPU), *EXACT, f"model.backbone={PLUGINS}:Recomputing", "model.args.dropout=0.5"
    )
    masks = []
    step.state.network.backbone[3].register_forward_hook(lambda *call: masks.append(call[2] == 0))
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        step(random_batch(step))
    assert len(masks) == 4 and not torch.equal(*masks[:2])
    assert_close(masks[:2], masks[:1:-1])


def test_a_dropped_step_changes_nothing():
    step = bare_step(World(CPU), *METHODS["dino"], "train.chunk_size=5")
    before, passes = copy.deepcopy(step.state.network.state_dict()), iter(range(4))
    with pytest.raises(StopIteration):
        step(random_batch(step), lambda: next(passes))
    assert step.state.is_whole and step.state.step == 0
    assert_close(step.state.network.state_dict(), before, rtol=0, atol=0)


@given(st.integers(2, 60), st.integers(1, 7), st.integers(1, 9), st.booleans())
def test_chunks_hold_each_image_once_in_one_shape(batch, ranks, count, apart):
    counts = World(CPU, size=min(ranks, batch)).shares(batch).counts
    each = [Chunks(Shares(counts, rank), count, 3, apart=apart) for rank in range(len(counts))]
    assert len({(plan.length, plan.has_padding) for plan in each}) == 1
    for chunks in each:
        for view in range(3):
            places = chunks.places[view][chunks.present[view]]
            assert places[chunks.rows[view]].tolist() == list(range(len(places)))
            numbers = chunk_of(places + chunks.shares.own.start, view * apart, count)
            assert numbers.tolist() == np.repeat(range(count), chunks.counts[view]).tolist()
