"""A label means the same in a folder, a table, a shard and Python, in training and in scores."""

import json
import os
import subprocess
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dist_ssl.data.catalogue import labels
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.loading.labels import check_has_labels, class_of
from dist_ssl.errors import UserError
from dist_ssl.evaluation.classes import Labels, Unscorable, match_classes
from tests.rigs import files
from tests.rigs.catalogue import dataset, metadata, settings

NAMES = ("-1", "01", "1")
IMAGE = files.encode(files.picture(0))


def table(folder, text):
    for name in "abc":
        (folder / f"{name}.png").write_bytes(IMAGE)
    (folder / "table.csv").write_text(text)
    return [meta.meaning for meta in metadata(dataset(str(folder / "table.csv")))]


def test_names_that_look_like_numbers_stay_three_classes(tmp_path):
    folder = files.write_photos(tmp_path / "folder", 3, NAMES)
    pack(folder, tmp_path / "packed", 9, None)
    members = [(f"{name}.png", IMAGE) for name in NAMES]
    members += [(f"{name}.json", json.dumps({"kind": name}).encode()) for name in NAMES]
    (tmp_path / "a.tar").write_bytes(files.tar_bytes(members))
    parquet = files.write_parquet(tmp_path / "a.parquet", members[:3], list(NAMES))
    found = [metadata(dataset(str(source))) for source in (folder, tmp_path / "packed", parquet)]
    found.append(metadata(dataset(f"{tmp_path}/a.tar"), "kind"))
    (classes,) = {frozenset(map(class_of, each)) for each in found}
    assert len(classes) == 3 and min(classes) == 1
    assert table(tmp_path, "path,label\na.png,-1\nb.png,01\nc.png,1") == list(NAMES)
    assert match_classes(Labels("bank", NAMES), Labels("test", NAMES))[0] == list(NAMES)
    with pytest.raises(Unscorable, match="cannot be matched"):
        match_classes(Labels("bank", {1, 2}), Labels("test", {"01", "1"}))


def test_padded_names_beside_class_numbers_are_refused_in_training(tmp_path, shards):
    both = dataset([str(files.write_photos(tmp_path, 2, ("00", "01"))), str(shards)])
    with pytest.raises(UserError, match="whether the name 00 is the class number 0"):
        check_has_labels(both, settings(), "supcon")


@given(st.sets(st.text("-01.,a", min_size=1, max_size=3), min_size=1))
def test_no_two_names_are_one_class(names):
    numbers = {labels.class_number(name) for name in names}
    assert len(numbers) == len(names) and min(numbers) >= 0


def test_cells_with_commas_are_as_written(tmp_path):
    assert table(tmp_path, 'path,label\na.png,"1,0"\nb.png,"3,0"\nc.png,1') == ["1,0", "3,0", "1"]
    assert table(tmp_path, "path;label\na.png;1,0\nb.png;3,0\nc.png;1") == ["1,0", "3,0", "1"]
    assert table(tmp_path, "path;label\na.png;1,0\nb.png;3,0\nc.png;") == [1, 3, None]
    assert table(tmp_path, "path,label\na.png,007\nb.png,010\nc.png,7.0") == ["007", "010", "7.0"]
    assert table(tmp_path, "path,label\na.png,007\nb.png,010\nc.png,100") == [7, 10, 100]


def test_a_row_is_never_taken_for_the_header(tmp_path):
    rows = "a.png,text\nb.png,image\nc.png,image"
    assert table(tmp_path, f"file,label\n{rows}") == ["text", "image", "image"]
    with pytest.raises(UserError, match="no column of paths: line 1 is scan,label"):
        table(tmp_path, f"scan,label\n{rows}")


def test_a_long_cell_is_read_and_a_large_file_of_another_kind_is_not(tmp_path):
    assert table(tmp_path, f'path,mask,label\na.png,"{"1 " * 100_000}",4\nb.png,,5') == [4, 5]
    for start, words in ((b"", "this is no table"), (b"1,2\n" * 200, "no column of paths")):
        (tmp_path / "huge.csv").write_bytes(start + b"1234")
        os.truncate(tmp_path / "huge.csv", 6 * 10**9)
        tracemalloc.start()
        with pytest.raises(UserError, match=words):
            dataset(f"{tmp_path}/huge.csv")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 10**8


def test_accented_names_under_an_ascii_locale(tmp_path):
    files.write_photos(tmp_path, 2, ("caf\u00e9", "th\u00e9"))
    text = "path,label\ncaf\u00e9/000.png,caf\u00e9\nth\u00e9/001.png,th\u00e9\n"
    (tmp_path / "table.csv").write_text(text, encoding="utf-8")
    program = """
import sys
from dist_ssl.data.catalogue import tables
from dist_ssl.data.catalogue.selection import Selection
assert sys.getfilesystemencoding() == "ascii"
for read, name in ((tables.read, "/table.csv"), (tables.read_folder, "")):
    images = read(sys.argv[1] + name, Selection(), None)
    print(ascii([images.classes, images.image(0).read()[1:4], images.digests()]))
"""
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-c", program, tmp_path]
    output = subprocess.check_output(command, env=os.environ | ascii_locale, text=True)
    (shard,) = dataset(str(tmp_path)).shards
    expected = [["caf\u00e9", "th\u00e9"], b"PNG", (shard.digest, shard.content)]
    assert output.splitlines() == [ascii(expected)] * 2
