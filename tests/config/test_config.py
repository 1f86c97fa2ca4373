import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_ssl.config import text
from dist_ssl.config.loading import build_config, load_config, preset_names
from dist_ssl.errors import UserError
from dist_ssl.redaction import redact
from dist_ssl.training.schedule import Schedule

CLEAN = "seed: 10\noptim:\n  lr: 0.001\ntrain:\n  steps: 1000\nwandb:\n  name: café\n"


def load(tmp_path, content, *overrides):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_config(str(path), overrides)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        "---\n" + CLEAN + "eval:\n",
        CLEAN.replace("0.001", "1e-3").replace("1000", "1e3"),
        CLEAN.replace("0.001", "1.0E-03").replace("1000", "1.0e3"),
        CLEAN.replace("0.001", "'.001'").replace("1000", "1_000"),
        CLEAN.replace("seed: 10", "seed: 010"),
    ],
)
def test_a_file_as_people_save_it(tmp_path, variant):
    assert load(tmp_path, variant) == load(tmp_path, CLEAN)


@pytest.mark.parametrize("name", ["1e5", "2024", "1.10", "no", "2024-01-02", "007"])
def test_a_name_stays_text(tmp_path, name):
    assert load(tmp_path, f"wandb:\n  name: {name}").wandb.name == name
    assert load(tmp_path, "", f"wandb.name={name}").wandb.name == name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("seed: 1\nseed: 2", "line 2: the key seed is given twice"),
        ("optim:\n\tlr: 1", "line 2: YAML allows no tab"),
        ("seed:\xa01\nrun_dir: a", "no-break space"),
        ("train:\n  batchsize: 4", "nearest known key is train.batch_size"),
        ("lr: 1", "nearest known key is optim.lr"),
        ("optim.lr: 1", "nest it"),
        ("optim:\n  lr: fast", "optim.lr"),
        ("optim:\n  lr: 0,001", "optim.lr"),
        ("optim:\n  lr: nan", "optim.lr"),
        ("train:\n  steps: 10.000", "train.steps"),
        ("train:\n  steps: true", "train.steps"),
        ("train: 5", "train is a section"),
        ("views:\n  blur: [0.5]", "views.blur"),
        ("method:\n  temperature: 0", "method.temperature"),
        ("method:\n  name: byol\n  temperature: 0.2", "byol does not use method.temperature"),
        ("method:\n  name: simclr2", "simclr, byol"),
        ("data:\n  train: 'pipe:curl x'", "s3://"),
        ("base: config.yaml", "back to itself"),
        ("base: nothing", "cifar10/simclr"),
        ("a: &a [*a]", "alias"),
        ("- 1", "key: value"),
        ("name: caf\xe9".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        load(tmp_path, content)


def test_defaults_then_base_then_file_then_overrides(tmp_path):
    overrides = [
        "optim.lr=2",
        "data.train=~/s-{0..3}.tar",
        "method.name=byol",
        "method.temperature=null",
    ]
    config = load(tmp_path, "base: cifar10/simclr\nseed: 3\noptim:\n  lr: 1", *overrides)
    assert (config.seed, config.optim.lr, config.optim.name, config.views.size) == (3, 2, "sgd", 32)
    assert config.data.train == [f"{Path.home()}/s-{{0..3}}.tar"]
    assert (config.views.blur, config.views.solarize) == ((0, 0), (0, 0.2))


def test_another_method_drops_what_only_the_presets_method_uses():
    for name in ("lejepa", "mae", "byol"):
        method = load_config("cifar10/quick", [f"method.name={name}"]).method
        assert method.hidden_dim == 512 and not hasattr(method, "temperature")
    assert load_config("cifar10/quick", ["method.name=supcon"]).method.temperature == 0.2
    with pytest.raises(UserError, match=r"lejepa does not use method\.temperature"):
        load_config("cifar10/quick", ["method.temperature=0.2", "method.name=lejepa"])


def test_dino_has_small_crops_only_above_64_px():
    assert build_config({}, ["method.name=dino"]).views.sizes == [224] * 2 + [96] * 8
    assert build_config({}, ["method.name=dino", "views.size=64"]).views.sizes == [64, 64]


@given(
    st.text(st.characters(exclude_categories=["Cs"]), max_size=8)
    | st.sampled_from(["1e5", "None", "true"])
)
def test_a_saved_config_loads_as_it_was(tmp_path, name):
    tree = {"wandb": {"name": name}, "model": {"args": {"text": name, "rate": 1e-7, "flag": True}}}
    config = build_config(tree, ["model.args.depth=3"])
    assert load(tmp_path, text.dump(config.saved())) == config
    assert config.model.args["depth"] == 3


@pytest.mark.parametrize("name", preset_names())
def test_a_preset_loads_and_says_what_it_is(name):
    assert load_config(name).train.epochs > 0
    header = Path("configs", f"{name}.yaml").read_text()
    assert "Source:" in header and ("published" in header or "measured by us" in header)


def test_credentials_are_removed():
    assert (
        redact("see https://me:p@ss@host/a.tar?sig=x&b=2, then") == "see https://host/a.tar, then"
    )
    assert redact("url='http://h/a?token=abc'") == "url='http://h/a'"
    assert redact("s3://key:secret@bucket/a?.tar") == "s3://bucket/a?.tar"


def test_warmup_then_cosine():
    settings = ["optim.lr=0.1", "optim.lr_scaling=sqrt", "train.batch_size=1024", "train.epochs=11"]
    schedule = Schedule(build_config({}, [*settings, "optim.warmup_epochs=1"]), steps_per_epoch=4)
    assert [schedule.lr(step) for step in (0, 3, 4, 24)] == pytest.approx([0.05, 0.2, 0.2, 0.1])
    assert schedule.lr(43) == pytest.approx(0.1 * (1 + math.cos(math.pi * 39 / 40)))
