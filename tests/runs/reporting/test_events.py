import shutil
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dist_ssl
from tests.rigs.jobs import column
from tests.rigs.runs import TINY, train


def test_each_step_is_there_once_after_a_resume_from_an_earlier_checkpoint(tmp_path, shards):
    def logged(reader, tag):
        return [(event.step, event.value) for event in reader.Reload().Scalars(tag)]

    settings = ["checkpoint.every_steps=3", "log.tensorboard=true"]
    train(tmp_path, shards, "train.stop_at_step=2").succeeds()
    train(tmp_path, shards, *settings, "train.stop_at_step=5").succeeds()
    folder = tmp_path / "tensorboard"
    (folder / "notes.txt").write_text("mine")
    left_open = EventAccumulator(str(folder))
    assert len(logged(left_open, "learning/loss")) == 5
    shutil.rmtree(tmp_path / "checkpoints/step-00000005")
    assert "step-00000003" in train(tmp_path, shards, *settings, ranks=2).succeeds().stderr
    for reader in (left_open, EventAccumulator(str(folder), purge_orphaned_data=False)):
        steps, losses = zip(*logged(reader, "learning/loss"), strict=True)
        assert steps == tuple(range(1, 11)) and losses == pytest.approx(column(tmp_path, "loss"))
        assert [step for step, _ in logged(reader, "health/effective_rank")] == [0, 4, 8, 10]
    assert (folder / "notes.txt").read_text() == "mine"


def test_a_missing_package_is_named_before_anything_is_written(tmp_path, shards, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    settings = {"run_dir": tmp_path / "run", "data.train": shards, "log.tensorboard": True}
    with pytest.raises(dist_ssl.UserError, match=r"log\.tensorboard.*\[tensorboard\]"):
        dist_ssl.train(TINY, settings)
    assert not (tmp_path / "run").exists()
