"""What is reused is known by all that it was made from, and what is not ours is not replaced."""

import shutil
import threading

import numpy as np
import polars
import pytest
from torch.testing import assert_close

import dist_ssl
from dist_ssl import UserError
from dist_ssl.config.text import read_override
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.runs.best import find_best
from dist_ssl.runs.reporting.comparison import compare_runs
from dist_ssl.runs.reporting.comparison_views import write_page
from tests.rigs import files
from tests.rigs.runs import METHODS, TEACHER, TINY, assert_same_state, contents

QUICK = {"train.steps": 4, "log.pictures": False, "eval.every_epochs": 0}


@pytest.fixture
def train(tmp_path, shards):
    def launch(settings=(), name="run", config=TINY):
        own = {"run_dir": name and tmp_path / name}
        if config == TINY:
            own |= {"data.train": shards, **QUICK}
        return dist_ssl.train(config, own | dict(settings))

    return launch


def write_table(path, photos, labels):
    lines = (f"{image},{label}" for image, label in zip(sorted(photos.rglob("*.png")), labels))  # noqa: B905
    path.write_text("\n".join(["path,label", *lines]))
    return path


def test_corrected_labels_start_the_comparison_afresh_and_refuse_old_rows(
    tmp_path, train, test_photos, capsys
):
    table = write_table(tmp_path / "labels.csv", test_photos, "abc" * 15)
    still = {"optim.lr": 1e-30, "model.freeze_batch_norm": True}
    still |= {"eval.train": table, "eval.every_epochs": 0.5}
    run = train(still | {"train.stop_at_step": 2})
    dist_ssl.embed(run, table, tmp_path / "vectors")
    write_table(table, test_photos, sorted("abc" * 15))
    with pytest.raises(UserError, match="not the data"):
        dist_ssl.embed(run, table, tmp_path / "vectors")
    first, *_, last = (row["knn_top1"] for row in train(still).metrics if "knn_top1" in row)
    said = capsys.readouterr().err
    assert last > first + 10 and "starts afresh" in said and "better than the start" not in said
    assert find_best(run)[1].scored_since == 4


def test_tiles_whose_outer_bands_have_changed_are_other_data(tmp_path, train):
    (tiles := tmp_path / "tiles").mkdir()
    values = np.random.default_rng(0).random((16, 6, 40, 40), np.float32)

    def write():
        for number, tile in enumerate(values):
            np.save(tiles / f"{number}.npy", tile)

    write()
    run = train({"data.train": tiles, "train.stop_at_step": 1})
    dist_ssl.embed(run, tiles, tmp_path / "vectors")
    values[:, [0, 1, 4, 5], :-20] /= 2
    write()
    with pytest.raises(UserError, match="not the data"):
        dist_ssl.embed(run, tiles, tmp_path / "vectors")
    with pytest.raises(UserError, match="not the data"):
        train({"data.train": tiles})


def test_embed_notices_a_shard_that_changed_behind_its_manifest(tmp_path, unbroken, photos):
    pack(photos, tmp_path / "set", 30, None)
    dist_ssl.embed(unbroken, tmp_path / "set", tmp_path / "vectors")
    shard = tmp_path / "set/shard-000002.tar"
    shard.write_bytes(content := shard.read_bytes())
    assert dist_ssl.embed(unbroken, tmp_path / "set", tmp_path / "vectors").rows == 90
    shard.write_bytes(content.replace(files.CLASSES[0].encode(), files.CLASSES[0].upper().encode()))
    with pytest.raises(UserError, match="has changed"):
        dist_ssl.embed(unbroken, tmp_path / "set", tmp_path / "vectors")


def test_embed_takes_several_sources_or_a_dataset(tmp_path, unbroken, photos, test_photos):
    assert dist_ssl.embed(unbroken, [photos, str(test_photos)], tmp_path / "both").rows == 135
    items = [(files.picture(number), number % 2) for number in range(5)]
    assert dist_ssl.embed(unbroken, dataset=items, out=tmp_path / "own").rows == 5
    own = polars.read_parquet(tmp_path / "own")
    backbone, preprocess = dist_ssl.load_backbone(unbroken)
    assert own["label"].to_list() == [0, 1, 0, 1, 0]
    expected = backbone(preprocess(items[3][0])[None])[0].detach().numpy()
    assert_close(own["embedding"].to_numpy()[3].copy(), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(UserError, match="not the data"):
        dist_ssl.embed(unbroken, dataset=items[::-1], out=tmp_path / "own")
    with pytest.raises(UserError, match="either data or dataset"):
        dist_ssl.embed(unbroken, photos, tmp_path / "own", dataset=items)


@pytest.mark.parametrize(("bad", "share"), [(30, 1), (11, 0.01), (1, 0)])
def test_embed_fails_with_too_many_bad_images(tmp_path, unbroken, bad, share):
    data, out = files.write_shards(tmp_path / "set", [30], bad=range(bad)), tmp_path / "out"
    with pytest.raises(UserError, match="be read"):
        dist_ssl.embed(unbroken, data, out, {"data.max_bad_share": share, "eval.part_size": 8})
    assert not (out / "_SUCCESS").exists()
    if bad < 30:
        again = {"data.max_bad_share": 1, "eval.part_size": 8}
        assert dist_ssl.embed(unbroken, data, out, again).rows == 30 - bad


def test_export_and_compare_replace_only_their_own_files(tmp_path, train, test_photos, capsys):
    worse = {"optim.lr": 3, "eval.train": test_photos, "eval.every_epochs": 1}
    run = train(worse).path
    assert find_best(run)[1].step == 0
    for _ in range(2):
        capsys.readouterr()
        dist_ssl.export(run, tmp_path / "a.safetensors")
        write_page(compare_runs([run]), tmp_path / "runs.html")
    assert f"For those, give {run}/best.safetensors" in capsys.readouterr().err
    shutil.copy(run / "best.safetensors", tmp_path / "kept.safetensors")
    for name in ("mine.safetensors", "mine.onnx", "other.onnx.data"):
        (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    ours = [f"run/{name}.safetensors" for name in ("best", "backbone", "best.dist-ssl")]
    for name in (*ours, "kept.safetensors", "mine.safetensors", "mine.onnx", "other.onnx"):
        with pytest.raises(UserError, match="Choose another"):
            dist_ssl.export(run, tmp_path / name)
    with pytest.raises(UserError, match="no page that compare wrote"):
        write_page(compare_runs([run]), run / "report.html")
    assert contents(tmp_path) == before


def test_a_model_file_is_known_by_its_content(tmp_path, train, unbroken, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = shutil.copy(unbroken / "backbone.safetensors", tmp_path / "first.safetensors")
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    distill = dict(map(read_override, METHODS["distill-each-view"]))
    begun = distill | {"model.init": first, "method.teacher": teacher}
    run = train(begun | {"train.stop_at_step": 1}, name=None)
    moved = distill | {"model.init": first.rename(tmp_path / "moved.safetensors")}
    moved["method.teacher"] = teacher.rename(tmp_path / "elsewhere")
    for key, other in (
        ("model.init", run.path / "backbone.safetensors"),
        ("method.teacher", unbroken),
    ):
        with pytest.raises(UserError, match=key):
            train(moved | {key: other, "run_dir": run.path})
    resumed = train(moved, name=None)
    assert (resumed.path, resumed.step) == (run.path, 4)


def test_the_later_of_two_rival_settings_wins(tmp_path, train):
    parent = train().path
    longer = {"train.branch_from": parent, "train.epochs": 2}
    branch = train(longer, "branch", parent / "config.yaml")
    assert branch.step == 8
    more = {"train.continue_from": branch.path, "train.epochs": 5, "train.steps": 2}
    assert train(more, "more", branch.path / "config.yaml").step == 2
    with pytest.raises(UserError, match="where this run would end"):
        train({"train.branch_from": parent}, "idle", parent / "config.yaml")
    assert not (tmp_path / "idle").exists()


def test_a_presets_warm_up_shrinks_to_the_run(tmp_path, shards):
    short = {"data.train": shards, "train.steps": 2, "wandb.mode": "disabled", **QUICK}
    short |= {"run_dir": tmp_path / "a", "train.steps": 1, "data.workers": 0}
    assert dist_ssl.train("cifar10/quick", short).state == "finished"
    assert dist_ssl.train(tmp_path / "a/config.yaml", {"run_dir": tmp_path / "b"}).step == 1


def test_threads_get_the_same_run_or_a_refusal(tmp_path, train):
    refusals, start = {}, threading.Barrier(3)

    def attempt(name):
        start.wait()
        try:
            train(name=name)
        except UserError as error:
            refusals[name] = str(error)

    threads = [threading.Thread(target=attempt, args=(name,)) for name in "abc"]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert len(refusals) < 3 and all("Another thread" in text for text in refusals.values())
    alone = train().path
    for name in {*"abc"} - refusals.keys():
        assert_same_state(tmp_path / name, alone)
