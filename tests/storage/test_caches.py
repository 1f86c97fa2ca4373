"""A cache is never the truth."""

import errno
import fcntl
import gzip
import os
import shutil

import pytest
from hypothesis import given
from hypothesis import settings as trials
from hypothesis import strategies as st

from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.errors import UserError
from dist_ssl.storage import user_cache
from dist_ssl.storage.faults import FileFault
from dist_ssl.storage.node_cache import NodeCache
from tests.rigs import files
from tests.rigs.catalogue import dataset, images, settings
from tests.rigs.servers import FileServer

IMAGES = [bytes([n + 1]) * 2000 for n in range(4)]
TAR = files.tar_bytes([(f"{n}.jpg", image) for n, image in enumerate(IMAGES)])
harms = given(st.floats(0, 1), st.binary(min_size=1, max_size=40), st.booleans(), st.booleans())


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    (tmp_path / "0.tar").write_bytes(TAR)
    (tmp_path / "0.tgz").write_bytes(gzip.compress(TAR))
    return {"cache_dir": str(tmp_path / "cache")}


def harm(path, place, junk, cut):
    with path.open("r+b") as file:
        file.seek(int(place * path.stat().st_size))
        file.truncate() if cut else file.write(junk)


@trials(max_examples=60)
@harms
def test_any_damage_to_a_copy_is_mended(tmp_path, cache, place, junk, cut, in_mid_run):
    opened, store = dataset(f"{tmp_path}/0.tgz", **cache), ShardStore(settings(**cache))
    assert images(opened, store) == IMAGES
    (copy,) = (tmp_path / "cache").glob("*.shard")
    harm(copy, place, junk, cut)
    assert images(opened, store if in_mid_run else None, **cache) == IMAGES


@trials(max_examples=30)
@harms
def test_any_damage_to_the_index_cache_is_mended(tmp_path, cache, place, junk, cut, swap):
    sources = [f"{tmp_path}/0.tar", str(tmp_path / "photos")]
    if not user_cache.folder().exists():
        files.write_photos(tmp_path / "photos", 2)
    before = dataset(sources).record()
    entries = sorted(user_cache.folder().glob("*/*"))
    assert len(entries) >= 3
    for entry in entries:
        harm(entry, place, junk, cut)
    if swap:
        dataset(sources)
        shutil.copy(entries[0], entries[1])
    assert dataset(sources).record() == before and images(dataset(sources[0])) == IMAGES


def test_two_readers_of_a_damaged_copy_fetch_it_once(tmp_path, cache):
    with FileServer(tmp_path) as server:
        (shard,) = dataset(f"{server.url}/0.tar", **cache).shards
        stores = [ShardStore(settings(**cache)) for _ in range(2)]
        with stores[0].open(shard) as first, stores[1].open(shard) as second:
            harm(next((tmp_path / "cache").glob("*.shard")), 0, b"", cut=True)
            for descriptor, table in (first, second):
                assert [table.read_image(descriptor, row) for row in range(4)] == IMAGES
        assert server.downloads == ["0.tar"] * 2


def test_mending_never_lets_in_a_source_that_has_changed(tmp_path, cache):
    (shard,) = dataset(f"{tmp_path}/0.tgz", **cache).shards
    shard.digest = None
    with ShardStore(settings(**cache)).open(shard) as (descriptor, table):
        harm(next((tmp_path / "cache").glob("*.shard")), 0, b"", cut=True)
        other = files.tar_bytes([(f"{n}.jpg", b"other") for n in range(4)])
        (tmp_path / "0.tgz").write_bytes(gzip.compress(other))
        with pytest.raises(FileFault, match="changed"):
            table.read_image(descriptor, 0)


def test_the_folder_may_be_removed_at_any_moment(tmp_path, cache):
    opened, store = dataset(f"{tmp_path}/0.tgz", **cache), ShardStore(settings(**cache))
    beats = []

    def beat(grace=0.0):
        beats.append(grace)
        if len(beats) == moment:
            shutil.rmtree(tmp_path / "cache")

    store.storage.beat = beat
    for moment in range(1, 8):
        beats.clear()
        shutil.rmtree(tmp_path / "cache")
        assert images(opened, store) == IMAGES and len(beats) > moment
    shutil.rmtree(tmp_path / "cache")
    assert store.cache.limit() > 0


def test_on_nfs_the_downloads_of_others_stay(tmp_path, cache, monkeypatch):
    flock = fcntl.flock

    def flock_as_on_nfs(file, how):
        if how & fcntl.LOCK_EX and fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", flock_as_on_nfs)
    with NodeCache(settings(**cache)).partial_copy(100, lambda: None) as others:
        (tmp_path / "cache" / f"{'0' * 24}.part").write_bytes(b"of a killed job")
        assert len(dataset(f"{tmp_path}/0.tgz", **cache)) == 4
        assert list(map(str, (tmp_path / "cache").glob("*.part"))) == [others.file.name]


@pytest.mark.parametrize(
    ("call", "number", "words"),
    [("fcntl.flock", errno.ENOLCK, "no file locks"), ("os.fsync", errno.ENOSPC, "No space")],
)
def test_a_disk_that_fails_is_named_and_not_the_server(
    tmp_path, cache, monkeypatch, call, number, words
):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(call, fail)
    with (
        FileServer(tmp_path) as server,
        pytest.raises(UserError, match=f"cache {tmp_path}/cache: .*{words}.*data.cache_dir"),
    ):
        dataset(f"{server.url}/0.tar", **cache)
