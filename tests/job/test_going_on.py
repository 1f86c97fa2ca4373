"""The commands that a refused resume prints: to train longer, and on more images."""

import shlex

import safetensors.torch
import torch

from tests.rigs.files import write_shards
from tests.rigs.jobs import Job, column, status
from tests.rigs.runs import METHODS, assert_same_state, contents, train


def printed(refusal):
    program, *words = shlex.split(refusal.strip().splitlines()[-1])
    assert program == "dist-ssl"
    return words


def test_longer_and_then_more_images_and_longer_again(tmp_path, shards):
    run, byol = tmp_path / "my run", [*METHODS["byol"], "eval.every_epochs=0"]
    train(run, shards, *byol).succeeds()
    before = contents(run / "checkpoints")

    longer = printed(train(run, shards, *byol, "train.steps=40").fails())
    Job(*longer).succeeds()
    run = tmp_path / "my run-longer"
    rates = column(run, "lr")
    assert column(run, "step") == list(range(11, 41)) and status(run)["state"] == "finished"
    assert rates[0] < rates[1] < rates[2] > rates[3] and rates[0] < rates[2] / 2
    for pause in (11, "null"):
        Job(*longer, f"run_dir={tmp_path / 'paused'}", f"train.stop_at_step={pause}").succeeds()
    assert_same_state(run, tmp_path / "paused")

    sources = f"data.train=['{shards}', '{write_shards(tmp_path / 'new, too', [30])}']"
    more = printed(Job("train", run / "config.yaml", sources).fails())
    # With no rate to speak of, the first step shows what was taken over.
    still = ["optim.lr=1e-30", "train.stop_at_step=1", f"run_dir={tmp_path / 'still'}"]
    assert "91 samples" in Job(*more, *still).succeeds().stderr
    old, new = (
        safetensors.torch.load_file(max(folder.glob("checkpoints/step-*")) / "model.safetensors")
        for folder in (run, tmp_path / "still")
    )
    for name in (name for name in old if name.endswith("weight")):
        # The teacher follows its student by a hundredth of their distance.
        torch.testing.assert_close(new[name], old[name], rtol=0, atol=0.01 * ("teacher" in name))
    assert {"teacher.0.weight", "method.predictor.0.weight"} <= old.keys()

    for pause in (2, "null"):
        Job(*more, f"train.stop_at_step={pause}").succeeds()
    run = tmp_path / "my run-longer-more"
    assert column(run, "step") == list(range(1, 41))
    Job(*printed(Job("train", run / "config.yaml", "train.steps=42").fails())).succeeds()
    assert contents(tmp_path / "my run/checkpoints") == before


def test_what_cannot_go_on_is_told_so(tmp_path, shards, photos, unbroken):
    branch, more = (f"train.{way}_from={unbroken}" for way in ("branch", "continue"))
    assert "train.continue_from" in train(tmp_path / "a", photos, branch).fails()
    assert "method.out_dim was" in train(tmp_path / "b", photos, more, "method.out_dim=4").fails()
    assert "to null" in train(tmp_path / "c", shards, more, branch).fails()
