"""Each setting in turn gets another value. That must show in the run, or be refused by name.

A new setting needs no entry here if another value can be guessed, and shows in the plain run.
"""

import hashlib
import itertools
import json
import os
import shutil
import typing
from functools import cache

import numpy as np
import pytest
import safetensors.torch
import yaml

import dist_ssl
from dist_ssl.config.changes import flatten
from dist_ssl.config.loading import load_config
from dist_ssl.config.methods import BUILT_IN, settings_class
from dist_ssl.config.schema import SECTIONS
from dist_ssl.config.trees import dotted
from dist_ssl.runs import checkpoints
from dist_ssl.runs.reporting.report import Report
from tests.rigs import files, scenes
from tests.rigs.jobs import Job
from tests.rigs.plugins import Small
from tests.rigs.runs import METHODS, TEACHER, TINY

# These say how the work is done, or serve other commands. They must be in the config that the job
# runs with, and change no weight. Each has a test of its own for what it does.
LEAVE_NO_TRACE = {
    **{"data.workers": "auto", "data.max_bad_share": 0.5, "data.allow_flat": True},
    **{"data.cache_dir": "/tmp/unused", "data.cache_size": 10**9, "data.retries": 2},
    **{"data.stall_seconds": 9, "train.timeout": 99, "train.compile": False, "train.replay": False},
    **{"checkpoint.outage_minutes": 1, "checkpoint.every_minutes": 99, "eval.batch_size": 7},
    **{"eval.probe_epochs": 2, "eval.focal_gamma": 1, "eval.part_size": 9, "wandb.images": True},
    **{"eval.patches": True, "eval.maps": "/tmp/unused"},
    **{"wandb.mode": "disabled", "wandb.artifact": True, "wandb.tags": ["a"]},
    **{f"wandb.{name}": "a" for name in ("project", "entity", "name", "group")},
}
# What makes a run a resume, a branch or a continuation, and two that the methods' tests cover.
NOT_TRIED = {
    "train.branch_from",
    "train.continue_from",
    "model.grad_checkpointing",
    "method.teacher_cache",
    # These count only with two towers, and are tried with them.
    *("data.text_field", "eval.text_field", "eval.prompts"),
    # And these only with masks.
    *("data.mask_field", "data.mask_classes"),
}
FOLLOW_THE_METHOD = {"views.main_crops", "method.head_batch_norm", "method.out_dim"}
FOLLOW_THE_METHOD |= {"method.hidden_dim"}
VIT = {
    "model.backbone": "timm/test_vit",
    "model.args": {"depth": 1, "patch_size": 8, "embed_dim": 16},
}
PLAIN = {
    **{"model.backbone": "tests.rigs.plugins:Small", "train.steps": 4, "train.batch_size": 6},
    **{"eval.every_epochs": 0, "log.pictures": False, "optim.warmup_epochs": 0.4},
}


def darker(image):
    return image // 2


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The settings under which others count, and the values that cannot be guessed."""
    folder, random = tmp_path_factory.mktemp("inputs"), np.random.default_rng(0)
    photos, test_photos = (
        files.write_photos(folder / f"{seed}", 12, first_seed=seed) for seed in (0, 99)
    )
    (tiles := folder / "tiles").mkdir()
    members = []
    for number in range(12):
        np.save(tiles / f"{number}.npy", random.integers(0, 200, (12, 12, 3)).astype(np.uint16))
        views = (files.encode(files.picture(2 * number + side)) for side in (0, 1))
        members += zip((f"{number}.a.png", f"{number}.b.png"), views, strict=True)
        members.append((f"{number}.json", json.dumps({"x": number % 2, "y": number % 3}).encode()))
    (folder / "two.tar").write_bytes(files.tar_bytes(members))
    weights = {
        f"{part}.{key}": tensor for part in "ab" for key, tensor in Small().state_dict().items()
    }
    safetensors.torch.save_file(weights, both := folder / "both.safetensors")
    safetensors.torch.save_file(Small().state_dict(), one := folder / "one.safetensors")
    two = {"data.train": str(folder / "two.tar"), "data.member": ["a.png"]}
    values = scenes.noise((72, 72, 3))
    values[:24] = 0
    scenes.write_scene(folder / "scene.tif", values, overviews=[2], nodata=0)
    scene = {"data.train": str(folder / "scene.tif"), "data.tile": 12}
    scored = {"eval.train": str(photos), "eval.every_epochs": 2}
    beside = {
        "data.bands data.value_range data.no_data data.as_photos": {"data.train": str(tiles)},
        "data.tile data.tile_stride data.tile_level data.keep_blank": scene,
        "data.member": two,
        "data.pairs": two | {"data.member": ["a.png", "b.png"]},
        "data.label_field": two | {"method.name": "supcon", "data.label_field": "x"},
        "eval.label_field eval.k": two
        | scored
        | {"eval.train": two["data.train"], "eval.label_field": "x"},
        "eval.train eval.test eval.fit log.pictures": scored,
        "log.health": {"eval.every_epochs": 2},
        "views.small_crops views.small_size views.small_min_scale": of_method("lejepa"),
        "views.token_drop model.freeze_patch_embedding": VIT,
        "model.zero_init_residual": {"model.backbone": "resnet18_cifar", "views.size": 4},
        "model.init_prefix": {"model.init": str(both), "model.init_prefix": "a."},
        "optim.layer_decay": {"model.backbone": "convnet"},
        "optim.trust": {"optim.name": "lars"},
        "train.epochs": {"train.steps": None, "train.epochs": 2},
        "checkpoint.keep": {"checkpoint.every_steps": 1},
    }
    values = {
        **{"data.train": str(photos), "data.member": ["b.png"], "data.label_field": "y"},
        **{"data.bands": [2, 0, 1], "data.value_range": [0, 100], "data.no_data": [7]},
        **{"data.tile_level": 1},
        **{"data.skip_shards": ["001.tar"], "views.start_size": 8, "views.small_size": 12},
        **{"views.mean": [0.1] * 3, "views.std": [0.5] * 3, "views.colour": False},
        **{"views.transform": f"{__name__}:darker", "views.main_crops": 1},
        **{"model.backbone": "convnet", "model.args": {"width": 4}, "model.init": str(one)},
        **{
            "model.init_prefix": "b.",
            "method.name": "dcl",
            "method.teacher_size": 24,
            "method.out_dim": 12,
        },
        **{"method.teacher": str(TEACHER.parent.with_name("2") / "run")},
        **{"optim.final_lr": 1e-4, "optim.final_weight_decay": 0.5, "optim.clip_grad_norm": 1e-6},
        **{"optim.warmup_epochs": 1.4, "optim.freeze_backbone_epochs": 1.5, "train.epochs": 3},
        **{"train.chunk_size": 3, "train.stop_at_step": 3, "train.precision": "fp64"},
        **{"checkpoint.every_steps": 3, "checkpoint.milestones": 4, "log.profile_at_step": 4},
        **{"eval.train": str(test_photos), "eval.test": str(test_photos), "eval.label_field": "y"},
        **{"eval.every_epochs": 2, "eval.k": 1, "method.freeze_prototypes_epochs": 1.5},
    }
    return {key: own for keys, own in beside.items() for key in keys.split()}, values


def of_method(name):
    pairs = (setting.split("=") for setting in METHODS[name])
    return {key: yaml.safe_load(text) for key, text in pairs}


def guess_another(value, field):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int) or value is None:
        return (value or 8) + 1
    if isinstance(value, float):
        return value / 2 or 0.4
    if isinstance(value, list):
        return [guess_another(item, field) for item in value]
    return next(choice for choice in typing.get_args(field.annotation) if choice != value)


class Runs:
    """Each gives what it has left that a setting could show in, or the words of its refusal."""

    def __init__(self, folder, shards):
        self._folders = (folder / str(number) for number in itertools.count())
        self._plain = {**PLAIN, "data.train": str(shards)}
        self._settings = cache(lambda it: flatten(load_config(TINY, self._plain | json.loads(it))))
        self._parent, self._unchanged = cache(self._new_parent), cache(self._run)

    def settings(self, beside):
        return self._settings(json.dumps(beside))

    def unchanged(self, way, beside):
        return self._unchanged(way, json.dumps(beside))[0]

    def changed(self, way, beside, change):
        return self._run(way, json.dumps(beside), change)

    def _new_parent(self, beside):
        own = {"run_dir": next(self._folders), "train.stop_at_step": 1}
        return dist_ssl.train(TINY, self._plain | json.loads(beside) | own).path

    def _run(self, way, beside, change=None):
        run = next(self._folders)
        if way == "new":
            config, own = TINY, self._plain | json.loads(beside)
        else:
            parent = self._parent(beside)
            config, own = parent / "config.yaml", {} if way == "resume" else {way: parent}
            if way == "resume":
                shutil.copytree(parent, run)
        try:
            rows = dist_ssl.train(config, {**own, "run_dir": run, **(change or {})}).metrics
        except dist_ssl.UserError as refusal:
            assert change, refusal
            return str(refusal)
        weights = max(checkpoints.saved(run).values()) / checkpoints.MODEL
        timed = ("images_per_s", "data_wait")
        return {
            "weights": hashlib.sha256(weights.read_bytes()).hexdigest(),
            "rows": [
                {key: value for key, value in row.items() if key not in timed} for row in rows
            ],
            "files": sorted(str(path.relative_to(run)) for path in run.glob("*/*")),
        }, dotted(yaml.safe_load((run / "config.yaml").read_text()))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    shards = files.write_shards(tmp_path_factory.mktemp("few"), [5, 8])
    with pytest.MonkeyPatch.context() as patch:  # These would take a third of the time.
        patch.setattr(Report, "write", lambda *_: None)
        patch.setattr(os, "fsync", lambda _: None)
        yield Runs(tmp_path_factory.mktemp("runs"), shards)


def all_settings(inputs, way):
    """Each one's key, field, and the settings beside which it counts."""
    yield "seed", None, {}
    for section, kind in SECTIONS.items():
        for name, field in kind.model_fields.items():
            key = f"{section}.{name}"
            if section != "method" or name == "name":
                yield key, field, inputs[0].get(key, {})
    # What goes on from a checkpoint refuses all of `method` by one rule.
    # Those that need captions are in tests/methods/test_two_towers.py.
    # Those of `segment` are the same as those of `classify`.
    on_images = [name for name in BUILT_IN if name not in ("clip", "siglip", "segment")]
    for method in on_images if way == "new" else ("dinov2", "distill"):
        beside = of_method("distill-each-view" if method == "distill" else method)
        for name, field in settings_class(method).model_fields.items():
            if name != "name":
                yield f"method.{name}", field, beside


@pytest.mark.parametrize("way", ["new", "resume", "train.branch_from", "train.continue_from"])
def test_a_setting_shows_in_the_run_or_is_refused(runs, inputs, way):
    faults = []
    for key, field, beside in all_settings(inputs, way):
        if key in NOT_TRIED or key in LEAVE_NO_TRACE:
            continue
        value = inputs[1].get(key)
        if value is None:
            value = guess_another(runs.settings(beside)[key], field)
        after = runs.changed(way, beside, {key: value})
        if isinstance(after, str):
            if key not in after or (way == "new" and key not in FOLLOW_THE_METHOD):
                faults.append(f"{key}={value}: {after}")
        elif after[0] == runs.unchanged(way, beside):
            faults.append(f"{key}={value} is ignored beside {beside}")
    assert not faults, "\n".join(faults)

    after, used = runs.changed(way, {}, LEAVE_NO_TRACE)
    assert after == runs.unchanged(way, {}) and used.items() >= LEAVE_NO_TRACE.items()


@pytest.mark.parametrize(
    "idle",
    [
        {"optim.trust": 0.1},
        {"optim.name": "sgd", "optim.beta2": 0.9},
        {"optim.name": "lars", "optim.relative_lr": True},
        {"optim.name": "lars", "optim.decay_1d": True},
        {"model.init_prefix": "teacher."},
        {"model.zero_init_residual": True},
        {"views.small_size": 8},
        {"views.small_min_scale": 0.1},
    ],
)
def test_a_setting_that_counts_only_beside_another_is_refused_alone(runs, idle):
    assert f"{list(idle)[-1]} would have no effect" in runs.changed("new", {}, idle)


def test_other_commands_refuse_what_they_would_ignore(tmp_path, unbroken, photos):
    with pytest.raises(dist_ssl.UserError, match=r"eval\.k would have no effect"):
        dist_ssl.embed(unbroken, photos, tmp_path, {"eval.k": 3})
    with pytest.raises(dist_ssl.UserError, match=r"data\.train would have no effect"):
        dist_ssl.evaluate(unbroken, {"eval.train": photos, "data.train": photos})
    assert (
        "views.size would have no effect" in Job("pack", photos, tmp_path, "views.size=8").fails()
    )
