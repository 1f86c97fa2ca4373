"""Models that are read from a bucket, and outputs that are written to one, on a real S3 server."""

import json
import shutil
import threading
import time

import polars
import pytest
import torch

import dist_ssl
from dist_ssl.config.schema import Data
from dist_ssl.errors import InUse, UserError
from dist_ssl.storage import lease
from dist_ssl.storage.bucket_folder import BucketFolder
from tests.rigs.jobs import Job, wait_until
from tests.rigs.runs import TINY, assert_same_state, contents
from tests.rigs.servers import Scripted


def weights(model):
    return dist_ssl.load_backbone(model)[0].state_dict()


def test_a_run_is_scored_exported_and_started_from(tmp_path, s3, unbroken, shards, photos):
    shutil.copytree(unbroken, s3.folder / "runs/a", ignore=shutil.ignore_patterns("evaluations"))
    url, labelled = "s3://bucket/runs/a", {"eval.train": photos}
    scores = dist_ssl.evaluate(url, labelled)
    (row,) = json.loads(Job("compare", "s3://bucket", "--json").succeeds().stdout)
    assert (row["run"], row["state"], row["eval"]) == (url, "finished", scores)

    file = dist_ssl.export(url, "s3://bucket/out/a.safetensors")
    for model in (file, url, f"{url}/checkpoints/step-00000010"):
        torch.testing.assert_close(weights(model), weights(unbroken), rtol=0, atol=0)
    for model, out, words in (
        (file, file, "the model itself"),
        (url, f"{url}/checkpoints/step-00000010/model.safetensors", "is a checkpoint"),
        ("s3://bucket/absent", file, "s3://bucket/absent do"),
    ):
        with pytest.raises(UserError, match=words):
            dist_ssl.export(model, out)

    own = {"data.train": shards, "train.steps": 12, "data.cache_dir": tmp_path / "disk"}
    for key in ("model.init", "train.branch_from"):
        remote = dist_ssl.train(TINY, own | {key: url, "run_dir": f"s3://bucket/{key}"})
        dist_ssl.train(TINY, own | {key: unbroken, "run_dir": tmp_path / key})
        assert (remote.path, remote.state) == (f"s3://bucket/{key}", "finished")
        assert_same_state(s3.folder / key, tmp_path / key)
    assert dist_ssl.train(f"{remote.path}/config.yaml").metrics == remote.metrics


def test_a_folder_for_timm(tmp_path, s3, shards):
    own = {"model.backbone": "timm/test_resnet", "train.steps": 1, "eval.every_epochs": 0}
    run = dist_ssl.train(TINY, own | {"data.train": shards, "run_dir": tmp_path / "run"})
    for _ in range(2):
        folder = dist_ssl.export(run, "s3://bucket/model/")
    puts = [it for it in s3.requests if it.startswith("PUT")]
    assert len(puts) == 3 and puts[-1].endswith("model/config.json")
    torch.testing.assert_close(weights(folder), weights(run), rtol=0, atol=0)
    with pytest.raises(UserError, match="would be overwritten"):
        dist_ssl.export(run, folder, {"views.size": 32})


def test_embed_goes_on_from_its_parts(tmp_path, s3, unbroken, photos):
    arguments = ("embed", unbroken, photos, "s3://bucket/vectors", "eval.part_size=20")
    Job(*arguments, ranks=2).succeeds()
    BucketFolder("s3://bucket/vectors").remove(min(s3.folder.glob("vectors/part-*")).name)
    s3.requests.clear()
    assert dist_ssl.embed(*arguments[1:4], arguments[4:]) == ("s3://bucket/vectors", 90)
    assert sum(it.startswith("PUT") and "/part-" in it for it in s3.requests) == 1
    dist_ssl.embed(unbroken, photos, tmp_path / "vectors", arguments[4:])
    assert polars.read_parquet(s3.folder / "vectors").equals(
        polars.read_parquet(tmp_path / "vectors")
    )
    with pytest.raises(UserError, match="begun with"):
        dist_ssl.embed(*arguments[1:4])


def test_pack_is_refused_until_it_is_whole(tmp_path, s3, photos):
    def pack(out):
        return Job("pack", photos, out, "--shard-size", 9)

    s3.delay = 0.05
    with pack("s3://bucket/set"):
        wait_until(lambda: (s3.folder / "set/shard-000001.tar").exists())
    s3.delay = 0
    assert "has not finished" in Job("index", "s3://bucket/set").fails()
    for out in ("s3://bucket/set", tmp_path / "set"):
        pack(out).succeeds()
    ours, theirs = (
        {path.name: it[0] for path, it in contents(top / "set").items()}
        for top in (s3.folder, tmp_path)
    )
    assert ours == theirs and "already holds" in pack("s3://bucket/set").fails()


def test_a_lease_has_one_holder_at_a_time(s3, monkeypatch):
    monkeypatch.setattr(lease, "_SECONDS_BETWEEN_LOOKS", 0.02)
    holders, most, start = [], [], threading.Barrier(5)

    def hold():
        bucket = BucketFolder("s3://bucket/a")
        bucket.list()
        start.wait()
        try:
            with lease.Lease(bucket, ".leases"):
                holders.append(1)
                time.sleep(0.1)
                most.append(len(holders))
                holders.pop()
        except InUse:
            pass

    threads = [threading.Thread(target=hold) for _ in range(start.parties)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(most) > 1 and set(most) == {1}


def test_a_cut_download_is_no_refusal(s3, monkeypatch):
    with Scripted(lambda request: request.reply(200, b"x" * 100, cut=True)) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        with pytest.raises(dist_ssl.Failure, match="in 2 tries"):
            BucketFolder("s3://bucket/a", Data(retries=1)).get("file")
