"""Tables of paths, as people save them."""

import csv
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dist_ssl.data.catalogue.pack import pack
from dist_ssl.errors import UserError
from tests.rigs import files
from tests.rigs.catalogue import dataset, metadata

CLEAN = "path,label\nant/000.png,3\nbee/001.png,10\ncat/002.png,\n"
ROWS = [("ant/000.png", 3, None), ("bee/001.png", 10, None), ("cat/002.png", None, None)]


@pytest.fixture
def folder(tmp_path):
    return files.write_photos(tmp_path / "photos", 3)


def opened(folder, text, name="table.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return dataset(str(folder if name == "metadata.csv" else folder / name), **options)


def rows(data):
    return [(meta.path, meta.label, meta.class_name) for meta in metadata(data)]


def test_every_way_to_save_it_gives_the_clean_result(folder):
    forms = [
        CLEAN.replace(",", ";").replace(";3", ";3,0"),
        CLEAN.replace(",", "\t"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=,\nOur photos; by hand,\n\n" + CLEAN,
        CLEAN.replace("\n", "\n\n,\n"),
        CLEAN.replace("ant/000.png,3", '"ant/000.png","3"'),
        CLEAN.replace("/", "\\"),
        CLEAN.replace(",10", ",1.000000e+01"),
        CLEAN.replace("ant/", "./ant/").replace("bee/", f"{folder}/bee/"),
        ",File Name,Class\n0,cat/002.png,nan\n1,bee/001.png,10.0\n2,ant/000.png,3.0",
        CLEAN.replace(",", " , ").replace("\n", " \n "),
        CLEAN.replace("png,\n", "png,-1\n") + CLEAN,
    ]
    for form in [CLEAN, *forms]:
        data = opened(folder, form)
        assert (rows(data), data.fingerprint()) == (ROWS, dataset(str(folder)).fingerprint()), form


@settings(max_examples=40)
@given(
    st.lists(st.text('ab,;"|\té', min_size=1).map(lambda it: f"x{it}x"), min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_names_come_back_under_any_dialect(folder, names, delimiter, quoting):
    with (folder / "table.tsv").open("w", newline="", encoding="utf-8") as file:
        table = [("class", "image"), *zip(names, (row[0] for row in ROWS), strict=True)]
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows(table)
    found = [meta.class_name for meta in metadata(dataset(str(folder / "table.tsv")))]
    assert found == [" ".join(name.split()) for name in names]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (CLEAN + "ant/gone.png,3\n", r"not there: ant/gone.png \(line 5\)"),
        (CLEAN + "ant\\000.png,4\n", r"ant/000.png two labels: 3 \(line 2\) and 4 \(line 5\)"),
        (CLEAN.replace("10", '"10'), "line 3: a quote is not closed"),
        (CLEAN.replace("10", "10,5"), "line 3: 3 cells"),
        (CLEAN.replace("10", "1.000"), "line 3: the label 1.000 is unclear"),
        (CLEAN.replace("10", "#REF!"), "line 3: the label #REF! is unclear"),
        (CLEAN + ",4\n", "line 5: no path"),
        (CLEAN.replace("10", "é").encode("cp1252"), "line 3: this is not UTF-8"),
        (CLEAN.partition("\n")[2], "no column of paths: line 1 is ant/000.png,3"),
        (CLEAN.replace("label", "label,label"), "two columns are named label"),
        ("path,label\n", "lists no images"),
        ("", "it is empty"),
    ],
)
def test_a_fault_is_named_with_its_line(folder, text, words):
    with pytest.raises(UserError, match=words):
        opened(folder, text)


def test_accents_as_another_system_stores_them(folder):
    files.picture(0).save(folder / "caf\u00e9.png")
    assert rows(opened(folder, "path\ncafe\u0301.png\n")) == [("caf\u00e9.png", None, None)]


def test_a_folders_metadata_lists_and_labels_its_images(folder, capsys):
    text = "file_name,label,site\nant/000.png,b,7\nbee/001.png,a,8\n"
    assert rows(opened(folder, text, "metadata.csv")) == [
        ("ant/000.png", 1, "b"),
        ("bee/001.png", 0, "a"),
    ]
    assert "does not list: cat/002.png" in capsys.readouterr().err
    assert [meta.label for meta in metadata(dataset(str(folder), label_field="site"))] == [7, 8]
    captions = opened(folder, text.replace("label", "caption"), "metadata.csv")
    assert [meta.class_name for meta in metadata(captions)] == ["ant", "bee"]
    assert len(opened(folder, "camera,iso\nold,100\n", "metadata.csv")) == 3


def test_labels_decide_a_run_only_if_they_group_its_samples(folder, tmp_path):
    tables = CLEAN, CLEAN.replace("10", "3")
    assert len({opened(folder, text).fingerprint() for text in tables}) == 1
    assert [len(opened(folder, text, pairs=True)) for text in tables] == [3, 2]
    moved = shutil.copytree(folder, tmp_path / "moved")
    here, there = (dataset(str(place / "table.csv"), pairs=True) for place in (folder, moved))
    assert here.fingerprint() == there.fingerprint()


def test_pack_takes_a_table(folder, tmp_path):
    opened(folder, CLEAN)
    pack(folder / "table.csv", tmp_path / "out", 2, None)
    assert sorted(rows(dataset(str(tmp_path / "out")))) == ROWS
