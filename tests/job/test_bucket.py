"""A run in a bucket, on a real S3 server. Each launch has an empty disk unless one is named."""

import itertools
import json
import os
import signal
import time

import pytest

from dist_ssl.runs import checkpoints
from dist_ssl.storage import lease
from dist_ssl.storage.bucket_folder import BucketFolder
from tests.rigs import jobs
from tests.rigs.buckets import kill_in_a_bucket
from tests.rigs.jobs import Job, column, status, wait_until
from tests.rigs.runs import LONG, assert_same_state, contents, train
from tests.rigs.servers import GoogleServer

URL = "s3://bucket/runs/lr 0.1"


@pytest.fixture
def run(s3):
    return s3.folder / "runs/lr 0.1"


@pytest.fixture
def launch(tmp_path, shards):
    numbers = itertools.count()

    def start(*settings, disk=None, run_dir=URL, **options):
        own = f"data.cache_dir={tmp_path / (disk or f'disk-{next(numbers)}')}"
        return train(run_dir, shards, own, "data.retries=1", *settings, **options)

    return start


def in_a_hurry(*arguments):
    lease._SECONDS_BETWEEN_BEATS, lease._SECONDS_THAT_A_BEAT_COVERS = 0.3, 2.0
    lease._SILENCE_OF_THE_DEAD = 3.0
    jobs.run_cli(*arguments)


def saved_step(run):
    whole = (it.parent.name for it in run.glob("checkpoints/step-*/checksums.json"))
    return max((int(it[5:]) for it in whole), default=0)


def test_a_killed_run_ends_as_one_on_a_disk(tmp_path, s3, run, launch):
    settings = [*LONG, "checkpoint.every_steps=2", "eval.every_epochs=2", "log.pictures=false"]
    assert kill_in_a_bucket(lambda: launch(*settings), s3, 3)
    settings.append(f"train.stop_at_step={saved_step(run) + 5}")
    said = launch(*settings, disk="last").succeeds().stderr
    launch(*settings, run_dir=tmp_path / "whole").succeeds()
    assert_same_state(run, tmp_path / "whole")
    for name in ("step", "loss", "keys", "effective_rank"):
        assert column(run, name) == column(tmp_path / "whole", name)
    assert f"Resuming from {URL}/checkpoints/step-" in said and str(tmp_path) not in said
    assert len({it.parent for it in run.glob("checkpoints/*/*")}) == 2
    assert not list(run.glob(".leases/*")) and not list(tmp_path.glob("last/runs-*/*"))
    shown = json.loads(Job("status", URL, "--json").succeeds().stdout)
    assert (shown["state"], shown["checkpoint_step"]) == ("paused", saved_step(run))


def test_a_stop_signal_reaches_the_bucket_and_other_ranks_go_on(run, launch):
    with launch(*LONG, ranks=2) as job:
        wait_until(lambda: "loss" in job.stderr)
        assert "running" in Job("status", URL).succeeds().stdout
        os.kill(job.pids[1], signal.SIGTERM)
        assert job.wait() == [128 + signal.SIGTERM] * 2
    assert status(run)["state"] == "interrupted" and saved_step(run) == status(run)["step"] > 0
    last = saved_step(run) + 1
    launch(*LONG, f"train.stop_at_step={last}").succeeds()
    assert column(run, "step") == list(range(1, last + 1))


def test_of_two_launches_one_writes_and_a_frozen_one_gives_way(s3, run, launch):
    settings = [*LONG, "checkpoint.every_steps=5"]
    with launch(*settings, target=in_a_hurry) as one, launch(*settings, target=in_a_hurry) as two:
        wait_until(lambda: not (one.processes[0].is_alive() and two.processes[0].is_alive()))
        winner, loser = (one, two) if one.processes[0].is_alive() else (two, one)
        assert "is in use by a running job" in loser.fails() and "loss" not in loser.stderr
        wait_until(lambda: saved_step(run))
        s3.is_down = True  # So that no request is on its way as it freezes.
        time.sleep(0.5)
        os.kill(winner.pids[0], signal.SIGSTOP)
        time.sleep(0.2)
        s3.is_down = False
        last = f"train.stop_at_step={saved_step(run) + 12}"
        assert "Waiting up to 3 s" in launch(*settings, last, target=in_a_hurry).succeeds().stderr
        before = contents(run)
        os.kill(winner.pids[0], signal.SIGCONT)
        assert "has taken over" in winner.fails()
    assert contents(run) == before


def test_an_outage_is_waited_out_and_then_loses_nothing(tmp_path, s3, run, launch):
    settings = [*LONG, "checkpoint.every_steps=5", "data.retries=0"]
    with launch(*settings, "checkpoint.outage_minutes=0.08", disk="own") as job:
        wait_until(lambda: saved_step(run))
        s3.is_down = True
        wait_until(lambda: "an upload failed" in job.stderr)
        steps, s3.is_down = job.stderr.count("loss"), False
        wait_until(lambda: "takes uploads again" in job.stderr)
        assert job.stderr.count("loss") > steps
        s3.is_down = True
        assert "checkpoint.outage_minutes" in job.fails(1)
    (copy,) = tmp_path.glob("own/runs-*/*/s3:/bucket/runs/*")
    reached, s3.is_down = max(checkpoints.saved(copy)), False
    assert reached > saved_step(run) > 0
    said = launch(*settings, f"train.stop_at_step={reached + 1}", disk="own").succeeds().stderr
    assert f"Resuming from {URL}/checkpoints/step-{reached:08d}" in said
    assert column(run, "step") == list(range(1, reached + 2))


def test_missing_and_damaged_objects(run, launch, unbroken):
    settings = ["checkpoint.every_steps=2", "checkpoint.milestones=5"]
    launch(*settings, "train.stop_at_step=8").succeeds()
    bucket = BucketFolder(URL)
    bucket.remove("checkpoints/step-00000004/optimizer.safetensors", "metrics.jsonl")
    bucket.put("checkpoints/step-00000006/model.safetensors", "damaged")
    bucket.remove("checkpoints/step-00000008/checksums.json")
    for name in (it for it in bucket.list() if "step-00000002" not in it):
        BucketFolder("s3://bucket/runs/lost").put(name, run / name)
    assert "no good checkpoint is left" in launch(run_dir="s3://bucket/runs/lost").fails()
    said = launch(*settings).succeeds().stderr
    assert said.count("is damaged") == 3 and "step-00000002\n" in said
    assert_same_state(run, unbroken)
    assert column(run, "loss") == column(unbroken, "loss")
    assert len(list(run.glob("checkpoints/damaged-*/state.json"))) == 3
    assert [checkpoints.read(it).step for it in checkpoints.saved(run).values()] == [2, 4, 6, 8, 10]


def test_mistakes_change_nothing(s3, run, launch):
    run.mkdir(parents=True)
    (run / "config.yaml").write_text("mine")
    before = contents(s3.folder)
    assert "would overwrite its config.yaml" in launch().fails()
    assert "credentials" in launch(env={"AWS_SECRET_ACCESS_KEY": "wrong"}).fails()
    assert "does not exist" in launch(run_dir="s3://absent/run").fails()
    assert "not a run folder" in Job("status", "s3://bucket/absent").fails()
    assert contents(s3.folder) == before


def test_google(tmp_path, launch, unbroken):
    (tmp_path / "google").mkdir()
    with GoogleServer(tmp_path / "google") as server:
        # The client's subclass asks for a bucket's layout by gRPC, which the stand-in lacks.
        env = {"STORAGE_EMULATOR_HOST": server.url, "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false"}
        for pause in (4, "null"):
            own = [f"train.stop_at_step={pause}", "checkpoint.keep=1"]
            launch(*own, run_dir="gs://b/run", env=env, target=anonymous_at_google).succeeds()
    assert_same_state(tmp_path / "google/run", unbroken)
    assert not list(tmp_path.glob("google/run/checkpoints/step-00000004/*"))


def anonymous_at_google(*arguments):
    """Else the client would look for credentials beyond this machine."""
    import fsspec

    fsspec.config.conf["gs"] = {"token": "anon"}
    jobs.run_cli(*arguments)
