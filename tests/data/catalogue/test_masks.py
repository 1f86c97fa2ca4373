"""Every way to store masks gives each image its own, and no mask is taken for an image."""

import json
import shutil

import numpy as np
import pytest

from dist_ssl.config.mask_classes import MaskClasses
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.masks import has_masks
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.masks import WholeWithMask
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.errors import UserError
from tests.rigs import catalogue, files, masked

SAMPLES = [masked.sample(seed) for seed in range(4)]
IMAGES = [files.encode(image) for image, _ in SAMPLES]
MASKS = [masked.png(mask) for _, mask in SAMPLES]


def read(opened):
    cutter = WholeWithMask(4, classes=MaskClasses.of_values([0, 1, 2]))
    reader = Reader(ShardStore(catalogue.settings()), cutter, True)
    reader.items, count = getattr(opened, "items", None), len(opened)
    pixels = [np.empty((count, 4, 4, 3), np.uint8)]
    return reader.read(opened.samples(np.arange(count)), np.zeros((count, 1), np.int64), pixels)


def assert_has_the_masks(opened):
    assert has_masks(opened, catalogue.settings())
    np.testing.assert_array_equal([meta.mask for meta in read(opened)], [m for _, m in SAMPLES])


def write(folder, image_name, mask_name):
    for number in range(4):
        for name, content in ((image_name, IMAGES[number]), (mask_name, MASKS[number])):
            path = folder / name.format(number)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    return folder


def tar(path, image_name="{}.png", mask_name="{}.mask.png", masks=MASKS):
    members = [(image_name.format(number), image) for number, image in enumerate(IMAGES)]
    members += [(mask_name.format(number), mask) for number, mask in enumerate(masks)]
    path.write_bytes(files.tar_bytes(sorted(members)))
    return path


@pytest.mark.parametrize(
    ("image_name", "mask_name", "source", "settings"),
    [
        ("images/{}.jpg", "masks/{}.png", "", {}),
        ("Images/a.{}.JPG", "Labels/a.{}.PNG", "", {}),
        ("images/{}.jpg", "masks/{}_mask.png", "", {}),
        ("images/{}.jpg", "masks/{}.jpg.png", "", {}),
        ("images/site {}/a.jpg", "masks/site {}/a.png", "", {}),
        ("case-{}/img/a.ome.tif", "case-{}/mask/a.tif", "", {}),
        ("images/val/{}.jpg", "annotations/val/{}.png", "images/val", {}),
        ("images/{}.jpg", "truth/{}.png", "", {"mask_field": "truth"}),
    ],
)
def test_folders(tmp_path, image_name, mask_name, source, settings):
    opened = catalogue.dataset(str(write(tmp_path, image_name, mask_name) / source), **settings)
    assert_has_the_masks(opened)
    assert not {meta.class_name for meta in read(opened)} & {"images", "Images", "img"}


def test_tables(tmp_path):
    write(tmp_path, "a/{}.jpg", "b/of {}.png")
    rows = [{"image": f"a/{number}.jpg", "Mask": f"b\\of {number}.png"} for number in (3, 1, 0, 2)]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    lines = "".join("\r\n" + ";".join(row.values()) for row in rows)
    (tmp_path / "t.csv").write_text("image;Mask" + lines, encoding="utf-8-sig")
    (tmp_path / "other.csv").write_text("image;truth" + lines)
    (tmp_path / "metadata.csv").write_text("image_file_name;mask_file_name" + lines)
    for name in ("t.jsonl", "t.csv", ""):
        assert_has_the_masks(catalogue.dataset(str(tmp_path / name)))
    assert_has_the_masks(catalogue.dataset(str(tmp_path / "other.csv"), mask_field="truth"))
    (tmp_path / "flags.csv").write_text("path,mask\na/0.jpg,yes\na/1.jpg,1 5 9 2\n")
    assert not has_masks(catalogue.dataset(str(tmp_path / "flags.csv")), catalogue.settings())


@pytest.mark.parametrize(
    ("image_name", "mask_name", "settings"),
    [
        ("{}.jpg", "{}.mask.png", {}),
        ("{}.image.png", "{}.seg.png", {}),
        ("{}.image.png", "{}.mask.png", {"member": "image.png"}),
        ("tile.{}.rgb.png", "tile.{}.mask.png", {}),
        ("{}.jpg", "{}.png", {"mask_field": "png"}),
    ],
)
def test_tars(tmp_path, image_name, mask_name, settings):
    shard = tar(tmp_path / "a.tar", image_name, mask_name)
    assert_has_the_masks(catalogue.dataset(str(shard), **settings))


def test_a_mask_is_an_image_if_the_user_says_so(tmp_path):
    shard = str(tar(tmp_path / "a.tar"))
    assert catalogue.images(catalogue.dataset(shard, member="mask.png")) == MASKS
    assert len(catalogue.dataset(shard, member="all")) == 8


def test_parquet_own_data_and_pack(tmp_path):
    images = [(f"{number}.png", image) for number, image in enumerate(IMAGES)]
    table = files.write_parquet(tmp_path / "a.parquet", images, annotation=MASKS, row_group_size=3)
    assert_has_the_masks(catalogue.dataset(str(table)))
    assert_has_the_masks(OwnData(SAMPLES))
    folder = write(tmp_path / "folder", "images/{}.png", "masks/{}.png")
    for source in (table, folder):
        pack(source, out := tmp_path / f"packed-{source.stem}", 3, max_side=16)
        metadata = sorted(read(catalogue.dataset(str(out))), key=lambda meta: meta.path)
        assert {meta.size for meta in metadata} == {(16, 12)}
        np.testing.assert_array_equal([meta.mask for meta in metadata], [m for _, m in SAMPLES])


def test_masks_are_part_of_the_data_for_work_that_uses_them(tmp_path):
    def identity(source, digests_masks=True):
        search = Search([str(source)], catalogue.settings(), digests_masks=digests_masks)
        return open_dataset(search, Ranks()).fingerprint()

    first = write(tmp_path / "a", "images/{}.png", "masks/{}.png")
    second = shutil.copytree(first, tmp_path / "b")
    assert identity(first) == identity(second)
    (second / "masks/2.png").write_bytes(MASKS[0])
    assert identity(first) != identity(second)
    assert identity(first, digests_masks=False) == identity(second, digests_masks=False)
    other = tar(tmp_path / "b.tar", masks=MASKS[::-1])
    assert identity(tar(tmp_path / "a.tar")) != identity(other)


def test_files_that_do_not_pair_up(tmp_path):
    write(tmp_path, "images/{}.png", "masks/{}.png")
    (tmp_path / "masks/1.png").rename(tmp_path / "masks/one.png")
    opened = catalogue.dataset(str(tmp_path))
    assert [meta.mask is None for meta in read(opened)] == [False, True, False, False]
    with pytest.raises(UserError, match=r"1 mask with no image.*masks/one.png"):
        pack(tmp_path, tmp_path.with_name("out"), 9, None)
    (tmp_path / "t.csv").write_text("path,mask\nimages/1.png,masks/1.png\n")
    with pytest.raises(UserError, match=r"These masks are not in .*masks/1.png"):
        pack(tmp_path / "t.csv", tmp_path.with_name("out"), 9, None)
    shutil.copytree(tmp_path / "masks", tmp_path / "labels")
    with pytest.raises(UserError, match=r"data.mask_field=labels"):
        catalogue.dataset(str(tmp_path))
