"""The same captions in every form that users keep them in."""

import csv
import json

import numpy as np
import pytest

from dist_ssl.data.catalogue import indexing
from dist_ssl.data.catalogue.dataset import check_same_data, recorded_shards
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.captions import check_has_captions
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import CentreCrop
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.errors import UserError
from tests.rigs import catalogue
from tests.rigs.files import encode, picture, tar_bytes, write_parquet

CAPTIONS = {
    "0": ('a "red" café, at night', "two dogs"),
    "1": ("[a list?]",),
    "2": (),
    "3": ("1990", "<b>bold</b>", "猫"),
}
IMAGES = {key: encode(picture(int(key))) for key in CAPTIONS}


def rows_of(captions):
    return [(key, text) for key, texts in captions.items() for text in texts[::-1] or [" "]]


def write_images(folder):
    folder.mkdir(exist_ok=True)
    for key, content in IMAGES.items():
        (folder / f"{key}.png").write_bytes(content)


def as_table(name, header, rows, **options):
    def write(folder, captions):
        write_images(folder)
        with (folder / name).open("w", encoding="utf-8-sig", newline="") as file:
            cells = [(f"{key}.png", *texts) for key, *texts in rows(captions)]
            csv.writer(file, **options).writerows([header, *cells])
        return folder if name == "metadata.csv" else folder / name

    return write


def as_json_lines(folder, captions):
    write_images(folder)
    lines = [{"image": f"{key}.png", "by": {"blip": texts}} for key, texts in captions.items()]
    (folder / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return folder / "set.jsonl"


def as_files(ending, encoding):
    def write(folder, captions):
        write_images(folder)
        for key, texts in captions.items():
            (folder / f"{key}{ending}").write_bytes("\r\n".join([*texts, ""]).encode(encoding))
        return folder

    return write


def as_tars(members):
    """Two, each with its count beside it, as img2dataset leaves them."""

    def write(folder, captions):
        folder.mkdir(exist_ok=True)
        for name, keys in (("00000", "01"), ("00001", "23")):
            parts = [
                (key + ending, content)
                for key in keys
                for ending, content in {".png": IMAGES[key], **members(captions[key])}.items()
            ]
            (folder / f"{name}.tar").write_bytes(tar_bytes(parts))
            (folder / f"{name}_stats.json").write_text('{"successes": 2}')
        return folder

    return write


def as_parquet(rows):
    def write(folder, captions):
        keys, texts = zip(*rows(captions), strict=True)
        images = [(f"{key}.png", IMAGES[key]) for key in keys]
        return write_parquet(folder / "set.parquet", images, row_group_size=2, text=list(texts))

    return write


def as_packed(folder, captions):
    out = folder.with_name(f"packed-{len(list(folder.parent.iterdir()))}")
    pack(FORMS["csv"][0](folder, captions), out, 2, None)
    return out


def in_columns(captions):
    return [(key, *texts) for key, texts in captions.items()]


def in_lists(captions):
    return [(key, list(texts) or None) for key, texts in captions.items()]


FORMS = {
    "csv": (as_table("set.csv", ["image", "Caption"], rows_of), None),
    "open_clip": (as_table("set.tsv", ["filepath", "title"], rows_of, delimiter="\t"), None),
    "metadata": (as_table("metadata.csv", ["file_name", "alt"], rows_of), "alt"),
    "pandas": (as_table("set.csv", ["path", "captions"], in_lists), None),
    "columns": (
        as_table("s.csv", ["path", "caption_0", "caption_1", "caption_2"], in_columns),
        None,
    ),
    "jsonl": (as_json_lines, "by.blip"),
    "txt": (as_files(".txt", "utf-8-sig"), None),
    "ending": (as_files(".png.caption", "utf-16"), ".caption"),
    "tar txt": (as_tars(lambda texts: {".txt": "\n".join(texts).encode()}), None),
    "tar member": (as_tars(lambda texts: {".en.txt": "\n".join(texts).encode()}), "en.txt"),
    "tar json": (as_tars(lambda texts: {".json": json.dumps({"text": texts}).encode()}), None),
    "parquet rows": (as_parquet(rows_of), None),
    "parquet lists": (as_parquet(in_lists), None),
    "packed": (as_packed, None),
}


def opened(source, before=(), captions=True, **data):
    settings = catalogue.settings(train=str(source), **data)
    return open_dataset(Search(settings.train, settings, before, captions=captions), Ranks())


def metadata(dataset):
    items = getattr(dataset, "items", None)
    reader = Reader(ShardStore(catalogue.settings()), CentreCrop(4), items=items, captions=True)
    count = len(dataset)
    pixels = [np.empty((count, 4, 4, 3), np.uint8)]
    return reader.read(dataset.samples(np.arange(count)), np.zeros((count, 1), int), pixels)


def resume(source, first, **options):
    before = recorded_shards(json.loads(json.dumps(first.record())))
    check_same_data(opened(source, before, **options).shards, before, [], "data.train", "")


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_captions_and_a_resume_refuses_others(tmp_path, form):
    write, text_field = FORMS[form]
    source = write(tmp_path / "set", CAPTIONS)
    dataset = opened(source, text_field=text_field)
    found = metadata(dataset)
    assert sorted(meta.captions for meta in found) == sorted(CAPTIONS.values())
    for meta in found:
        assert ("caption is missing" in (meta.fault or "")) == (not meta.captions)
    check_has_captions(dataset, catalogue.settings(), "clip")
    resume(source, dataset, text_field=text_field)
    plain = opened(source, captions=False)
    assert len(plain) == (7 if form == "parquet rows" else 4)

    source = write(tmp_path / "set", CAPTIONS | {"3": ("1991", "<b>bold</b>", "猫")})
    with pytest.raises(UserError, match="has changed"):
        resume(source, dataset, text_field=text_field)
    if form not in ("tar json", "packed"):  # A tar's JSON counts in every run.
        resume(source, plain, captions=False)


def test_line_breaks_of_img2dataset_are_within_one_caption(tmp_path):
    fields = json.dumps({"caption": "a dog\non grass", "other": "a pup"}).encode()
    write = as_tars(lambda _: {".txt": b"a dog\non grass", ".json": fields})
    source = write(tmp_path, CAPTIONS)
    dataset = opened(source)
    assert metadata(dataset)[0].captions == ("a dog on grass",)
    assert metadata(opened(source, text_field="other"))[0].captions == ("a pup",)
    with pytest.raises(UserError, match="captions"):
        resume(source, dataset, text_field="other")


@pytest.mark.parametrize("form", ["csv", "txt", "tar txt", "parquet rows"])
def test_a_field_that_is_not_there_is_refused(tmp_path, form):
    dataset = opened(FORMS[form][0](tmp_path, CAPTIONS), text_field="alt")
    with pytest.raises(UserError, match=r"clip needs captions, and data\.train has none in alt"):
        check_has_captions(dataset, catalogue.settings(text_field="alt"), "clip")


def test_a_data_set_in_python():
    def own(*texts):
        return OwnData([(picture(0), text) for text in texts], captions=True)

    found = metadata(own("a", ["c", "b \ud83d"], None, 7))
    assert [meta.captions for meta in found] == [("a",), ("b ?", "c"), (), ()]
    assert own(["a", "b"]).fingerprint() != own(["a", "c"]).fingerprint()
    with pytest.raises(UserError, match=r"\(image, caption\)"):
        check_has_captions(own(1, 2), catalogue.settings(), "clip")


def test_of_a_large_set_only_the_first_shard_is_read_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "_BYTES_READ_FOR_CAPTIONS", 0)
    dataset = opened(FORMS["tar txt"][0](tmp_path / "tars", CAPTIONS))
    assert [bool(shard.content) for shard in dataset.shards] == [True, False]
    assert metadata(dataset)[3].captions == CAPTIONS["3"]
    packed = opened(as_packed(tmp_path / "set", CAPTIONS))
    for key in CAPTIONS:
        with pytest.raises(UserError, match="has changed"):
            resume(as_packed(tmp_path / "set", CAPTIONS | {key: ("other",)}), packed)
