"""Parquet files with the images inside."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dist_ssl
from dist_ssl.data.catalogue import manifest, parquet
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.decoding import limits
from dist_ssl.errors import UserError
from tests.rigs import files
from tests.rigs.catalogue import dataset, images, metadata, settings
from tests.rigs.runs import TINY, assert_same_state
from tests.rigs.servers import FileServer

IMAGES = [(f"{n}.png", files.encode(files.picture(n, label=n))) for n in range(30)]
CONTENTS = [content for _, content in IMAGES]
LABELS = [n % 3 for n in range(30)]


@pytest.fixture
def cache(tmp_path):
    return {"cache_dir": str(tmp_path / "cache")}


def write_set(folder, labels=LABELS, **options):
    for number, part in enumerate((slice(13), slice(13, 30))):
        path = folder / f"train-{number}.parquet"
        files.write_parquet(path, IMAGES[part], labels[part], files.CLASSES, **options)
    return folder


def test_local_and_remote_give_the_same_weights_and_resume_exactly(tmp_path):
    data = write_set(tmp_path / "data", row_group_size=5)

    def train(name, source, **more):
        places = {"run_dir": tmp_path / name, "data.cache_dir": tmp_path / f"{name}-cache"}
        return dist_ssl.train(TINY, places | {"data.train": source, "train.steps": 5} | more)

    train("unbroken", data)
    with FileServer(data) as server:
        for name, source in (("local", data), ("remote", f"{server.url}/train-{{0..1}}.parquet")):
            assert train(name, source, **{"train.stop_at_step": 3}).step == 3
            # Neither labels nor the way that the file is cut are part of the run.
            write_set(data, labels=LABELS[::-1], row_group_size=len(name))
            assert train(name, source).step == 5
            assert_same_state(tmp_path / "unbroken", tmp_path / name)
    cache = {"data.cache_dir": tmp_path / "cache"}
    dist_ssl.embed(tmp_path / "local", data, tmp_path / "vectors", cache)
    table = pq.read_table(tmp_path / "vectors").to_pydict()
    assert table["path"] == [name for name, _ in IMAGES] and table["label"] == LABELS[::-1]
    assert table["class_name"] == [files.CLASSES[label] for label in LABELS[::-1]]

    photos = files.write_photos(tmp_path / "photos", 30)
    rows = [f"{path.relative_to(photos)};x;{path.parent.name}\n" for path in photos.rglob("*.png")]
    (photos / "kinds.csv").write_text("".join(["path;label;kind\n", *rows]))
    by_table = {"eval.train": photos / "kinds.csv", "eval.label_field": "kind"}
    scores = [
        dist_ssl.evaluate(tmp_path / "local", settings)
        for settings in (by_table, {"eval.train": photos})
    ]
    assert scores[0] == scores[1]


def test_every_way_to_name_and_store_the_images(tmp_path, cache):
    data = write_set(tmp_path / "data")
    files.picture(0).save(data / "preview.png")
    first = dataset(str(data), **cache)
    manifest.write_new(tmp_path / "set.json", first.shards)
    (tmp_path / "plain").mkdir()
    for name, part in (("a", CONTENTS[:13]), ("b", CONTENTS[13:])):
        table = pa.table({"jpg": pa.array(part, pa.large_binary())})
        pq.write_table(table, tmp_path / f"plain/{name}.parquet", compression="zstd")
    for source in (f"{data}/*", f"{tmp_path}/set.json", f"{tmp_path}/plain"):
        opened = dataset(source, **cache)
        assert images(opened, **cache) == CONTENTS and opened.fingerprint() == first.fingerprint()


def test_labels_of_each_kind(tmp_path, cache):
    more = {"site": ["x", None, "y"], "grade": [3.0, float("nan"), 4.0], "tags": [[1], [], [2]]}
    path = str(files.write_parquet(tmp_path / "a.parquet", IMAGES[:3], [2, -1, 0], "abc", **more))

    def labels(field):
        found = metadata(dataset(path, label_field=field, **cache), field, **cache)
        return [(meta.label, meta.class_name) for meta in found]

    assert labels(None) == [(2, "c"), (None, None), (0, "a")]
    assert labels("site") == [(None, "x"), (None, None), (None, "y")]
    assert labels("grade") == [(3, None), (None, None), (4, None)]
    with pytest.raises(UserError, match=r"a\.parquet has list.* in tags"):
        labels("tags")


def test_several_columns_of_images(tmp_path, cache):
    depths = [b"m0", None, b"m2"]
    path = str(
        files.write_parquet(tmp_path / "a.parquet", IMAGES[:3], row_group_size=2, depth=depths)
    )
    with pytest.raises(UserError, match=r"several columns of images: depth, image.*data\.member"):
        dataset(path, **cache)
    assert images(dataset(path, member="image", **cache), **cache) == CONTENTS[:3]
    pairs = dataset(path, pairs=True, **cache)
    assert len(pairs) == 3
    assert images(pairs, **cache) == [b"m0", *CONTENTS[:2], b"m2", CONTENTS[2]]


def test_labels_make_groups_and_pack_joins_them_across_files(tmp_path, cache):
    data = write_set(tmp_path / "data")
    assert len(dataset(f"{data}/train-0.parquet", pairs=True, **cache)) == 3
    with pytest.raises(UserError, match="pack --groups"):
        dataset(str(data), pairs=True, **cache)
    pack(data, tmp_path / "out", 2, None, groups=True, settings=settings(**cache))
    assert dataset(f"{tmp_path}/out", pairs=True).counts.tolist() == [2, 1]
    found = {
        meta.path: (meta.label, meta.class_name) for meta in metadata(dataset(f"{tmp_path}/out"))
    }
    assert found == {f"{n}.png": (n % 3, files.CLASSES[n % 3]) for n in range(30)}


def test_what_holds_no_images_is_named(tmp_path, cache):
    whole = files.write_parquet(tmp_path / "a.parquet", [IMAGES[0], ("lost.png", None)])
    assert metadata(dataset(str(whole), **cache), **cache)[1].fault.startswith("lost.png in a.parq")
    (tmp_path / "cut.parquet").write_bytes(whole.read_bytes()[:-9])
    pq.write_table(pa.table({"path": ["a.png"]}), tmp_path / "paths.parquet")
    for name, words in (("cut", "is cut short"), ("paths", "has no column of image bytes")):
        with pytest.raises(UserError, match=f"{name}.parquet {words}"):
            dataset(f"{tmp_path}/{name}.parquet", **cache)


def test_a_cache_too_small_for_a_file_and_its_download(tmp_path, cache):
    size = files.write_parquet(tmp_path / "a.parquet", IMAGES).stat().st_size
    with FileServer(tmp_path) as server, pytest.raises(UserError, match=r"Set data\.cache_size"):
        dataset(f"{server.url}/a.parquet", cache_size=size * 3 // 2, **cache)


def test_parquet_files_beside_tars_or_images_are_not_the_data(tmp_path):
    for folder in (files.write_shards(tmp_path / "a", [4]), files.write_photos(tmp_path / "b", 4)):
        pq.write_table(pa.table({"caption": ["hi"]}), folder / "000.parquet")
        assert len(dataset(str(folder))) == 4
    assert len(dataset(f"{tmp_path}/a/*")) == 4


def test_a_cell_past_the_limit_is_one_bad_image_and_takes_no_room(tmp_path, cache, monkeypatch):
    for module in (limits, parquet):
        monkeypatch.setattr(module, "MOST_BYTES", 10**5)
    path = files.write_parquet(
        tmp_path / "a.parquet", [IMAGES[0], ("big", bytes(10**6)), IMAGES[1]]
    )
    opened = dataset(str(path), **cache)
    faults = [meta.fault for meta in metadata(opened, **cache)]
    assert faults == [None, "big in a.parquet: it is over 256 MB", None]
    assert opened.shards[0].unpacked_size < 10**4
