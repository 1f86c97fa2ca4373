"""Files that are not what their names say, and counts that are off."""

import gzip
import json
import os

import numpy as np
import pytest

from dist_ssl.data.decoding.images import BadImage
from dist_ssl.errors import UserError
from dist_ssl.storage.faults import FileFault
from tests.rigs import files
from tests.rigs.catalogue import dataset, images
from tests.rigs.servers import FileServer


@pytest.mark.parametrize("filler", [b"\0", b"x"])
def test_a_gzip_that_is_no_tar_is_refused_before_it_fills_the_cache(tmp_path, filler):
    (tmp_path / "0.tgz").write_bytes(gzip.compress(filler * 2**22) * 1000)
    with pytest.raises(UserError, match=r"0\.tgz is not a tar file"):
        dataset(f"{tmp_path}/0.tgz", cache_dir=f"{tmp_path}/cache", cache_size="10MB")


def test_an_empty_compressed_shard_is_sound(tmp_path):
    (tmp_path / "0.tgz").write_bytes(gzip.compress(files.tar_bytes([])))
    assert dataset(f"{tmp_path}/0.tgz", cache_dir=f"{tmp_path}/cache").counts.tolist() == [0]


@pytest.mark.parametrize("name", ["001.tar", "001.tgz", "manifest.json", "sizes.json"])
def test_a_fifo_is_named(tmp_path, name):
    os.mkfifo(files.write_shards(tmp_path, [2]) / name)
    with pytest.raises(UserError, match=f"{name} is not a regular file"):
        dataset(str(tmp_path))


def test_a_link_that_loops_or_leads_to_a_fifo_is_one_bad_file(tmp_path):
    folder = files.write_photos(tmp_path / "photos", 1)
    os.mkfifo(tmp_path / "fifo")
    for name, target in (("loop.jpg", "loop.jpg"), ("other", "other"), ("pipe.jpg", "../../fifo")):
        (folder / "ant" / name).symlink_to(target)
    opened = dataset(str(folder))
    good, loop, pipe = opened.samples(np.arange(len(opened)))
    assert good.read() == (folder / "ant/000.png").read_bytes()
    for sample, words in ((loop, "symbolic links"), (pipe, "not a regular file")):
        with pytest.raises(BadImage, match=words):
            sample.read()


@pytest.mark.parametrize(
    ("version", "words"),
    [("1", 'version must be 1 or 2, not "1"'), (None, "not null"), (3, "newer dist-ssl")],
)
def test_a_manifests_version(tmp_path, version, words):
    manifest = {"format": "dist-ssl-manifest", "version": version, "shards": []}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=words):
        dataset(str(tmp_path))


@pytest.mark.parametrize("text", ["{", "[]", '{"splits": {"train": {"filenames": "{0..1}.tar"}}}'])
def test_another_programs_file_that_makes_no_sense_is_passed_over(tmp_path, text):
    (files.write_shards(tmp_path, [2, 3]) / "_info.json").write_text(text)
    assert dataset(str(tmp_path)).counts.tolist() == [2, 3]


@pytest.mark.parametrize("remote", [False, True])
def test_index_counts_again_and_a_run_keeps_the_counts_that_it_began_with(tmp_path, remote):
    data, cache = files.write_shards(tmp_path / "data", [2, 3, 4]), {"cache_dir": f"{tmp_path}/c"}
    with FileServer(data) as server:
        source = f"{server.url if remote else data}/00{{0..2}}.tar"
        (data / "sizes.json").write_text('{"000.tar": 1, "001.tar": 5, "002.tar": 4}')
        began = dataset(source, **cache)
        assert began.counts.tolist() == [2, 5, 4]
        with pytest.raises(FileFault, match=r"holds 3 samples where 5 .*`dist-ssl index`"):
            images(began, **cache)
        assert dataset(source, thorough=True, **cache).counts.tolist() == [2, 3, 4]
        counted = dataset(source, **cache)
        assert len(images(counted, **cache)) == 9
        assert dataset(source, began, **cache).counts.tolist() == [2, 5, 4]
        assert dataset(source, counted, **cache).counts.tolist() == [2, 3, 4]


def test_a_run_that_counted_for_itself_resumes_beside_counts_that_are_off(tmp_path):
    data = files.write_shards(tmp_path / "data", [2, 3])
    began = dataset(str(data))
    split = {"filenames": ["000.tar", "001.tar"], "shard_lengths": [3, 3]}
    (data / "_info.json").write_text(json.dumps({"splits": {"train": split}}))
    assert dataset(str(data), began).record() == began.record()
    moved = data.rename(tmp_path / "moved")
    assert dataset(str(moved), began).fingerprint() == began.fingerprint()
