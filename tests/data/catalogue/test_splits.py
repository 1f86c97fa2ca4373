"""One source is one split of images, or it is refused."""

import re

import pytest
import torch

from dist_ssl.config.loading import build_config
from dist_ssl.data.catalogue.indexing import Search, open_dataset
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.distributed.processes.ranks import Ranks
from dist_ssl.distributed.world import World
from dist_ssl.errors import UserError
from dist_ssl.evaluation.classes import Labels, Unscorable, check_bank
from dist_ssl.evaluation.labelled import open_labelled_sets
from tests.rigs import files
from tests.rigs.catalogue import dataset, settings

IMAGES = [(f"{number}.png", files.encode(files.picture(number))) for number in range(3)]


def for_training(*sources):
    return open_dataset(Search(list(map(str, sources)), settings(), one_split=True), Ranks())


def test_a_hub_folder_with_two_splits_is_refused_until_each_is_named(tmp_path):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"):
        files.write_parquet(tmp_path / f"{name}.parquet", IMAGES)
    for source in (tmp_path, tmp_path / "*.parquet"):
        with pytest.raises(UserError, match=r"several splits: test-0.*, train-0") as refusal:
            for_training(source)
    assert len(for_training(re.search("'(.*)'", str(refusal.value))[1])) == 6
    assert len(for_training(tmp_path / "{train,test}-*")) == len(dataset(str(tmp_path))) == 9


def test_shards_in_folders_named_by_split(tmp_path):
    for split in ("train", "val"):
        files.write_shards(tmp_path / "test" / split, [2, 2])
    with pytest.raises(UserError, match=r"several splits: train/000\.tar, val/000\.tar"):
        for_training(tmp_path / "**/*.tar")
    assert len(for_training(tmp_path / "test/train")) == 4


@pytest.mark.parametrize(
    ("folders", "words"),
    [
        (("train", "trainannot", "val", "valannot"), "holds the splits train, val"),
        (("train2017", "val2017"), "holds the splits train2017, val2017"),
        (("images/Training/a", "images/Testing/a"), "images holds the splits Testing, Training"),
    ],
)
def test_folders_that_are_no_classes(tmp_path, folders, words):
    data = files.write_photos(tmp_path / "data", 8, folders)
    with pytest.raises(UserError, match=words):
        for_training(data)
    with pytest.raises(UserError, match=words):
        pack(data, tmp_path / "out", 9, None)
    with pytest.raises(Unscorable, match=words):
        open_labelled_sets(build_config({"eval": {"train": str(data)}}), World(torch.device("cpu")))
    assert len(for_training(*(data / name for name in folders))) == 8


def test_splits_as_the_classes_of_shards_cannot_be_scored():
    with pytest.raises(Unscorable, match="holds the splits train, val"):
        check_bank(Labels("bank", ("train", "trainannot", "val", "valannot")))


@pytest.mark.parametrize(
    "classes",
    [("bus", "train"), ("bullet_train", "test_tube", "ant", "bee", "cat"), ("mask", "no_mask")],
)
def test_classes_that_only_sound_like_splits(tmp_path, classes):
    assert len(for_training(files.write_photos(tmp_path, 5, classes))) == 5


def test_files_that_are_not_read_are_counted_by_type(tmp_path):
    for name in ("a.nrrd", "b.nrrd", "c.NRRD", "d.txt", "IM0001", "1.2.840.7"):
        (tmp_path / name).touch()
    words = r"3 \.nrrd, 2 \(no ending\), 1 \.txt files, which are not read"
    with pytest.raises(UserError, match=f"no images, beside {words}") as refusal:
        dataset(str(tmp_path))
    assert ".tar" not in str(refusal.value)
    files.picture(0).save(tmp_path / "preview.png")
    with pytest.raises(UserError, match=f"only 1 image.*{words}"):
        dataset(str(tmp_path))
