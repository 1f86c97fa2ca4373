"""A run in a bucket, on a real S3 server. Each launch has an empty disk unless one is named."""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from dist_ssl.runs import checkpoints
from dist_ssl.storage.opening import open_store
from tests.rigs import files
from tests.rigs.bucket_faults import Trial, in_a_hurry, saved_steps, with_slow_steps
from tests.rigs.jobs import Job, column, run_cli, status, wait_until
from tests.rigs.runs import LONG, METHODS, assert_same_state, train
from tests.rigs.servers import GoogleServer, without_pauses

RUN = "runs/lr 0.1"
URL = f"s3://bucket/{RUN}"


@pytest.fixture
def launch(tmp_path, shards):
    numbers = itertools.count()

    def start(*settings, disk=None, run_dir=URL, data=shards, target=in_a_hurry, **options):
        own = f"data.cache_dir={tmp_path / (disk or f'disk-{next(numbers)}')}"
        return train(run_dir, data, own, "data.retries=1", *settings, target=target, **options)

    return start


def saved_step(server):
    return max(saved_steps(server.names(RUN)), default=0)


def shown():
    return json.loads(Job("status", URL, "--json").succeeds().stdout)


def test_random_faults_lose_nothing(tmp_path, minio, shards):
    trial = Trial(minio, tmp_path, shards, seed=0)
    assert trial.run(len(Trial.FAULTS)) > 30 and trial.counts.keys() >= set(Trial.FAULTS)


def test_a_stop_signal_reaches_the_bucket_and_other_ranks_go_on(tmp_path, s3, launch):
    """The cache is cleared on the way."""
    settings = [*LONG, "eval.every_epochs=1", "checkpoint.every_steps=3"]
    with launch(*settings, ranks=2, disk="first") as job:
        wait_until(lambda: saved_step(s3))
        before = {name for name in s3.names(RUN) if not name.startswith("checkpoints")}
        shutil.rmtree(tmp_path / "first", ignore_errors=True)
        wait_until(lambda: list(tmp_path.glob("first/**/pairs.jpg")))
        os.kill(job.pids[1], signal.SIGTERM)
        assert job.wait() == [128 + signal.SIGTERM] * 2
    run = s3.copy(RUN)
    assert status(run)["state"] == "interrupted" and saved_step(s3) == status(run)["step"] > 0
    assert {name for name in before if name[0] != "."} <= set(s3.names(RUN)) > {"config.yaml"}
    last = saved_step(s3) + 1
    said = launch(*settings, f"train.stop_at_step={last}", disk="last").succeeds().stderr
    assert f"Resuming from {URL}/checkpoints/step-" in said and str(tmp_path) not in said
    assert column(s3.copy(RUN), "loss") and len(saved_steps(s3.names(RUN))) == 2
    assert not s3.names(f"{RUN}/.leases") and not list(tmp_path.glob("last/runs-*/*"))
    assert shown().items() >= {"state": "paused", "checkpoint_step": last}.items()


def test_of_two_launches_one_writes_and_a_frozen_one_gives_way(s3, launch):
    settings = [*LONG, "checkpoint.every_steps=5"]
    with launch(*settings) as one, launch(*settings) as two:
        wait_until(lambda: not (one.processes[0].is_alive() and two.processes[0].is_alive()))
        winner, loser = (one, two) if one.processes[0].is_alive() else (two, one)
        assert "is in use by a running job" in loser.fails() and "loss" not in loser.stderr
        wait_until(lambda: saved_step(s3))
        s3.is_down = True  # So that no request is on its way as it freezes.
        time.sleep(0.5)
        os.kill(winner.pids[0], signal.SIGSTOP)
        time.sleep(0.2)
        s3.is_down = False
        last = f"train.stop_at_step={saved_step(s3) + 7}"
        assert "Waiting up to 3 s" in launch(*settings, last).succeeds().stderr
        s3.requests.clear()
        os.kill(winner.pids[0], signal.SIGCONT)
        assert "has taken over" in winner.fails()
    assert all(request.startswith(("GET", "HEAD")) for request in s3.requests)


def test_an_outage_is_waited_out_and_then_loses_nothing(tmp_path, s3, launch):
    settings = [*LONG, "checkpoint.every_steps=5", "data.retries=0"]
    with launch(*settings, "checkpoint.outage_minutes=0.03", disk="own") as job:
        wait_until(lambda: saved_step(s3))
        s3.is_down = True
        wait_until(lambda: "an upload failed" in job.stderr)
        steps, s3.is_down = job.stderr.count("loss"), False
        wait_until(lambda: "takes uploads again" in job.stderr)
        assert job.stderr.count("loss") > steps
        s3.is_down = True
        assert "checkpoint.outage_minutes" in job.fails(1)
    (copy,) = tmp_path.glob("own/runs-*/*/s3:/bucket/runs/*")
    reached, s3.is_down = max(checkpoints.saved(copy)), False
    assert reached > saved_step(s3) > 0
    said = launch(*settings, f"train.stop_at_step={reached + 1}", disk="own").succeeds().stderr
    assert f"Resuming from {URL}/checkpoints/step-{reached:08d}" in said
    assert column(s3.copy(RUN), "step") == list(range(1, reached + 2))


def test_a_stuck_upload_shows_in_the_status_and_heeds_a_signal(s3, launch):
    def stored_status():
        # In one request: s3fs asks for the size first, and the file may grow in between.
        return json.loads(open_store(URL).get("status.json"))

    settings = [*LONG, "checkpoint.every_steps=5", "data.stall_seconds=0.5"]
    with launch(*settings, target=with_slow_steps) as job:
        wait_until(lambda: saved_step(s3))
        s3.faults["/checkpoints/"] = [0] * 999
        wait_until(lambda: "the server stalled" in (stored_status()["upload"] or ""))
        assert "upload " in Job("status", URL).succeeds().stdout
        os.kill(job.pids[0], signal.SIGTERM)
        assert job.wait(10) == [128 + signal.SIGTERM] and "does not take uploads" in job.stderr
    assert shown()["state"] == "interrupted"


def test_missing_and_damaged_objects(s3, launch, unbroken):
    settings = ["checkpoint.every_steps=2", "checkpoint.milestones=5"]
    launch(*settings, "train.stop_at_step=8").succeeds()
    bucket = open_store(URL)
    bucket.remove("checkpoints/step-00000004/optimizer.safetensors", "metrics.jsonl")
    bucket.put("checkpoints/step-00000006/model.safetensors", "damaged")
    bucket.remove("checkpoints/step-00000008/checksums.json")
    shutil.rmtree((lost := s3.copy(RUN)) / "checkpoints/step-00000002")
    s3.upload(lost, "runs/lost")
    assert "no good checkpoint is left" in launch(run_dir="s3://bucket/runs/lost").fails()
    said = launch(*settings).succeeds().stderr
    assert said.count("is damaged") == 3 and "step-00000002\n" in said
    assert_same_state(run := s3.copy(RUN), unbroken)
    assert column(run, "loss") == column(unbroken, "loss")
    assert len(list(run.glob("checkpoints/damaged-*/state.json"))) == 3
    assert [checkpoints.read(path).step for path in checkpoints.saved(run).values()] == [
        2,
        4,
        6,
        8,
        10,
    ]


def test_mistakes_leave_nothing(s3, launch):
    s3.direct.pipe_file(f"bucket/{RUN}/config.yaml", b"mine")
    assert "would overwrite its config.yaml" in launch().fails()
    assert (
        "credentials"
        in launch(env={"AWS_SECRET_ACCESS_KEY": "wrong"}, target=without_pauses).fails()
    )
    assert "does not exist" in launch(run_dir="s3://absent/run", target=without_pauses).fails()
    assert "fewer than one batch" in launch("train.batch_size=62", run_dir=f"{URL}/b").fails()
    assert "not a run folder" in Job("status", "s3://bucket/absent").fails()
    assert s3.names() == [f"{RUN}/config.yaml"]


def test_a_versioned_bucket_gets_few_writes_and_takes_a_new_run(minio, launch):
    """Its checkpoint goes up in parts."""
    large = ["method.hidden_dim=20000", "train.steps=2", "eval.every_epochs=0"]
    launch(*large).succeeds()
    assert any("partNumber=2" in request for request in minio.requests)
    assert checkpoints.read_newest(URL).step == 2
    minio.direct.rm([f"bucket/{name}" for name in minio.names()])
    with launch(*LONG, target=with_slow_steps) as job:
        wait_until(lambda: "loss" in job.stderr or not job.processes[0].is_alive())
        time.sleep(0.5)
        minio.requests.clear()
        wait_until(lambda: sum("prefix=runs" in request for request in minio.requests) > 5, 10)
    writes = [request for request in minio.requests if request.startswith("PUT")]
    assert not [request for request in writes if "status" in request or "leases" in request]


def test_a_distillations_features_outlive_its_node(s3, launch):
    settings = [*METHODS["distill-once"], "eval.every_epochs=0"]
    first = launch(*settings, "train.stop_at_step=2", target=run_cli)
    assert "samples to see" in first.succeeds().stderr
    s3.requests.clear()
    assert s3.names(f"{RUN}/teacher-features")
    assert "samples to see" not in launch(*settings).succeeds().stderr
    assert not s3.names(f"{RUN}/teacher-features")
    assert not [
        request
        for request in s3.requests
        if request.startswith("PUT") and "teacher-features" in request
    ]


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "small").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "small", disk]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_the_run_has_room_before_the_shards_and_a_full_disk_ends_it(
    tmp_path, s3, launch, small_disk
):
    (shards := tmp_path / "large").mkdir()
    for number in range(40):
        image = files.encode(files.picture(number)) + bytes(100_000)
        members = [(f"{number}-{copy}.png", image) for copy in range(7)]
        (shards / f"{number:02d}.tar").write_bytes(files.tar_bytes(members))
    s3.upload(shards, "set")
    settings = [*LONG, "checkpoint.every_steps=4", "data.lanes=2"]
    with launch(*settings, disk="small", data="s3://bucket/set") as job:
        wait_until(lambda: saved_step(s3) > 20 or not job.processes[0].is_alive())
        assert job.processes[0].is_alive(), job.last_words
        with (small_disk / "of another job").open("wb", buffering=0) as file:
            while job.processes[0].is_alive():
                with pytest.raises(OSError, match="No space"):
                    while True:
                        file.write(bytes(2**20))
        assert set(job.wait()) <= {1, 2}
    assert (last := shown())["state"] == "failed"
    assert re.search("No space left|too full|larger disk", last["error"])


def test_google(tmp_path, launch, unbroken):
    (tmp_path / "google").mkdir()
    with GoogleServer(tmp_path / "google") as server:
        env = {"STORAGE_EMULATOR_HOST": server.url, "NO_GCE_CHECK": "true"}
        for pause in (4, "null"):
            own = [f"train.stop_at_step={pause}", "checkpoint.keep=1"]
            launch(*own, run_dir="gs://b/run", env=env, target=anonymous_at_google).succeeds()
    assert_same_state(tmp_path / "google/run", unbroken)
    assert not list(tmp_path.glob("google/run/checkpoints/step-00000004/*"))


def anonymous_at_google(*arguments):
    """Else the client would look for credentials beyond this machine."""
    import fsspec

    fsspec.config.conf["gs"] = {"token": "anon"}
    in_a_hurry(*arguments)
