"""What HTTP servers, S3, Google and the hub do wrong, against stand-ins on loopback."""

import gc
import gzip
import json
import os
import shutil
import subprocess
import sys
import threading

import fsspec.config
import pytest

import dist_ssl
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.errors import Failure, UserError
from dist_ssl.storage.opening import open_store
from dist_ssl.storage.remote import Storage
from tests.rigs import files
from tests.rigs.catalogue import dataset, images, settings
from tests.rigs.servers import (
    FileServer,
    GoogleServer,
    HubServer,
    S3Server,
    Scripted,
    trickle,
)

TAR = files.tar_bytes([("a.jpg", b"A"), ("b.jpg", b"B")])
ALWAYS = 99


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    """Storage notes its pauses and does not take them."""
    taken = []
    monkeypatch.setattr(Storage, "_pause", taken.append)
    return taken


@pytest.fixture
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return {"cache_dir": str(tmp_path / "cache"), "retries": 1}


@pytest.fixture
def tree(tmp_path):
    for seed, name in enumerate(("a", "b")):
        files.write_shards(tmp_path / "tree/set" / name, [2, 3], first_seed=10 * seed)
    return tmp_path / "tree"


@pytest.fixture
def s3(tree, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, os.devnull)
    with S3Server(tree) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        yield server


@pytest.fixture
def google(tree, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
    with GoogleServer(tree) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture
def hub(tree, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with HubServer(tree) as server:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        yield server


def s3_error(status, code, message):
    return status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode()


@pytest.mark.parametrize(
    ("service", "root"), [("s3", "s3://b"), ("google", "gs://b"), ("hub", "hf://datasets/me/set")]
)
def test_every_service_gives_what_the_disk_gives(request, tree, quick, service, root):
    """The buckets are public, and there are no credentials."""
    request.getfixturevalue(service)
    for form in ("set/*/*.tar", "**/001.tar", "s?t/[b]/*.tar", "set/a", "set/{b,a}/000.tar"):
        there, here = dataset(f"{root}/{form}", **quick), dataset(f"{tree}/{form}")
        assert [shard.name for shard in there.shards] == [shard.name for shard in here.shards]
        assert images(there, **quick) == images(here)
    with pytest.raises(UserError, match=r"009\.tar is not there"):
        dataset(f"{root}/set/a/009.tar", **quick)
    with pytest.raises(UserError, match="matches no"):
        dataset(f"{root}/nowhere/*.tar", **quick)


def test_a_web_servers_index_pages_are_walked():
    pages = {"/": ["a/", "b/", "../", "./"], "/a/": ["0.tar", "?C=N"], "/b/": ["1.tar"]}

    def answer(request):
        if request.path not in pages:
            return request.reply(500)
        links = "".join(f'<a href="{link}">{link}</a>' for link in pages[request.path])
        return request.reply(200, links.encode(), [("Content-Type", "text/html")])

    with Scripted(answer) as server:
        for pattern in ("*/*.tar", "**/*.tar"):
            found = Storage(settings()).glob(f"{server.url}/{pattern}?k=1")
            assert found == [f"{server.url}/a/0.tar?k=1", f"{server.url}/b/1.tar?k=1"]
        del pages["/b/"]
        with pytest.raises(Failure, match=r"/b in 7 tries: HTTP 500"):
            Storage(settings()).glob(f"{server.url}/*/*.tar")


@pytest.mark.parametrize("fault", [s3_error(500, "InternalError", "Oops"), "stall"])
def test_a_sub_folder_that_fails_to_list_is_never_left_out(s3, quick, fault):
    quick["stall_seconds"] = 1
    s3.faults["prefix=set/b/"] = [fault]
    assert len(Storage(settings(**quick)).glob("s3://b/set/*/*.tar")) == 4
    s3.faults["prefix=set/b/"] = [fault] * ALWAYS
    with pytest.raises(Failure, match=r"s3://b/set/b in 2 tries: (HTTP 500|the server stalled)"):
        dataset("s3://b/set/*/*.tar", **quick)


def test_a_run_that_began_without_a_forbidden_folder_goes_on(s3, quick):
    began = dataset("s3://b/set/[a]/*.tar", **quick)
    s3.faults["prefix=set/b/"] = [s3_error(403, "AccessDenied", "Access Denied")] * ALWAYS
    with pytest.raises(UserError, match=r"set/b may not be read .* no credentials were found"):
        dataset("s3://b/set/*/*.tar", **quick)
    assert dataset("s3://b/set/*/*.tar", began, **quick).record() == began.record()


def test_expired_credentials_are_to_be_renewed_and_no_shard_is_blamed(s3, quick, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    s3.faults[".tar"] = [s3_error(400, "ExpiredToken", "The provided token has expired.")] * ALWAYS
    refusal = s3_error(403, "AccessDenied", "Request has expired")
    with Scripted(lambda request: request.reply(*refusal)) as signed:
        for url in ("s3://b/set/a/000.tar", "s3://b/set/a", f"{signed.url}/0.tar?sig=1"):
            with pytest.raises(UserError, match=r"have expired.*Renew") as caught:
                dataset(url, **quick)
            assert "skip_shards" not in str(caught.value)
    assert all("Authorization" in request.headers for request in s3.requests)


@pytest.mark.parametrize("status", [401, 403])
def test_googles_refusals_are_not_taken_for_network_faults(google, quick, caplog, status):
    body = json.dumps({"error": {"code": status, "message": "Invalid Credentials"}})
    google.faults["/b/b"] = [(status, body.encode())] * ALWAYS
    for url in ("gs://b/set/a/000.tar", "gs://b/set/*/*.tar"):
        with pytest.raises(UserError, match=f"may not be read .HTTP {status}.*no credentials"):
            dataset(url, **quick)
    assert not [record for record in caplog.records if record.exc_info]


def test_google_takes_a_folder_for_no_file_and_gives_one_version(google, tree, unbroken):
    shutil.copytree(unbroken, tree / "runs/lr0.001")
    assert dist_ssl.load_backbone("gs://b/runs/lr0.001")[0].state_dict()
    store, first = open_store("gs://b/runs"), os.urandom(40 * 2**20)
    assert store.get("lr0.001") is None
    assert type(store.storage.service("gs://b").fs).__module__ == "gcsfs.core"
    google.faults["/up?"] = [None, (503,)]
    store.put("large", first)
    assert sum(request.path.startswith("/up?") for request in google.requests) == 3 + 1
    google.on_download = lambda: (tree / "runs/large").write_bytes(bytes(len(first)))
    assert store.get("large") == first


def test_the_hub_is_listed_once_and_each_file_is_one_request(
    hub, tree, quick, tmp_path, monkeypatch
):
    (tmp_path / "netrc").write_text("default login me password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    (tree / "set/a/sizes.json").write_text('{"000.tar": 2, "001.tar": 3}')
    assert len(images(dataset("hf://datasets/me/set/set/*/*.tar", **quick), **quick)) == 10
    paths = [request.path for request in hub.requests]
    listings = [path for path in paths if path.startswith("/api/")]
    assert len(listings) == 2 and "cursor" in listings[1]
    assert len(paths) == len(set(paths)) == 2 + 5 and len(hub.store.requests) == 5
    assert {request.headers["Authorization"] for request in hub.requests} == {"Bearer hf_s3cret"}
    assert not any("s3cret" in str(request.headers) for request in hub.store.requests)


def test_a_gated_set_gives_the_hubs_own_message(hub, quick):
    words = "Access to dataset me/set is restricted. Visit its page to ask for access."
    hub.faults["/resolve/"] = [(403, b"", [("X-Error-Message", words)])] * ALWAYS
    with pytest.raises(UserError, match=words):
        dataset("hf://datasets/me/set/set/a", **quick)


def test_a_rate_limit_is_waited_out(hub, quick, pauses, capsys):
    hub.faults["/tree/"] = [(429, b"", [("RateLimit", '"api";r=0;t=280')])]
    hub.faults["000.tar"] = [(429, b"", [("Retry-After", "70")])] + [(429,)] * 10
    assert len(dataset("hf://datasets/me/set/set/a", **quick)) == 5
    assert pauses[:2] == [280, 70] and sum(pauses[2:]) >= 300
    assert "Waiting 280 s" in capsys.readouterr().err
    hub.faults["/tree/"] = [(429,)] * ALWAYS
    with pytest.raises(Failure, match="too many requests"):
        dataset("hf://datasets/me/set/set/a", **quick)


def test_a_stalled_listing_of_the_hub_times_out(hub, quick):
    quick["stall_seconds"] = 0.5
    hub.faults["/tree/"] = ["stall", "trickle"]
    with pytest.raises(Failure, match="2 tries: the server stalled"):
        dataset("hf://datasets/me/set/*.tar", **quick)


def test_a_trickle_is_a_stall_that_is_named_and_tried_again(s3, quick, capsys):
    quick["stall_seconds"] = 1
    s3.faults["000.tar"] = ["trickle"]
    assert len(dataset("s3://b/set/a", **quick)) == 5
    assert "Trying s3://b/set/a/000.tar again: the server stalled" in capsys.readouterr().err
    with (
        Scripted(lambda it: trickle(it) if ".tar" in it.path else it.reply(404)) as server,
        pytest.raises(Failure, match=r"0\.tar in 2 tries: the server stalled"),
    ):
        dataset(f"{server.url}/0.tar", **quick)


def test_a_redirect_to_a_signed_url_is_followed_letter_for_letter(quick):
    signed = "/a%2Fb%7E?credential=key%2F2027%2Fs3&name=%41%3b"

    def answer(request):
        if request.path == "/0.tar":
            return request.reply(302, b"", [("Location", signed)])
        return request.reply(200, TAR) if request.path == signed else request.reply(403)

    with Scripted(answer) as server:
        assert images(dataset(f"{server.url}/0.tar", **quick), **quick) == [b"A", b"B"]


@pytest.mark.parametrize(("name", "layers"), [("0.tar.gz", 1), ("0.tar.gz", 2), ("0.tar", 1)])
def test_a_shard_that_is_served_as_gzip_encoded(quick, name, layers):
    body = gzip.compress(gzip.compress(TAR) if layers == 2 else TAR)

    def answer(request):
        request.reply(200 if name in request.path else 404, body, [("Content-Encoding", "gzip")])

    with Scripted(answer) as server:
        assert images(dataset(f"{server.url}/{name}", **quick), **quick) == [b"A", b"B"]


def test_a_shard_of_many_blocks_arrives_whole(tmp_path, quick):
    members = [(f"{n}.jpg", os.urandom(3 * 2**20 + n)) for n in range(3)]
    (tmp_path / "0.tar").write_bytes(files.tar_bytes(members))
    (tmp_path / "1.tgz").write_bytes(gzip.compress(files.tar_bytes(members), 0))
    with FileServer(tmp_path) as server:
        found = images(dataset(f"{server.url}/{{0.tar,1.tgz}}", **quick), **quick)
    assert found == 2 * [content for _, content in members]


def test_reading_again_leaves_no_more_threads_or_open_files(s3, hub, quick):
    def left_after_reading():
        for url in ("s3://b/set/a", "hf://datasets/me/set/set/a"):
            images(dataset(url, **quick), ShardStore(settings(**quick)))
        gc.collect()
        ours = ("ThreadPoolExecutor", "fsspec")
        threads = [thread.name for thread in threading.enumerate() if thread.name.startswith(ours)]
        return threads, len(os.listdir("/proc/self/fd"))

    first, second = left_after_reading(), left_after_reading()
    assert second[0] == first[0] and first[0].count("fsspecIO") == 1 and second[1] <= first[1] + 2


def test_importing_storage_changes_no_logger_and_starts_no_thread():
    program = (
        "import logging, threading, dist_ssl.storage.remote, dist_ssl.storage.web\n"
        "assert not logging.getLogger('aiohttp').level and threading.active_count() == 1"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
