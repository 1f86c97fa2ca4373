import itertools
import os
import random
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch

from dist_ssl.config.schema import Data, Views
from dist_ssl.data.catalogue.dataset import Dataset, check_same_data, recorded_shards
from dist_ssl.data.catalogue.shards import Shard
from dist_ssl.data.loading.loader import Plan
from dist_ssl.data.loading.opening import Demand, Node, open_loader, worker_count
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.views.geometry import RandomCrops
from dist_ssl.data.views.user_code import resolve_transform
from dist_ssl.errors import UserError
from tests.rigs.files import encode, picture, write_shards


def opened(dataset, parts, workers=0, transform=None, epoch=0, **options):
    plans = (
        Plan(
            part, 100 * epoch + 2 * part[:, None] + np.arange(2), stand_ins=lambda n: iter([n + 1])
        )
        for part in map(np.array, parts)
    )
    demand = Demand(plans, max(map(len, parts)), lambda _: [0], lanes=1)
    cutter = RandomCrops(Views(size=8), transform)
    return open_loader(dataset, demand, cutter, Data(workers=workers), Node(), **options)


def load(dataset, parts, **options):
    """`(views, N, 8, 8, 3)` pixels, the samples' descriptions, and the faults."""
    with opened(dataset, parts, **options) as loader:
        batches = [loader.next().result(60) for _ in parts]
    pixels = np.concatenate([batch.pixels for batch in batches], axis=1)
    faults = {index: fault for batch in batches for index, fault in batch.faults.items()}
    return pixels, [meta for batch in batches for meta in batch.metadata], faults


def leftovers():
    return set(threading.enumerate()), set(psutil.Process().children())


def draws():
    return [random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))]


def seed_generators():
    random.seed(1), np.random.seed(1), torch.manual_seed(1)


def test_shards_give_the_same_with_workers_and_nothing_is_left(tmp_path):
    write_shards(tmp_path, [12], bad=[4])
    dataset, before = Dataset([Shard(str(tmp_path / "000.tar"), "a", 12)]), leftovers()
    parts = [range(first, first + 2) for first in range(0, 12, 2)]
    alone, shared = (load(dataset, parts, workers=workers, describe=True) for workers in (0, 2))
    assert leftovers() == before
    assert np.array_equal(alone[0], shared[0]) and alone[1:] == shared[1:]
    assert [meta.label for meta in alone[1][:6]] == [0, 1, 2, 0, 2, 2]
    assert alone[2] == {4: "0004 in a: it is not an image"}


def test_closing_stops_a_batch_that_is_under_way():
    class Slow(list):
        pause = 0

        def __getitem__(self, index):
            time.sleep(self.pause)
            return picture(index)

    dataset, before = OwnData(Slow(range(1000))), leftovers()
    Slow.pause = 0.05
    with opened(dataset, [range(1000)]) as loader:
        loader.next()
    assert leftovers() == before


def test_users_draws_depend_on_sample_and_epoch_alone():
    class Noisy:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            colour = [random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))]
            return b"junk" if index == 2 else np.full((9, 9, 3), colour, np.uint8)

    def stamp(crop):
        crop[0, 0] = random.randrange(256), np.random.randint(256), int(torch.randint(256, ()))
        return crop

    seed_generators()
    undisturbed = [draws() for _ in range(2)]
    seed_generators()
    dataset = OwnData(Noisy())
    whole = load(dataset, [range(8)], transform=stamp)[0]
    assert draws() == undisturbed[0]
    split = load(dataset, [range(5, 8), range(5)], transform=stamp, workers=1)[0]
    assert draws() == undisturbed[1]
    assert np.array_equal(whole, np.roll(split, -3, axis=1))
    later = load(dataset, [range(8)], transform=stamp, epoch=1)[0]
    both = np.concatenate([whole, later], axis=1)
    for numbers in (both[0, :, 1, 1], both[:, :, 0, 0].reshape(-1, 3)):
        assert all(len(set(column)) > 0.75 * len(numbers) for column in numbers.T)
        assert (numbers[:, 1] != numbers[:, 2]).mean() > 0.75


def test_all_kinds_of_image_give_the_same_views(tmp_path):
    for mode in ("RGB", "L"):
        image = picture(0).convert(mode)
        image.save(path := tmp_path / "image.png")
        array = np.asarray(image)
        kinds = [
            image,
            array,
            np.asfortranarray(np.atleast_3d(array)),
            path,
            str(path),
            encode(image),
        ]
        views = [load(OwnData([kind]), [[0]])[0] for kind in kinds]
        assert all(np.array_equal(view, views[0]) for view in views) and views[0].std() > 5


def test_labels_are_read_on_request():
    labels = [3, np.int64(4), torch.tensor(5), -1, None, "cat", {"boxes": []}]
    dataset = OwnData([(picture(0), label) for label in labels])
    metadata = load(dataset, [range(6)], describe=True)[1]
    assert [meta.label or meta.class_name for meta in metadata] == [3, 4, 5, None, None, "cat"]
    assert load(dataset, [[6]])[1][0].label is None
    with pytest.raises(UserError, match=r"label of dataset\[6\] is a dict"):
        load(dataset, [[6]], describe=True)


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([torch.zeros(3, 8, 8)], r"dataset\[0\] is a Tensor.*ToTensor"),
        ([np.zeros((8, 8, 3), complex)], "complex128, not integers or floats"),
        ([np.zeros((3, 8, 8), np.uint8)], r"\(3, 8, 8\).*channels last"),
        ([np.zeros((0, 8), np.uint8)], r"shape \(0, 8\)"),
        ([{"image": 0}], "is a dict"),
        ([(1, 2, 3)], "gives 3 things"),
        (["absent.png"], "'absent.png', and no file"),
        ([], "is empty"),
        (iter([1]), "must have __len__"),
        ("photos", "data.train"),
    ],
)
def test_mistakes_in_a_data_set_are_refused_at_once(items, words):
    with pytest.raises(UserError, match=words):
        OwnData(items)


def test_an_exception_in_a_data_set_comes_with_its_index_and_traceback():
    class Faulty(list):
        def __getitem__(self, index):
            return picture(1 // (index - 1) % 2)

    with pytest.raises(UserError, match=r"(?s)dataset\[1\] raised.*1 // \(index.*ZeroDivision"):
        load(OwnData(Faulty(range(1000))), [[0, 1]])


def test_another_data_set_is_told_apart():
    items = [(picture(number), 0) for number in range(40)]
    before = recorded_shards(OwnData(items).record())

    def check(other):
        check_same_data(OwnData(other).shards, before, [], "dataset", "")

    check([(np.asarray(image), label) for image, label in items])
    for other in (items[:-1], items[::-1], [(image, 1) for image, _ in items]):
        with pytest.raises(UserError, match="not the data"):
            check(other)


def test_a_data_set_with_a_generator_of_its_own_can_resume(capsys):
    seeds = itertools.count()

    class Changing(list):
        def __getitem__(self, index):
            return picture(next(seeds))

    assert OwnData(Changing(range(4))).fingerprint() == OwnData(Changing(range(4))).fingerprint()
    assert "checks only its length" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("transform", "words"),
    [
        (lambda crop: None, "returned a NoneType"),
        (torch.from_numpy, "returned a Tensor"),
        (lambda crop: crop / 255, "returned a float64 array"),
        (lambda crop: crop[1:], r"shape \(7, 8, 3\).*\(8, 8, 3\)"),
        (lambda crop: crop.size(), "(?s)views.transform raised.*not callable"),
    ],
)
def test_mistakes_in_a_transform(transform, words):
    with pytest.raises(UserError, match=words):
        load(OwnData([picture(0)]), [[0]], transform=transform)


def test_a_transform_is_found_by_name(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert resolve_transform("numpy:flipud") is resolve_transform(np.flipud) is np.flipud
    for name in ("numpy:absent", "absent:function", "numpy:pi", "numpy:ndarray"):
        with pytest.raises(UserError, match=f"views.transform: .*{name}"):
            resolve_transform(name)
    with pytest.raises(UserError, match="given from Python"):
        resolve_transform("mine:<lambda>")


def test_short_passes_get_fewer_workers():
    def count(workers, total):
        return worker_count(Data(workers=workers), Node(has_gpu=True), Demand([], 100, list, total))

    assert [count(8, None), count(8, 400), count("auto", 2000)] == [8, 2, 0]
    assert count("auto", None) >= 1


NO_MEMORY = """
import resource, sys, numpy as np, psutil
from dist_ssl.data.catalogue.shard_store import ShardStore
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.catalogue.tables import read_folder
from dist_ssl.config.schema import Data
from dist_ssl.errors import Failure
from dist_ssl.data.loading.reading import Reader
from dist_ssl.data.views.geometry import CentreCrop

sample = read_folder(sys.argv[1], Selection(), None).sample(0)
reader = Reader(ShardStore(Data()), CentreCrop(8))
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**26,) * 2)
try:
    reader.read([sample], np.zeros((1, 1)), [np.empty((1, 8, 8, 3), np.uint8)])
except Failure as failure:
    print(failure)
"""


def test_an_image_too_large_for_the_memory_is_named_and_not_replaced(tmp_path):
    picture(0).convert("1").resize((12000, 12000)).save(tmp_path / "huge.png", compress_level=1)
    output = subprocess.check_output([sys.executable, "-c", NO_MEMORY, tmp_path], text=True)
    assert f"not enough memory to decode {os.path.join(tmp_path, 'huge.png')}" in output


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slot_is_used_again_only_once_nothing_refers_to_its_pixels(tmp_path, workers):
    write_shards(tmp_path, [12])
    dataset, parts = Dataset([Shard(str(tmp_path / "000.tar"), "a", 12)]), [range(2), range(2, 4)]
    with opened(dataset, parts[:1] + parts[1:] * 40, workers, wrap=torch.from_numpy) as loader:
        held = loader.next().result(60).pixels[1][1]
        copy = held.clone()
        for _ in range(40):
            assert not torch.equal(loader.next().result(60).pixels[1][1], copy)
        assert torch.equal(held, copy) and len(loader.ring) <= 8


def test_views_go_to_the_plans_rows_and_a_run_of_rows_is_no_copy(tmp_path):
    write_shards(tmp_path, [12], bad=[1])
    dataset, places = Dataset([Shard(str(tmp_path / "000.tar"), "a", 12)]), np.arange(4)
    plan = Plan(places, 2 * places[:, None] + np.arange(2), lambda n: iter([n + 1]))
    plan.rows = np.array([[0, 2, 1, 3], [3, 2, 1, 0]])
    demand, cutter = Demand([plan], 4, lambda _: [0]), RandomCrops(Views(size=8))
    with open_loader(dataset, demand, cutter, Data(workers=0), Node()) as loader:
        batch = loader.next().result(60)
    assert np.array_equal(batch.first(4).pixels, load(dataset, [range(4)])[0])
    assert np.shares_memory(batch.views_at(0, np.array([0, 2])), batch.pixels[0])
