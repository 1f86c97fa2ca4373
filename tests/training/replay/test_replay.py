"""A replayed step is the ordinary one, bit for bit."""

from itertools import cycle

import pytest
import torch
from torch.testing import assert_close

from dist_ssl.distributed.world import World
from dist_ssl.training.replay.tape import Tape
from tests.rigs.gpu_stand_ins import Graphs
from tests.rigs.jobs import on_ranks
from tests.rigs.runs import METHODS
from tests.rigs.steps import AWKWARD, bare_step, python_launches, random_batch, trained

CPU = torch.device("cpu")
PLUGINS = "tests.rigs.plugins"
VIT = ["model.backbone=timm/test_vit", "views.size=32"]
VIT += ["model.args={depth: 1, embed_dim: 16, drop_path_rate: 0.3, proj_drop_rate: 0.1}"]
MOVING = ["train.steps=15", "optim.final_weight_decay=0.1", "optim.clip_grad_norm=1"]
MOVING += [f"model.backbone={PLUGINS}:Narrow"]
WAYS = [["train.chunk_size=4"], ["train.precision=bf16", "optim.name=muon"], []]
CASES = {
    **{name: [*METHODS[name], *way] for name, way in zip(METHODS, cycle(WAYS), strict=False)},
    "single images in chunks": [*METHODS["mae"], "train.chunk_size=4"],
    "idle ranks and every kind of draw": [*METHODS["byol"], *AWKWARD],
    "checkpointed": [*VIT, "model.grad_checkpointing=true", "views.token_drop=0.5"],
    "own passes": [*VIT, f"method.name={PLUGINS}:FillsIn", "train.chunk_size=5"],
    "own heads": [f"method.name={PLUGINS}:Dropping", "train.chunk_size=5"],
    "vicreg": ["method.name=examples.vicreg:VICReg"],
}
# Four steps frozen, then 16 px, 20 px and 24 px.
IN_FOUR_FORMS = ["optim.name=muon", "train.chunk_size=5", "optim.freeze_backbone_epochs=1"]
IN_FOUR_FORMS += ["views.size=24", "views.start_size=16", "train.steps=24"]


def course(world, settings, steps, prepare=lambda step: None):
    step = bare_step(world, *MOVING, *settings)
    prepare(step)
    results = [step(random_batch(step)) for _ in range(steps)]
    state = [results, step.state.network.state_dict(), step.state._moments()]
    return state, step.replayer.replayed_steps


def check_replays(world, settings, steps, replays, prepare=lambda step: None):
    ordinary, none = course(world, settings, steps)
    replayed, count = course(world, [*settings, "train.replay=true"], steps, prepare)
    assert (none, count) == (0, replays)
    assert_close(replayed, ordinary, rtol=0, atol=0, msg=lambda text: f"{settings}: {text}")


def check_all(world):
    for settings in CASES.values():
        check_replays(world, settings, 5, 2)
    check_replays(world, IN_FOUR_FORMS, 20, 1 + 1 + 5 + 1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_method_and_optimizer_with_chunks_growing_views_and_a_frozen_start(ranks):
    on_ranks(ranks, check_all)


def as_on_a_gpu(fails_at):
    def prepare(step):
        state = step.state

        def tensors():
            gradients = [
                weight.grad for weight in state.network.parameters() if weight.grad is not None
            ]
            return [*state.network.state_dict().values(), *state._moments().values(), *gradients]

        step.replayer.graphs = Graphs(tensors, fails_at)

    return prepare


def check_captures(world):
    settings = ["method.name=byol", f"model.backbone={PLUGINS}:Small", "train.chunk_size=7"]
    first = 3 if world.size == 1 else 12
    check_replays(world, settings, first + 2, 2, as_on_a_gpu(None))
    # At the start, after a pass that has moved statistics, in DDP's reduction, and in the update.
    for fails_at in (0, 2, 4, 6):
        own = fails_at if world.rank == world.size - 1 else None
        check_replays(world, settings, first + 2, 0, as_on_a_gpu(own))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_capture_that_fails_on_one_rank_changes_nothing_and_ordinary_steps_go_on(ranks):
    on_ranks(ranks, check_captures)


@pytest.mark.parametrize("method", ["simclr", "dinov2", "distill-once"])
def test_python_launches_few_operations_in_a_replayed_step(method):
    step = bare_step(World(CPU), *METHODS[method], "train.replay=true")
    ordinary = python_launches(step)
    trained(step, 2)
    assert python_launches(step) < 30 and ordinary > 200


def test_chunks_share_their_recordings():
    step = bare_step(World(CPU), "train.replay=true", "train.batch_size=24", "train.chunk_size=2")
    trained(step, 4)
    assert step.chunks.count == 12 and len(step.replayer._replays) == 8


def test_a_dropped_replay_changes_nothing():
    step = bare_step(World(CPU), *METHODS["dino"], "train.chunk_size=5", "train.replay=true")
    before, passes = trained(step, 4), iter(range(4))
    with pytest.raises(StopIteration):
        step(random_batch(step), lambda: next(passes))
    assert_close(step.state.network.state_dict(), before, rtol=0, atol=0)
    ordinary = bare_step(World(CPU), *METHODS["dino"], "train.chunk_size=5")
    assert_close(trained(step, 1), trained(ordinary, 5), rtol=0, atol=0)


def test_a_tape_follows_memory_and_frees_what_it_made():
    given, total = torch.arange(6.0), torch.zeros(3)

    def work():
        halves = (given * 2).view(2, 3)
        halves[0].add_(halves.view(torch.int32)[1] > 0)
        total.add_(halves.t().sum(1))
        return {"row": halves[0]}

    tape = Tape(work, CPU)
    given.copy_(torch.tensor([1.0, 1, 1, -1, 2, 3]))
    assert tape.replay()["row"].tolist() == [2, 3, 3] and tape.flaw is None
    assert total.tolist() == [7 + 0, 11 + 7, 15 + 9]
    assert len(tape._held) == 2 and sum(map(len, tape._freed)) == 4
