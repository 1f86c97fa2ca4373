"""A step that a replay would freeze is never replayed."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dist_ssl import Output, UserError, all_gather
from dist_ssl.distributed.world import World
from dist_ssl.methods.simclr import SimCLR
from dist_ssl.training.replay.tape import Tape
from tests.rigs.jobs import column, on_ranks, status
from tests.rigs.runs import assert_same_state, train
from tests.rigs.steps import bare_step, trained

CPU = torch.device("cpu")
SMALL = "model.backbone=tests.rigs.plugins:Small"
CALLS = {"so far": 0}


class Weighted(SimCLR):
    """Its loss has a weight. Most of these change it only after the audit's steps."""

    def __init__(self, feature_dim, way, **settings):
        super().__init__(feature_dim, **settings)
        self.way, self.calls, self.counter, self.late = way, 0, itertools.count(), False
        self.register_buffer("seen", torch.zeros(()))
        CALLS["so far"] = 0

    def step_values(self, clock):
        self.late = self.way == "set_between_steps" and clock.step > 4
        return {"weight": 1 if clock.step < 5 else 0.5}

    def forward(self, views, teacher_views, clock):
        loss, projections, _ = super().forward(views, teacher_views, clock)
        return Output(loss * getattr(self, self.way)(clock, loss), projections)

    def staged(self, clock, loss):
        return clock.values["weight"]

    def clock_step(self, clock, loss):
        return 1 + (clock.step > 1000)

    def clock_cosine(self, clock, loss):
        return clock.cosine(1, 2)

    def clock_generator(self, clock, loss):
        return torch.rand((), generator=clock.generator())

    def attribute(self, clock, loss):
        self.calls += 1
        return 1 + (self.calls > 5)

    def iterator(self, clock, loss):
        return 1 + (next(self.counter) > 5)

    def global_count(self, clock, loss):
        CALLS["so far"] += 1
        return 1 + (CALLS["so far"] > 5)

    def set_between_steps(self, clock, loss):
        return 1 + self.late

    def replaced_buffer(self, clock, loss):
        self.seen = self.seen + 1
        return self.seen

    def python_random(self, clock, loss):
        return 1 + (random.random() > 2)

    def item(self, clock, loss):
        return 1 + (loss.item() < 0)

    def branch(self, clock, loss):
        return 2 if loss < 0 else 1

    def tolist(self, clock, loss):
        return 1 + (loss.tolist() < 0)

    def numpy(self, clock, loss):
        return 1 + float(loss.detach().numpy() < 0)

    def masked(self, clock, loss):
        return 1 + len(loss[None][loss[None] < 0])

    def upload(self, clock, loss):
        return torch.tensor([1.0, 2.0], device=loss.device).mean()

    def generator(self, clock, loss):
        return 1 + torch.randint(2, ())

    def last_rank_only(self, clock, loss):
        return loss.item() * 0 + 1 if clock.shares.rank else 1

    def asks_the_ranks(self, clock, loss):
        return 1 + all_gather(loss.detach()[None]).sum() * 0


def weighted(world, way, *more):
    return bare_step(
        world, SMALL, f"method.name={__name__}:Weighted", f"method.args.way={way}", *more
    )


CAUSES = {
    **dict.fromkeys(["clock_step", "clock_cosine", "clock_generator"], "reads the clock"),
    "attribute": r"keeps state in Python \(Weighted.calls in method\)",
    "iterator": "Weighted.counter",
    "global_count": "CALLS of ",
    "set_between_steps": "Weighted.late",
    "replaced_buffer": "Weighted.seen",
    "python_random": "generator of the module random",
    **dict.fromkeys(
        ["item", "branch", "tolist", "numpy", "masked"],
        r"reads a tensor's values into Python \(test_refusals.py, line \d+\)",
    ),
    "upload": "makes a tensor from values in Python",
    "generator": "draws from a generator",
}


@pytest.mark.parametrize(("way", "cause"), CAUSES.items(), ids=CAUSES)
def test_it_is_refused_with_the_cause_or_else_runs_as_it_is(way, cause, capsys):
    expected = trained(weighted(World(CPU), way), 7)
    with pytest.raises(UserError, match=f"train.replay: .*{cause}"):
        trained(weighted(World(CPU), way, "train.replay=true"), 7)
    step = weighted(World(CPU), way, "train.replay=true")
    step.replayer._insists = False
    assert_close(trained(step, 7), expected, rtol=0, atol=0)
    assert capsys.readouterr().err.count("The step is not replayed, since") == 1


def test_a_schedule_that_is_staged_is_replayed_with_each_steps_value():
    step = weighted(World(CPU), "staged", "train.replay=true")
    assert_close(trained(step, 7), trained(weighted(World(CPU), "staged"), 7), rtol=0, atol=0)
    assert step.replayer.replayed_steps == 4


def refusals(world):
    for way in ("last_rank_only", "asks_the_ranks"):
        step = weighted(world, way, "train.replay=true")
        with pytest.raises(UserError, match=r"test_refusals\.py, line") as refusal:
            trained(step, 5)
        assert refusal.value.shared and step.state.step == 2


def test_all_ranks_refuse_at_the_same_step():
    on_ranks(2, refusals)


def test_a_refused_run_keeps_its_steps_and_goes_on_without_replays(tmp_path, shards):
    settings = [SMALL, f"method.name={__name__}:Weighted", "method.args.way=clock_cosine"]
    refused, whole = tmp_path / "refused", tmp_path / "whole"
    message = train(refused, shards, *settings, "train.replay=true").fails()
    assert "reads the clock" in message and "test_refusals.py" in message
    assert status(refused)["state"] == "failed"
    assert "Resuming" in train(refused, shards, *settings, "train.replay=false").succeeds().stderr
    assert "replayed" not in train(whole, shards, *settings).succeeds().stderr
    assert column(refused, "loss") == column(whole, "loss")
    assert_same_state(refused, whole)


@pytest.mark.parametrize(
    ("work", "flaw"),
    [
        (lambda rows: rows + torch.arange(3).to("meta"), "makes a tensor from values"),
        (lambda rows: F.softmax(rows * 2 + torch.arange(3, device="meta"), 0), None),
    ],
)
def test_on_another_device_a_copy_from_the_host_is_a_flaw(work, flaw):
    rows = torch.ones(3, device="meta")
    found = Tape(lambda: work(rows), rows.device).flaw
    assert flaw in found if flaw else found is None


def test_two_tapes_differ_in_their_numbers_operations_and_memory():
    first, second = torch.ones(2), torch.ones(2)
    tape = Tape(lambda: first * 2.0, CPU)
    assert tape.difference(Tape(lambda: first * 2.0, CPU)) is None
    assert "other numbers" in tape.difference(Tape(lambda: first * 2.5, CPU))
    assert "other operations" in tape.difference(Tape(lambda: (first * 2.0).neg(), CPU))
    assert "makes or replaces" in tape.difference(Tape(lambda: second * 2.0, CPU))
