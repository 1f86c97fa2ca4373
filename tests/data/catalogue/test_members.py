"""Samples with several images: which of them count, and pairs of them."""

import io

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import dist_ssl
from dist_ssl.config.schema import Data, Views
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.loading.reading import Reader, pick
from dist_ssl.data.views.geometry import RandomCrops
from dist_ssl.errors import UserError
from tests.rigs import files, runs
from tests.rigs.catalogue import dataset, images, metadata


def taken(tmp_path, names, **settings):
    path = tmp_path / "shard.tar"
    path.write_bytes(files.tar_bytes([(name, name.encode()) for name in names.split()]))
    return b" ".join(images(dataset(str(path), **settings))).decode()


@pytest.mark.parametrize(
    ("names", "member", "chosen"),
    [
        ("1.image.png 1.depth.png 2.image.png 2.mask.png", "image.png", "1.image.png 2.image.png"),
        ("1.image.png 1.depth.png 2.image.png", ".image.png", "1.image.png 2.image.png"),
        ("1.image.png 1.depth.png", "image", "1.image.png"),
        ("1.png 1.depth.png 2.png 2.depth.png 3.png", "png", "1.png 2.png 3.png"),
        ("1.jpg 1.png 2.jpg 2.png", "jpg", "1.jpg 2.jpg"),
        ("t.1.a.png t.1.b.png t.2.a.png t.2.b.png", "b.png", "t.1.b.png t.2.b.png"),
        ("a.0.jpg a.1.jpg b.0.jpg b.1.jpg", ["0.jpg", "1.jpg"], "a.0.jpg a.1.jpg b.0.jpg b.1.jpg"),
    ],
)
def test_several_images_are_refused_until_one_is_named(tmp_path, names, member, chosen):
    with pytest.raises(UserError, match=r"shard\.tar has samples with .*(png|jpg), .*data\.member"):
        taken(tmp_path, names)
    assert taken(tmp_path, names, member=member) == chosen
    assert taken(tmp_path, names, member="all") == names
    with pytest.raises(UserError, match="has no member typo"):
        taken(tmp_path, names, member="typo")


@pytest.mark.parametrize(
    "names",
    [
        "cat.0.jpg cat.1.jpg cat.2.jpg dog.0.jpg dog.1.jpg dog.2.jpg",
        "img.v1.jpg img.v2.jpg",
        "at_10.15.32.png at_10.16.01.png at_11.15.32.png at_11.20.00.png",
        "a_jpg.rf.1f.jpg a_jpg.rf.e2.jpg b_jpg.rf.c3.jpg",
        "1.2.840.5.dcm 1.2.840.6.dcm 1.2.841.5.dcm",
        "john.smith.jpg john.doe.jpg mary.major.jpg",
        "a.jpg a.png b.jpg c.png",
        "1.npy 2.tiff 3.dcm",
    ],
)
def test_mere_dots_are_no_members(tmp_path, names):
    assert taken(tmp_path, names) == taken(tmp_path, names, member="image.png") == names


def test_arrays_beside_images_are_no_images(tmp_path):
    names = "1.jpg 1.npy 2.jpg 2.clip.npy 3.npy"
    assert taken(tmp_path, names) == taken(tmp_path, names, member="all") == "1.jpg 2.jpg 3.npy"
    assert taken(tmp_path, names, member="npy") == "1.npy 3.npy"
    (tmp_path / "folder").mkdir()
    for name in names.split():
        (tmp_path / "folder" / name).touch()
    listed = dataset(f"{tmp_path}/folder").samples(np.arange(3))
    assert [image.path for image in listed] == ["1.jpg", "2.jpg", "3.npy"]


def test_another_programs_count_is_of_samples(tmp_path):
    members = [(f"{n}.{side}.png", b"") for n in range(2) for side in "ab"]
    for name in ("0.tar", "1.tar"):
        (tmp_path / name).write_bytes(files.tar_bytes(members))
    (tmp_path / "sizes.json").write_text('{"0.tar": 2, "1.tar": 2}')
    assert len(dataset(str(tmp_path), member="all")) == 8
    assert len(dataset(str(tmp_path), pairs=True)) == 4


@given(st.integers(1, 9), st.lists(st.floats(0, 1, exclude_max=True), min_size=2, max_size=2))
def test_a_pair_is_two_rows_of_the_group(count, draws):
    rows = range(5, 5 + count)
    pair = pick(rows, draws)
    assert len(set(pair)) == len(pair) == min(2, count) and set(pair) <= set(rows)


@pytest.fixture(scope="module")
def products(tmp_path_factory):
    """Group g has 1 + g % 3 flat images. Red gives the group, and green the image."""
    folder = tmp_path_factory.mktemp("products")
    for group in range(15):
        (folder / f"{group:02d}").mkdir()
        for n in range(1 + group % 3):
            Image.new("RGB", (20, 20), (10 * group, 50 * n, 0)).save(
                folder / f"{group:02d}/{n}.png"
            )
    return folder


def test_the_views_of_a_pair_show_two_images_of_one_group(tmp_path, products):
    pack(products, tmp_path, 4, None, groups=True)
    seeds = np.random.default_rng(0).integers(0, 2**62, (900, 2))
    for source in (products, tmp_path):
        groups = dataset(str(source), pairs=True)
        assert len(groups) == 15
        views = np.empty((2, 900, 8, 8, 3), np.uint8)
        reader = Reader(ShardStore(Data()), RandomCrops(Views(size=8)))
        reader.read(groups.samples(np.arange(900) % 15), seeds, list(views))
        (group, one, _), (same, other, _) = views[:, :, 0, 0].transpose(0, 2, 1).tolist()
        assert group == same
        assert set(zip(group, one, other, strict=True)) == {
            (10 * g, 50 * a, 50 * b)
            for g in range(15)
            for a in range(1 + g % 3)
            for b in range(1 + g % 3)
            if a != b or g % 3 == 0
        }
        assert len(metadata(dataset(str(source), pairs=True, groups=False))) == 30
    tars = sorted(map(str, tmp_path.glob("*.tar")))
    samples = list(webdataset.WebDataset(tars, shardshuffle=False))
    assert sorted(int(sample["cls"]) for sample in samples) == list(range(15))
    assert all(Image.open(io.BytesIO(sample["0.png"])).size == (20, 20) for sample in samples)


def test_pairs_are_the_same_run_on_two_ranks_and_embed_covers_every_image(tmp_path, products):
    data, common = tmp_path / "data", ["data.pairs=true", "train.precision=fp64", "train.steps=3"]
    pack(products, data, 4, None, groups=True)
    runs.train(tmp_path / "two", data, *common, "train.stop_at_step=2", ranks=2).succeeds()
    for name in ("one", "two"):
        dist_ssl.train(runs.TINY, [f"run_dir={tmp_path / name}", f"data.train={data}", *common])
    runs.assert_same_state(tmp_path / "one", tmp_path / "two", 1e-8)
    dist_ssl.embed(tmp_path / "one", data, tmp_path / "vectors")
    table = pq.read_table(tmp_path / "vectors").to_pydict()
    paths = sorted(str(path.relative_to(products)) for path in products.rglob("*.png"))
    assert sorted(table["path"]) == paths and table["class_name"] == [
        path[:2] for path in table["path"]
    ]
