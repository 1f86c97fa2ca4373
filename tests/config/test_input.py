"""Settings from Python, and those that are absurd."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dist_ssl.config import text
from dist_ssl.config.changes import check_changes, flatten
from dist_ssl.config.fields import local_path, path_or_bucket
from dist_ssl.config.loading import config_name, load_config, stored_config
from dist_ssl.config.trees import followed_by
from dist_ssl.errors import UserError


class Blur:
    def __call__(self, crop):
        return crop


def test_python_values_mean_what_their_text_does():
    nested = {"base": "demo", "optim": {"lr": np.float64(0.5)}, "views": {"blur": (1, 0.5)}}
    overrides = {
        "data.train": Path("photos"),
        "train.steps": np.int64(7),
        "views.mean": np.array([0.5, 0.25, 0]),
        "model.args.widths": (np.int32(1), 2),
        "model.args.name": "1e3",
    }
    typed = ["optim.lr=0.5", "views.blur=[1,0.5]", "data.train=photos", "train.steps=7"]
    typed += ["views.mean=[0.5,0.25,0]", "model.args={widths: [1, 2], name: '1e3'}"]
    assert load_config(nested, overrides) == load_config("demo", typed)
    assert nested["base"] == config_name(nested) == "demo"


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (text.dump, "dist_ssl.config.text:dump"),
        (lambda crop: crop, f"{__name__}:<lambda>"),
        (functools.partial(text.dump), "dist_ssl.config.text:<partial dump>"),
        (Blur(), f"{__name__}:<Blur object>"),
    ],
)
def test_a_transform_is_saved_by_name_and_fixed(function, name):
    config = load_config({}, {"views.transform": function})
    assert config.views.transform is function
    assert config.saved()["views"]["transform"] == name
    saved = stored_config(config.saved())
    assert check_changes(saved, config) == []
    with pytest.raises(UserError, match=r"views\.transform was"):
        check_changes(saved, load_config({}))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.args", {"layer": object()}),
        ("views.transform", "blur"),
        ("train.epochs", 1e308),
        ("optim.lr", 10**400),
        ("seed", 10**5000),
        ("data.workers", 10**6),
        ("method.out_dim", 2**62),
        ("data.train", Path("s3://bucket/shards")),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_wrong_python_value_is_named(key, value):
    with pytest.raises(UserError, match=f"^{key}: "):
        load_config({}, {key: value})


def test_no_setting_takes_a_number_that_would_overflow():
    only_compared = {"optim.clip_grad_norm", "optim.freeze_backbone_epochs"}
    only_compared.add("checkpoint.every_minutes")
    for key, default in flatten(load_config({}, ["method.name=dino"])).items():
        for number in ("1e308", "-1e308", "9" * 5000):
            value = (
                f"[{','.join([number] * len(default))}]" if isinstance(default, list) else number
            )
            try:
                taken = flatten(load_config({}, ["method.name=dino", f"{key}={value}"]))[key]
            except UserError as error:
                assert key in str(error) and len(str(error)) < 600
            else:
                first = taken[0] if taken and isinstance(taken, list) else taken
                assert key in only_compared or not isinstance(first, int | float), key


@pytest.mark.parametrize("key", ["run_dir", "model.init", "train.branch_from", "data.cache_dir"])
def test_a_url_is_not_taken_for_a_path(key):
    odd = ("https://host/run", Path("gs://b/run"), "s3://b/../run", "s3://", "s3://key:word@b/run")
    for url in odd:
        with pytest.raises(UserError, match=f"{key}: .*(on a disk|s3://bucket/name)"):
            load_config({}, {key: url})
        with pytest.raises(UserError, match=r"OUT: .*(on a disk|s3://bucket/name)"):
            path_or_bucket(url, "OUT")
    if key != "data.cache_dir":
        assert flatten(load_config({}, {key: "s3://b/run/"}))[key] == "s3://b/run"
    with pytest.raises(UserError, match=r"OUT must be on a disk.*://bucket/run"):
        local_path("s3://bucket/run", "OUT")
    assert flatten(load_config({}, {key: "file:///a/b:c"}))[key] == "/a/b:c"
    assert local_path("~/a", "OUT") == Path.home() / "a"


def test_an_alias_bomb_is_refused(tmp_path):
    lines = [f"a0: &a0 {'x' * 19_000}"]
    lines += [f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]" for n in range(4)]
    (tmp_path / "bomb.yaml").write_text("\n".join([*lines, "seed: [*a4, *a4, *a4]"]))
    with pytest.raises(UserError, match="each use of an alias"):
        load_config(tmp_path / "bomb.yaml")


def test_mistakes_are_found_before_torch_is_imported():
    script = """
import contextlib, sys
from dist_ssl.config.loading import build_data, load_config
from dist_ssl.config.trees import followed_by
from dist_ssl.errors import UserError
for mistake in ("optim.lr=fast", "views.sise=3", "method.name=dinno", "run_dir=http://a/b"):
    with contextlib.suppress(UserError):
        load_config("demo", [mistake])
assert build_data("/photos", ["data.retries=1"]).train == ["/photos"]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_settings_meant_for_another_method_are_named():
    lines = load_config("cifar10/quick", ["method.hidden_dim=64", "method.name=dino"])
    lines = {line.split()[0]: line for line in lines.inherited_settings()}
    assert "is 128" in lines["method.out_dim"] and "default is 65536" in lines["method.out_dim"]
    assert lines.keys() == {
        "method.out_dim",
        "method.temperature",
        "views.min_scale",
        "views.jitter",
        "views.blur",
    }
    assert load_config("cifar10/dino").inherited_settings() == []


def test_a_presets_value_was_not_chosen():
    config = load_config({"base": "adapt", "optim": {"lr": 1e-3}}, ["train.epochs=3"])
    for meaning in config.meanings():
        assert meaning.was_chosen("optim.lr") and meaning.was_chosen("train.epochs")
        assert not meaning.was_chosen("train.batch_size") and not meaning.was_chosen("seed")


def test_later_overrides_win_in_either_form():
    for first in (
        ["model.args={}", "model.args.depth=2", "seed=010"],
        {"model.args.a": 1, "seed": 10},
    ):
        config = load_config("imagenet/dino", followed_by(first, {"model.args": {}}))
        assert config.model.args == {} and config.seed == 10
