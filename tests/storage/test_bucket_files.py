"""Models that are read from a bucket, and outputs that are written to one, on a real S3 server."""

import json
import os
import random
import threading
import time

import polars
import pytest
import torch

import dist_ssl
from dist_ssl.config.schema import Data
from dist_ssl.errors import InUse, UserError
from dist_ssl.storage import bucket_store, lease
from dist_ssl.storage.opening import open_store
from tests.rigs.buckets import KEY, SECRET, refusal
from tests.rigs.jobs import Job, wait_until
from tests.rigs.runs import TINY, assert_same_state, contents
from tests.rigs.servers import Scripted


def weights(model):
    return dist_ssl.load_backbone(model)[0].state_dict()


def test_a_run_is_scored_exported_and_started_from(tmp_path, s3, unbroken, shards, photos):
    s3.upload(unbroken, "runs/a")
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
        (url, f"{url}/backbone.safetensors", "the run itself uses"),
        ("s3://bucket/absent", file, "s3://bucket/absent do"),
    ):
        with pytest.raises(UserError, match=words):
            dist_ssl.export(model, out)

    own = {"data.train": shards, "train.steps": 12, "data.cache_dir": tmp_path / "disk"}
    for key in ("model.init", "train.branch_from"):
        remote = dist_ssl.train(TINY, own | {key: url, "run_dir": f"s3://bucket/{key}"})
        dist_ssl.train(TINY, own | {key: unbroken, "run_dir": tmp_path / key})
        assert (remote.path, remote.state) == (f"s3://bucket/{key}", "finished")
        assert_same_state(s3.copy(key), tmp_path / key)
    assert dist_ssl.train(f"{remote.path}/config.yaml").metrics == remote.metrics


def test_a_folder_for_timm(tmp_path, s3, shards):
    own = {"model.backbone": "timm/test_resnet", "train.steps": 1, "eval.every_epochs": 0}
    run = dist_ssl.train(TINY, own | {"data.train": shards, "run_dir": tmp_path / "run"})
    for _ in range(2):
        folder = dist_ssl.export(run, "s3://bucket/model/")
    puts = [request for request in s3.requests if request.startswith("PUT")]
    assert len(puts) == 3 and puts[-1].endswith("model/config.json")
    torch.testing.assert_close(weights(folder), weights(run), rtol=0, atol=0)
    with pytest.raises(UserError, match="would be overwritten"):
        dist_ssl.export(run, folder, {"views.size": 32})


def test_embed_goes_on_from_its_parts(tmp_path, s3, unbroken, photos):
    arguments = ("embed", unbroken, photos, "s3://bucket/vectors", "eval.part_size=20")
    Job(*arguments, ranks=2).succeeds()
    s3.direct.rm_file(s3.direct.glob("bucket/vectors/part-*")[0])
    s3.requests.clear()
    assert dist_ssl.embed(*arguments[1:4], arguments[4:]) == ("s3://bucket/vectors", 90)
    assert sum(request.startswith("PUT") and "/part-" in request for request in s3.requests) == 1
    dist_ssl.embed(unbroken, photos, tmp_path / "vectors", arguments[4:])
    assert polars.read_parquet(s3.copy("vectors")).equals(polars.read_parquet(tmp_path / "vectors"))
    with pytest.raises(UserError, match="begun with"):
        dist_ssl.embed(*arguments[1:4])


def test_pack_is_refused_until_it_is_whole(tmp_path, s3, photos):
    def pack(out):
        return Job("pack", photos, out, "--shard-size", 9)

    s3.delay = 0.05
    with pack("s3://bucket/set"):
        wait_until(lambda: "shard-000001.tar" in s3.names("set"))
    s3.delay = 0
    assert "has not finished" in Job("index", "s3://bucket/set").fails()
    for out in ("s3://bucket/set", tmp_path / "set"):
        pack(out).succeeds()
    ours, theirs = (
        {path.name: content[0] for path, content in contents(folder).items()}
        for folder in (s3.copy("set"), tmp_path / "set")
    )
    assert ours == theirs and "already holds" in pack("s3://bucket/set").fails()


def test_a_lease_has_one_holder_at_a_time(s3, monkeypatch):
    monkeypatch.setattr(lease, "_POLL_SECONDS", 0.02)
    holders, most, start = [], [], threading.Barrier(5)

    def hold():
        bucket = open_store("s3://bucket/a")
        bucket.list()
        start.wait()
        try:
            with bucket.lease(".leases"):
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
            open_store("s3://bucket/a", Data(retries=1)).get("file")


def test_only_the_part_that_meets_a_fault_is_sent_again(minio, monkeypatch):
    monkeypatch.setattr(bucket_store, "_PART_BYTES", 5 * 2**20)
    monkeypatch.setattr("dist_ssl.storage.remote.Storage._pause", lambda *_: None)
    store, content = open_store("s3://bucket/a", Data(stall_seconds=1)), os.urandom(16 * 2**20)
    minio.faults["partNumber=1"] = [refusal(503, "SlowDown")]
    minio.faults["partNumber=2"] = [refusal(400, "RequestTimeout")] * 3
    minio.faults["partNumber=3"] = [3_000_000]
    store.put("file", content)
    tries = [
        sum(f"partNumber={number}" in request for request in minio.requests)
        for number in range(1, 5)
    ]
    assert tries == [2, 4, 2, 1] and store.get("file") == content

    minio.faults["partNumber=2"] = [refusal(500, "InternalError")] * 99
    with pytest.raises(dist_ssl.Failure, match="HTTP 500") as failure:
        store.put("file", content[::-1])
    assert failure.value.exit_status == 1 and store.get("file") == content
    assert not minio.direct.call_s3("list_multipart_uploads", Bucket="bucket").get("Uploads")


def test_a_slow_upload_is_no_stall(s3):
    s3.bytes_a_second = 8 * 2**20
    content, started = os.urandom(16 * 2**20), time.monotonic()
    open_store("s3://bucket/a", Data(stall_seconds=1.5, retries=0)).put("file", content)
    assert time.monotonic() > started + 1.5 and s3.direct.cat_file("bucket/a/file") == content


def test_renewed_keys_are_taken_even_by_requests_that_are_not_tried_again(
    tmp_path, s3, monkeypatch
):
    """As the lease's and the status's are."""

    def write_keys(secret):
        keys.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={secret}\n")

    keys, store = tmp_path / "credentials", open_store("s3://bucket/a", Data(retries=0))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(keys))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    write_keys("expired")
    with pytest.raises(UserError, match="credentials"):
        store.put("file", "a")
    write_keys(SECRET)
    store.put("file", "b")
    assert store.get("file") == b"b"


def test_a_server_that_is_not_amazons_gets_no_extra_checksum(s3, monkeypatch):
    """Over HTTPS it would trail the body, which some releases of Ceph refuse."""
    headers = []
    with Scripted(lambda request: (headers.extend(request.headers), request.reply(200))) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        open_store("s3://bucket/a").put("file", b"")
    assert "Authorization" in headers and not [
        header for header in headers if "checksum" in header.lower()
    ]


def test_a_disk_and_a_bucket_answer_alike(tmp_path, s3):
    chance, stores = random.Random(0), [open_store(tmp_path / "disk"), open_store("s3://bucket/a")]
    names, expected = ["x", "y y", "d/x", "d/é", "d/e/x"], {}
    for _ in range(25):
        name, content = chance.choice(names), chance.randbytes(chance.randrange(3, 9))
        if chance.random() < 0.7:
            expected[name] = content
            for store in stores:
                store.put(name, content)
        else:
            gone = chance.choice([name, "d/e/"])
            expected = {
                key: content for key, content in expected.items() if not key.startswith(gone)
            }
            for store in stores:
                store.remove(gone)
        for store in stores:
            assert store.list(deep=True) == {key: len(content) for key, content in expected.items()}
            assert store.get(name) == expected.get(name) and store.get("d") is None
            assert store.get(name, 1, 3) == (expected[name][1:3] if name in expected else None)
            assert store.holds("d/e") == ("d/e/x" in expected)
