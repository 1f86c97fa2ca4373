"""What a launch does with the folder that it finds."""

import re
import shutil

import pytest
import yaml

from dist_ssl.config.loading import load_config
from dist_ssl.runs import checkpoints
from dist_ssl.runs.reporting.verdict import too_short
from dist_ssl.storage.disk import Disk
from tests.rigs import files
from tests.rigs.jobs import Job, column, rows, status
from tests.rigs.runs import TINY, assert_same_state, contents, train


def test_what_a_finished_run_holds(unbroken):
    assert {
        "state": "finished",
        "step": 10,
        "total_steps": 10,
        "world_size": 1,
        "error": None,
    }.items() <= status(unbroken).items()
    wanted = {
        "step",
        "loss",
        "loss_best",
        "loss_worst",
        "lr",
        "grad_norm",
        "images_per_s",
        "data_wait",
    }
    wanted |= {"bad_samples", "keys", "spread", "partner_similarity", "partner_top1"}
    assert all(wanted <= row.keys() for row in rows(unbroken))
    assert all("loss" not in row for row in rows(unbroken, "effective_rank"))
    assert {path.suffix for path in unbroken.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    report = (unbroken / "report.html").read_text()
    # The data, the pairs, and four steps of neighbours and of patches.
    assert report.count("data:image/jpeg") == 10 and "<polyline" in report
    assert "http" not in report.replace("http-equiv", "").split("data:image")[0]


def test_a_finished_run_is_left_alone(unbroken, shards):
    before = contents(unbroken)
    assert "already finished" in Job("train", unbroken / "config.yaml").succeeds().stderr
    assert "optim.lr" in train(unbroken, shards, "optim.lr=0.5").fails()
    assert contents(unbroken) == before


def test_milestones_stay_and_others_are_pruned(tmp_path, shards):
    saving = ["checkpoint.every_steps=1", "checkpoint.milestones=3", "checkpoint.keep=2"]
    train(tmp_path / "a", shards, *saving, "train.steps=12", "log.every_steps=5").succeeds()
    assert list(checkpoints.saved(tmp_path / "a")) == [4, 8, 11, 12]
    assert [row["step"] for row in rows(tmp_path / "a")] == [1, 5, 10, 12]
    train(tmp_path / "b", shards, "checkpoint.every_minutes=1e-6", "checkpoint.keep=99").succeeds()
    assert min(checkpoints.saved(tmp_path / "b")) == 1


def cut(path):
    path.write_bytes(path.read_bytes()[:-5])


def flip(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (cut, "model.safetensors"),
        (flip, "optimizer.safetensors"),
        (flip, "state.json"),
        (cut, "checksums.json"),
    ],
)
def test_a_damaged_checkpoint_is_moved_aside(tmp_path, shards, unbroken, damage, name):
    train(tmp_path, shards, "checkpoint.every_steps=3", "train.stop_at_step=6").succeeds()
    damage(tmp_path / "checkpoints/step-00000006" / name)
    log = train(tmp_path, shards).succeeds().stderr
    assert f"step-00000006 is damaged: {name}" in log
    assert len(list(tmp_path.glob("checkpoints/damaged-step-00000006*"))) == 1
    assert column(tmp_path, "loss") == column(unbroken, "loss")
    assert_same_state(tmp_path, unbroken)


def test_never_a_silent_fresh_start(tmp_path, shards):
    train(tmp_path, shards, "train.stop_at_step=3").succeeds()
    flip(tmp_path / "checkpoints/step-00000003/model.safetensors")
    for _ in range(2):
        assert "no good checkpoint" in train(tmp_path, shards).fails()
    shutil.rmtree(tmp_path / "checkpoints")
    assert "no good checkpoint" in train(tmp_path, shards).fails()
    assert len(rows(tmp_path)) == 3


def test_nodes_that_do_not_share_the_folder(tmp_path, shards):
    nodes = [tmp_path / "a", tmp_path / "b"]
    for node in nodes:
        node.mkdir()
    train("run", shards, "train.stop_at_step=3", ranks=2, cwd=nodes).succeeds()
    assert "all nodes share" in train("run", shards, ranks=2, cwd=nodes[::-1]).fails()
    assert "Resuming" in train("run", shards, ranks=2, cwd=nodes).succeeds().stderr


def test_a_folder_of_other_things(tmp_path, shards):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "config.yaml").write_text("mine: too")
    before = contents(tmp_path)
    assert "config.yaml" in train(tmp_path, shards).fails()
    assert contents(tmp_path) == before
    (tmp_path / "config.yaml").unlink()
    train(tmp_path, shards).succeeds()
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_what_a_resume_may_change(tmp_path, shards, unbroken):
    run = tmp_path / "run"
    train(run, shards, "train.stop_at_step=3").succeeds()
    assert "stop_at_step" not in yaml.safe_load((run / "config.yaml").read_text())["train"]
    before = contents(run)
    message = train(run, shards, "optim.lr=0.5", "method.name=dcl", "data.lanes=2", ranks=2).fails()
    assert all(key in message for key in ("optim.lr", "method.name", "data.lanes"))
    lookalike = files.write_shards(tmp_path / "other", [13, 20, 7, 21], first_seed=500)
    assert "data.train" in train(run, lookalike).fails()
    assert contents(run) == before
    moved = shutil.copytree(shards, tmp_path / "moved")
    train(run, moved, "train.timeout=99", "log.every_steps=2", "checkpoint.keep=1").succeeds()
    assert_same_state(run, unbroken)


def test_the_default_folder_follows_the_fixed_settings_and_the_data(tmp_path, shards):
    def launch(data, *settings):
        Job(
            "train", TINY, f"data.train={data}", "train.stop_at_step=1", *settings, cwd=tmp_path
        ).succeeds()
        return len(list(tmp_path.glob("runs/tiny-*")))

    assert launch(shards) == 1
    assert launch(shutil.copytree(shards, tmp_path / "moved"), "train.precision=fp64") == 1
    assert launch(shards, "optim.lr=0.1") == 2
    assert launch(files.write_shards(tmp_path / "other", [13, 20, 7, 21], first_seed=500)) == 3


def test_a_newer_format_is_refused_and_kept(tmp_path, shards):
    train(tmp_path, shards, "train.stop_at_step=1").succeeds()
    saved = checkpoints.read_newest(tmp_path)
    newer = {"state.json": saved.state | {"version": 99}, "data.json": saved.data}
    checkpoints.write(Disk(tmp_path), 2, newer, {}, milestone=False)
    assert "newer dist-ssl" in train(tmp_path, shards).fails()
    assert list(checkpoints.saved(tmp_path)) == [1, 2]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.batch_size=62", "61 samples, fewer than one batch of 62"),
        ("optim.warmup_epochs=2.5", "as long as the run"),
        ("data.train=/nowhere/*.tar", "/nowhere/*.tar matches no"),
        ("data.train=null", "data.train is not set"),
        ("data.skip_shards=[typo.tar]", "no shard typo.tar"),
        ("model.backbone=resnet19", "resnet18"),
        ("views.token_drop=0.5", "needs a plain timm ViT"),
        ("eval.train=/nowhere", "eval.train: /nowhere does not exist"),
    ],
)
def test_a_mistake_gives_one_message_on_two_ranks(tmp_path, shards, setting, words):
    assert words in train(tmp_path / "runs/a", shards, setting, ranks=2).fails()
    assert not list(tmp_path.iterdir())


def test_a_chunk_too_small_for_batch_norm(tmp_path, shards):
    assert (
        "Raise train.chunk_size"
        in train(tmp_path, shards, "train.chunk_size=1", "views.size=8").fails()
    )


def test_a_container_refuses_a_folder_that_would_vanish(shards):
    for folder in ("/dist-ssl-run", "/dev/shm/dist-ssl-run"):
        assert "would vanish" in train(folder, shards, env={"DIST_SSL_NEEDS_MOUNT": 1}).fails()


def test_a_run_of_a_few_steps_says_so_with_the_setting_that_makes_it_longer(tmp_path, shards):
    first, last = re.findall(".*This run has only.*", train(tmp_path, shards).succeeds().stderr)
    assert first == "This run has only 10 steps. For a longer one, raise train.steps."
    assert last.startswith("Finished at step 10.")
    by_epochs = load_config({}, {"train.epochs": 1})
    assert "raise train.epochs" in too_short(by_epochs, 49) and not too_short(by_epochs, 50)
