"""Muon, growing views, small crops and token dropping, together."""

import os
from collections import Counter

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import dist_ssl
from dist_ssl.compiling import Compiler
from dist_ssl.config.schema import Views
from dist_ssl.data.views.growth import sizes_by_stage
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from tests.rigs.jobs import column, on_ranks
from tests.rigs.runs import METHODS, TINY, assert_same_state, train
from tests.rigs.steps import QUICK_BACKEND, bare_step, random_batch, trained

CPU = torch.device("cpu")
# The small crops share a pass with the main views in the first stage, and only then.
FAST = ["optim.name=muon", "views.size=32", "views.start_size=16", "train.steps=6"]
FAST += ["views.small_crops=1", "views.small_size=16"]
VIT = ["model.backbone=timm/test_vit", "model.args={depth: 1, patch_size: 8, embed_dim: 16}"]
DROPS = [*VIT, "views.token_drop=0.5"]


@pytest.mark.parametrize(
    ("settings", "chunks"),
    [(["train.chunk_size=5"], []), ([*DROPS, "method.name=mocov3"], ["train.chunk_size=4"])],
    ids=["convnet", "vit"],
)
def test_any_layout_with_pauses_at_a_stages_edge_and_inside_one(tmp_path, shards, settings, chunks):
    settings = [*FAST, *settings, "train.precision=fp64"]
    alone, moved = tmp_path / "alone", tmp_path / "moved"
    assert "16, 24, 32 px" in train(alone, shards, *settings).succeeds().stderr
    for stop, ranks, workers in ((2, 3, 0), (3, 1, 0), ("null", 2, 1)):
        pause = [f"train.stop_at_step={stop}", f"data.workers={workers}"]
        train(moved, shards, *settings, *chunks, *pause, ranks=ranks).succeeds()
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), abs=1e-8)
    assert_same_state(alone, moved, 1e-8)


def test_chunks_move_a_run_no_further_than_the_last_bit_of_its_first_weights_does():
    settings = [*FAST, *VIT, "train.precision=fp64", "optim.lr=3e-2"]
    whole, nudged = (bare_step(World(CPU), *settings) for _ in range(2))
    for weight in nudged.state.network.parameters():
        weight.data = weight.data.nextafter(weight.data * 2)
    chunked = bare_step(World(CPU), *settings, "train.chunk_size=3")
    first, *others = (trained(step, 6) for step in (whole, chunked, nudged))
    by_chunks, by_a_bit = (
        max((other[key] - first[key]).abs().max() for key in other) for other in others
    )
    assert 1e-8 < by_chunks < 10 * by_a_bit < 1e-4
    # The head's batch norm takes this bias off again, so its gradient is nothing but rounding.
    gradient = whole.state.network.backbone.norm.bias.grad.abs().max()
    assert 0 < gradient < 1e-11 and first["backbone.norm.bias"].abs().max() > 1e-8


def noting_its_side(view):
    os.write(1, f"{len(view)} ".encode())
    return view


def test_a_resume_is_bit_for_bit_and_the_loader_cuts_each_stages_size(tmp_path, shards):
    settings = [*FAST, "train.precision=bf16", f"views.transform={__name__}:noting_its_side"]
    whole, paused = tmp_path / "whole", tmp_path / "paused"
    sides = Counter(train(whole, shards, *settings, ranks=2).succeeds().stdout.split())
    assert [sides[side] / 14 for side in ("16", "24", "32")] == [2 * 2 + 6, 2 * 2, 2 * 2]
    for stop in (4, "null"):
        train(paused, shards, *settings, f"train.stop_at_step={stop}", ranks=2).succeeds()
    assert_same_state(whole, paused)


@pytest.mark.parametrize(
    ("start", "size", "patch", "sides"),
    [
        (128, 224, None, [128, 176, 224]),
        (98, 224, 14, [98, 168, 224]),
        (16, 32, 16, [16, 32]),
        (31, 32, None, [31, 32]),
        (None, 30, None, [30]),
    ],
)
def test_stages(start, size, patch, sides):
    views = Views(size=size, start_size=start, small_crops=1, small_size=8)
    assert sizes_by_stage(views, patch) == [[side, side, 8] for side in sides]


def test_a_short_run_still_ends_at_full_size():
    step = bare_step(World(CPU), *FAST, "train.steps=2")
    assert [step.sizes.at(number)[0] for number in range(2)] == [24, 32]


def test_the_student_gets_a_new_half_of_each_views_patches_and_the_teacher_all():
    step = bare_step(World(CPU), *DROPS, "views.size=32", "method.name=byol")
    network, whole, given = step.state.network, [], []
    network.backbone.pos_drop.register_forward_hook(lambda *call: whole.append(call[2]))
    for vit in (network.backbone, network.teacher):
        vit.norm_pre.register_forward_hook(lambda *call: given.append(call[2]))
    step(random_batch(step))
    assert [views.shape[1] for views in given] == [1 + 8, 1 + 16]
    kept = (given[0][:, :, None] == whole[0][:, None]).all(3).any(1)
    assert kept[:, 0].all() and (kept.sum(1) == 9).all()
    assert len(kept.unique(dim=0)) == 28 and kept.any(0).all()


def test_on_meta_nothing_is_read():
    step = bare_step(World(torch.device("meta")), *FAST, *DROPS, "train.steps=3")
    assert all(step(random_batch(step)).loss.is_meta for _ in range(3))


COMPILED = [*FAST, *DROPS, "train.precision=fp64", "views.start_size=24", "train.steps=4"]


def compiled_run(world):
    step, counter, graphs = (
        bare_step(world, *COMPILED),
        CompileCounterWithBackend(QUICK_BACKEND),
        [],
    )
    step.compiler = Compiler(backend=counter, fullgraph=True)
    for _ in range(4):
        expects, before = step.compiles_next, counter.frame_count
        state = trained(step, 1)
        graphs.append((expects, counter.frame_count > before))
    return state, graphs


def test_only_a_stages_first_step_compiles_and_gives_eager_results():
    ((state, graphs),) = on_ranks(1, compiled_run)
    assert graphs == [(True, True), (False, False)] * 2
    assert_close(state, trained(bare_step(World(CPU), *COMPILED), 4), rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["views.start_size=17"], r"start_size \(17\) must not exceed views.size \(16\)"),
        (["method.name=examples.vicreg:VICReg", "views.small_crops=2"], "takes two views"),
        ([*VIT, "views.start_size=12"], "Set views.start_size to 8 or 16"),
        ([*DROPS, "views.token_drop=1"], "less than 1"),
        ([*METHODS["dinov2"], "views.token_drop=0.5"], "Set views.token_drop=0"),
    ],
)
def test_mistakes(tmp_path, shards, settings, words):
    with pytest.raises(UserError, match=words):
        dist_ssl.train(TINY, [f"run_dir={tmp_path}", f"data.train={shards}", *settings])
