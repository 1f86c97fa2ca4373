"""Runs that an earlier release began go on under the same command.

`released/presets.json` has what each preset and method resolved to in 0.1.0, and `released/runs`
a default folder as 0.1.0 wrote it, but for its absolute paths. Never make them again.
"""

import json
import shutil
from pathlib import Path

import pytest

from dist_ssl.config import trees
from dist_ssl.config.changes import as_begun, check_changes, flatten
from dist_ssl.config.loading import load_config, stored_config
from dist_ssl.errors import UserError
from dist_ssl.runs import checkpoints, folder
from tests.rigs.jobs import ROOT, Job, status

RELEASED = Path(__file__).with_name("released")
PRESETS = json.loads((RELEASED / "presets.json").read_text())
FOLDER = "runs/imagenet-simclr-552410ae48"
SETTINGS = [
    "model.backbone=tests.rigs.plugins:Small",
    "views.size=16",
    "method.hidden_dim=8",
    "method.out_dim=4",
    "train.batch_size=8",
    "train.steps=6",
    "optim.warmup_epochs=0",
    "train.precision=fp64",
    "data.workers=0",
    "wandb.mode=disabled",
    "checkpoint.milestones=0",
    "log.pictures=false",
]


def released(name, changes=None):
    flat = PRESETS["common"] | PRESETS["differences"][name] | (changes or {})
    if flat["method.name"] != "simclr":
        own = flatten(load_config({"method": {"name": flat["method.name"]}}))
        flat = {key: value for key, value in flat.items() if key in own}
    return flat, stored_config(trees.merge({}, *trees.of_overrides(flat)))


@pytest.mark.parametrize("name", PRESETS["differences"])
def test_each_released_command_keeps_its_values(name):
    """If this fails, config/former.yaml lacks the value that a preset or a default had."""
    flat, saved = released(name)
    wanted = load_config({}, [name]) if "=" in name else load_config(name)
    begun, lines = as_begun(saved, wanted)
    assert flatten(begun).items() >= flat.items()
    assert begun == saved and "that this run began with" in lines[0]
    assert as_begun(wanted, wanted) == (wanted, [])


def test_what_the_user_changes_is_still_refused_and_named_alone():
    _, saved = released("imagenet/simclr", {"optim.lr": 0.5})
    for settings in (["optim.lr=0.6"], []):
        begun, _ = as_begun(saved, load_config("imagenet/simclr", settings))
        with pytest.raises(UserError, match=r"settings: optim.lr was 0.5 and is now [\d.]+\. "):
            check_changes(saved, begun)
    wanted = load_config("imagenet/simclr", ["optim.lr=0.5", "model.zero_init_residual=true"])
    with pytest.raises(UserError, match="zero_init_residual was False"):
        check_changes(saved, as_begun(saved, wanted)[0])


def test_small_crops_keep_the_size_that_they_began_with():
    backbone = {"model.backbone": "timm/vit_small_patch14_dinov2"}
    _, saved = released("imagenet/dino", backbone)
    wanted = load_config({"base": ROOT / "configs/imagenet/dino.yaml"}, backbone)
    assert wanted.views.sizes[-1] == 98
    assert as_begun(saved, wanted)[0].views.sizes[-1] == 96


def test_a_stored_value_that_is_refused_today_does_not_shut_the_run():
    _, saved = released("demo", {"run_dir": "https://host/run", "eval.probe_epochs": 10**9})
    assert saved.run_dir is None and saved.train.epochs == 20


def test_a_default_folder_is_known_by_what_it_holds(tmp_path, monkeypatch):
    shutil.copytree(RELEASED / "runs", tmp_path / "runs")
    shutil.copytree(tmp_path / FOLDER, tmp_path / "runs/imagenet-simclr-0000-my-copy")
    (tmp_path / "runs/imagenet-simclr-0000000000").mkdir()
    monkeypatch.chdir(tmp_path)

    def found(*settings):
        config = load_config(
            "imagenet/simclr", [*SETTINGS, "data.train=/example/shards", *settings]
        )
        return folder.earlier_default(config, "imagenet-simclr", lambda _: ())

    assert found("seed=1") is None and found("data.train=/other") is None
    assert found("log.every_steps=3") == str(tmp_path / FOLDER)
    (tmp_path / FOLDER / folder.CONFIG).unlink()
    assert found() == str(tmp_path / FOLDER)


def test_a_released_run_resumes_and_branches_under_a_changed_preset(tmp_path):
    shutil.copytree(RELEASED / "runs", tmp_path / "runs")
    command = ["train", "imagenet/simclr", f"data.train={ROOT}/tests/stored/1/shards", *SETTINGS]
    branch = [f"train.branch_from={FOLDER}", "run_dir=branch", "optim.lr=0.1"]
    for settings, word, run in ((branch, "Branching", "branch"), ([], "Resuming", FOLDER)):
        said = Job(*command, *settings, cwd=tmp_path).succeeds().stderr
        assert word in said and "model.zero_init_residual=False (now True)" in said
        assert status(tmp_path / run)["state"] == "finished"
        assert not checkpoints.read_newest(tmp_path / run).config().model.zero_init_residual
    assert len(list((tmp_path / "runs").iterdir())) == 1
