"""Ours and users' methods are built the same way, and get the same from the trainer."""

import inspect
import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dist_ssl
from dist_ssl import Encoded, FrozenTeacherSettings, Method, Output, UserError
from dist_ssl.config.loading import load_config, stored_config
from dist_ssl.config.methods import method_class
from dist_ssl.distributed.world import World
from dist_ssl.methods.byol import BYOL
from dist_ssl.methods.simclr import SimCLR
from tests.rigs.jobs import column, on_ranks
from tests.rigs.runs import METHODS, TEACHER, TINY, assert_same_state, train
from tests.rigs.steps import bare_step, random_batch, trained

CPU = torch.device("cpu")
QUIET = ["train.steps=2", "eval.every_epochs=0", "log.pictures=false"]


@pytest.mark.parametrize("settings", METHODS.values(), ids=METHODS)
def test_a_copy_of_a_built_in_method_is_that_method(settings, tmp_path, monkeypatch):
    ours = bare_step(World(CPU), *settings)
    kind, name = method_class(ours.state.config.method.name), f"copy_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text(inspect.getsource(sys.modules[kind.__module__]))
    monkeypatch.chdir(tmp_path)
    copied = bare_step(World(CPU), *settings, f"method.name={name}:{kind.__name__}")
    assert copied.state.config.views == ours.state.config.views
    assert_close(trained(copied), trained(ours), rtol=0, atol=0)


class Louder(BYOL):
    def __init__(self, feature_dim, gain=1.0, **settings):
        super().__init__(feature_dim, **settings)
        self.gain = gain


def test_a_subclass_has_its_parents_settings_and_arguments_of_its_own():
    name = f"method.name={__name__}:Louder"
    for key in ("method.teacher_momentum", "method.args.teacher_momentum"):
        step = bare_step(World(CPU), name, f"{key}=0.5", "method.args.gain=3")
        config, method = step.state.config, step.state.network.method
        assert (method.teacher_momentum, method.gain, config.views.solarize) == (0.5, 3, (0, 0.2))
        assert pickle.loads(pickle.dumps(config)) == config
    with pytest.raises(UserError, match=r"method\.teacher_momentum: .*less than or equal to 1"):
        load_config(TINY, [name, "method.teacher_momentum=2"])
    with pytest.raises(UserError, match=r"does not use method\.temperature"):
        load_config(TINY, [name, "method.temperature=1"])


def test_reading_a_stored_config_imports_no_method():
    saved = load_config(TINY, ["method.name=dist_ssl.methods.refine:Refine"]).saved()
    saved["method"] |= {"name": "not_installed:Refine", "out_dim": None}
    assert stored_config(saved).saved() == saved


class TwoViewsOfATeacher(Method):
    Settings = FrozenTeacherSettings

    def __init__(self, feature_dim, **settings):
        super().__init__()

    def suit_frozen_teacher(self, student, teacher):
        self.head = nn.Linear(student.pooled, teacher.pooled)

    def encode(self, networks, chunk, clock):
        predictions = self.head(networks.student(chunk.main).pooled)
        losses = 1 - F.cosine_similarity(predictions, chunk.targets.pooled)
        return Encoded(chunk.main.split(predictions), losses=chunk.main.split(losses))


@pytest.mark.parametrize("form", ["once", "each_view"])
def test_any_method_may_ask_for_a_frozen_teacher(tmp_path, shards, form):
    settings = [f"method.name={__name__}:TwoViewsOfATeacher", f"method.teacher={TEACHER}", *QUIET]
    settings += [f"method.teacher_pass={form}", "method.teacher_size=24", "train.precision=fp64"]
    settings += ["model.backbone=tests.rigs.plugins:Unnormed", f"data.train={shards}"]
    for name, size in (("whole", 14), ("chunked", 5)):
        dist_ssl.train(TINY, [*settings, f"run_dir={tmp_path / name}", f"train.chunk_size={size}"])
    assert_same_state(tmp_path / "whole", tmp_path / "chunked", 1e-10)


def test_metrics_and_dropout_in_heads_are_the_same_on_any_layout(tmp_path, shards):
    settings = ["method.name=tests.rigs.plugins:Dropping", "train.precision=fp64", *QUIET]
    settings += ["model.backbone=tests.rigs.plugins:Unnormed"]
    alone, spread = tmp_path / "alone", tmp_path / "spread"
    dist_ssl.train(TINY, [*settings, f"run_dir={alone}", f"data.train={shards}"])
    train(spread, shards, *settings, "train.chunk_size=5", ranks=3).succeeds()
    assert_same_state(alone, spread, 1e-10)
    assert column(spread, "brightness") == pytest.approx(column(alone, "brightness"), abs=1e-12)
    assert column(spread, "twice") == pytest.approx([2 * loss for loss in column(alone, "loss")])
    assert column(spread, "one") == [1, 1]


def test_a_metric_of_encode_is_the_mean_over_the_batchs_rows():
    step = bare_step(World(CPU), "method.name=tests.rigs.plugins:Dropping")
    brightness = step(random_batch(step)).metrics["brightness"]
    assert_close(brightness, step.inputs.chunk().main.images.mean())


class Measuring(SimCLR):
    def __init__(self, feature_dim, key, count, **settings):
        super().__init__(feature_dim, **settings)
        self.key, self.count = key, count

    def forward(self, views, teacher_views, clock):
        loss, projections, _ = super().forward(views, teacher_views, clock)
        return Output(loss, projections, {self.key: loss.expand(self.count)})


@pytest.mark.parametrize(
    ("args", "words"), [("{key: loss, count: 1}", "Rename it"), ("{key: a, count: 2}", "a scalar")]
)
def test_a_metric_that_cannot_be_logged_is_refused(tmp_path, shards, args, words):
    settings = [f"method.name={__name__}:Measuring", f"method.args={args}", *QUIET]
    with pytest.raises(UserError, match=words):
        dist_ssl.train(TINY, [*settings, f"run_dir={tmp_path}", f"data.train={shards}"])


class Sometimes(SimCLR):
    """Its second head is used in odd steps, and only by the rank that holds the first image."""

    def __init__(self, feature_dim, **settings):
        super().__init__(feature_dim, **settings)
        self.extra = nn.Parameter(torch.ones(()))

    def forward(self, views, teacher_views, clock):
        loss, projections, _ = super().forward(views, teacher_views, clock)
        if clock.step % 2 and clock.shares.rank == 0:
            loss = loss + self.extra**2 * len(clock.shares.counts)
        return Output(loss, projections)


def extra_weights(world):
    step = bare_step(world, f"method.name={__name__}:Sometimes", "train.precision=fp64")
    return [trained(step, 1)["method.extra"].item() for _ in range(4)]


def test_a_weight_moves_only_in_the_steps_in_which_some_rank_uses_it():
    alone = extra_weights(World(CPU))
    assert 1 == alone[0] > alone[1] == alone[2] > alone[3]
    assert on_ranks(2, extra_weights) == [pytest.approx(alone, abs=1e-12)] * 2
