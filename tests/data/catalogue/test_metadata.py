"""The metadata files of Hugging Face's image folders, and tables of paths other than CSV."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dist_ssl.data.catalogue.pack import pack
from dist_ssl.errors import UserError
from tests.rigs import files
from tests.rigs.catalogue import dataset, metadata

PATHS = ["batch1/000.png", "batch1/002.png", "batch2/001.png", "batch2/003.png"]
KINDS = ["cat", "dog", "dog", "cat"]


@pytest.fixture
def folder(tmp_path):
    return files.write_photos(tmp_path / "photos", 4, ("batch1", "batch2"))


def write(path, **columns):
    rows = pa.table(columns).to_pylist()
    if path.suffix == ".parquet":
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        lines = [columns, *(map(str, row.values()) for row in rows)]
        path.write_text("".join(",".join(line) + "\n" for line in lines))


def labels(source, **options):
    return {meta.path: meta.meaning for meta in metadata(dataset(str(source), **options))}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_at_the_top_or_in_each_sub_folder(folder, name, tmp_path):
    expected = dict(zip(PATHS, KINDS, strict=True))
    write(folder / name, file_name=PATHS, label=KINDS, site=[7, 7, 8, 9])
    assert labels(folder) == expected
    assert list(labels(folder, label_field="site").values()) == [7, 7, 8, 9]
    pack(folder, tmp_path / "shards", 3, None)
    assert labels(tmp_path / "shards") == expected
    (folder / name).unlink()
    write(folder / "batch1" / name, image_file_name=["000.png", "002.png"], label=KINDS[:2])
    assert list(labels(folder).values()) == ["cat", "dog", None, None]
    write(folder / "batch2" / name, file_name=["./001.png", "003.png"], label=KINDS[2:])
    assert labels(folder) == expected


def test_json_lines_as_people_save_them(folder):
    rows = [{"file_name": path, "about": {"kind": 1 + len(path) % 2}} for path in PATHS]
    rows[0] = {"file_name": PATHS[0]}
    text = "\r\n\r\n".join(map(json.dumps, rows))
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "list.jsonl").write_bytes(text.encode(encoding))
        found = labels(folder / "list.jsonl", label_field="about.kind")
        assert list(found.values()) == [None, 1, 1, 1]


def test_rows_of_several_images(folder):
    for columns in (
        {"file_names": [PATHS[:2], PATHS[2:]]},
        {"a_file_name": PATHS[::2], "b_file_name": PATHS[1::2]},
    ):
        write(folder / "metadata.jsonl", **columns, label=[5, 5])
        assert labels(folder, member="all") == dict.fromkeys(PATHS, 5)
        pairs = dataset(str(folder), pairs=True)
        assert [len(group) for group in pairs.samples(pairs.counts.cumsum() - [2, 1])] == [2, 2]
    with pytest.raises(UserError, match=r"several columns of paths.*data\.member=a_file_name"):
        dataset(str(folder))
    assert list(labels(folder, member="b")) == PATHS[1::2]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("metadata.jsonl", '{"file_name": "gone.png"}', r"not there: gone\.png \(line 1\)"),
        ("metadata.jsonl", '{"file_name": "batch1/000.png"}\n[1', "line 2: each line must be"),
        ("metadata.jsonl", '{"file_name": "batch1/000.png"}\n{"a": 1}', "line 2: no path"),
        ("metadata.jsonl", '{"id": "000", "label": 1}', "no column of paths: its fields are id"),
        ("metadata.csv", "id,label\n000,1", "no column of paths: line 1"),
        ("batch1/metadata.parquet", "junk", "not a Parquet file"),
    ],
)
def test_a_fault_is_named(folder, name, text, words):
    (folder / name).write_text(text)
    with pytest.raises(UserError, match=words):
        dataset(str(folder))


def test_pack_refuses_a_column_that_is_not_there(folder, tmp_path):
    write(folder / "list.csv", file_name=PATHS, label=KINDS)
    for source in (folder, folder / "list.csv"):
        with pytest.raises(UserError, match="--label-field is kind"):
            pack(source, tmp_path / "shards", 3, None, label_field="kind")
