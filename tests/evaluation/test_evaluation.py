"""`eval` and `embed`, against scikit-learn and the stock model."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dist_ssl import load_backbone
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.distributed.collectives import Shares
from dist_ssl.distributed.world import World
from dist_ssl.evaluation import knn
from dist_ssl.evaluation.labelled import Labelled
from dist_ssl.evaluation.probe import Probe
from dist_ssl.job.monitoring.health import effective_rank, gram_matrix, projection_health
from tests.rigs import files
from tests.rigs.jobs import Job, column, status, wait_until
from tests.rigs.runs import train

CPU = torch.device("cpu")


def scores(run, bank, test, *settings, ranks=1):
    job = Job("eval", run, f"eval.train={bank}", f"eval.test={test}", *settings, ranks=ranks)
    return json.loads(job.succeeds().stdout.splitlines()[-1])


def embedded(run, data, out, *settings, ranks=1):
    Job("embed", run, data, out, *settings, ranks=ranks).succeeds()
    return pq.read_table(out).to_pydict()


def sklearn_knn(k):
    return KNeighborsClassifier(
        k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.1)
    )


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.multinomial(torch.tensor([8.0, 4, 2, 1]), count, True, generator=generator)
    return torch.randn(count, 10, generator=generator) + 1.5 * torch.eye(10)[labels] + 3, labels


def test_knn_in_tiles_agrees_with_sklearn(monkeypatch):
    monkeypatch.setattr(knn, "_BANK_ROWS_AT_ONCE", 64)
    monkeypatch.setitem(knn._QUERIES_AT_ONCE, "cpu", 70)
    bank, test = blobs(500, 0), blobs(300, 1)
    ours = knn.knn_accuracy(Labelled(*bank, 500), Labelled(*test, 300), 4, 20, World(CPU))
    assert ours == pytest.approx(
        100
        * sklearn_knn(20)
        .fit(*(tensor.numpy() for tensor in bank))
        .score(*(tensor.numpy() for tensor in test))
    )


def test_the_probe_agrees_with_sklearn():
    (features, labels), (test_features, _) = blobs(3000, 0), blobs(1000, 1)
    reference = make_pipeline(StandardScaler(), LogisticRegression(C=1e4)).fit(
        features.numpy(), labels.numpy()
    )
    plain, focal = (
        Probe(features, labels, 4, 30, gamma, CPU).predict(test_features).numpy()
        for gamma in (0, 2)
    )
    assert (plain == reference.predict(test_features.numpy())).mean() > 0.97
    assert 0.9 < (plain == focal).mean() < 1


def test_scores_are_the_same_on_one_and_three_ranks_and_agree_with_sklearn(
    tmp_path, unbroken, photos, test_photos
):
    alone = scores(unbroken, photos, test_photos, "eval.batch_size=16")
    assert (
        scores(
            unbroken / "checkpoints/step-00000010",
            photos,
            test_photos,
            "eval.batch_size=16",
            ranks=3,
        )
        == alone
    )
    bank, test = (embedded(unbroken, data, tmp_path / data.name) for data in (photos, test_photos))
    expected = (
        sklearn_knn(5).fit(bank["embedding"], bank["label"]).score(test["embedding"], test["label"])
    )
    assert alone["knn_top1"] == pytest.approx(100 * expected)
    probe = Probe(torch.tensor(bank["embedding"]), torch.tensor(bank["label"]), 3, 30, 0, CPU)
    balanced = balanced_accuracy_score(
        test["label"], probe.predict(torch.tensor(test["embedding"]))
    )
    assert alone["linear_balanced"] == pytest.approx(100 * balanced)
    assert (alone["train_samples"], alone["test_samples"]) == (90, 45)
    assert list(alone["linear_per_class"]) == list(files.CLASSES)


def test_eleven_bank_images_and_seven_queries_on_three_ranks(tmp_path, unbroken):
    bank, test = (
        files.write_photos(tmp_path / "bank", 11),
        files.write_photos(tmp_path / "test", 7, first_seed=50),
    )
    (test / "ant/cut.png").write_bytes(b"")
    alone, spread = (
        scores(unbroken, bank, test, "eval.k=200", "eval.batch_size=4", ranks=n) for n in (1, 3)
    )
    assert alone == spread and (alone["train_samples"], alone["test_samples"]) == (11, 7)


def test_labels_are_matched_by_class_name(tmp_path, unbroken, photos, test_photos):
    shutil.copytree(test_photos, tmp_path / "lacking", ignore=shutil.ignore_patterns("ant"))
    pack(tmp_path / "lacking", tmp_path / "packed", 25, None)
    whole = scores(unbroken, photos, test_photos)["linear_per_class"]
    del whole["ant"]
    for test in ("lacking", "packed"):
        assert scores(unbroken, photos, tmp_path / test)["linear_per_class"] == whole


def test_labels_from_a_json_field(tmp_path, unbroken):
    members = []
    for key in range(12):
        fields = {"meta": {"kind": f"<b>{key % 2}"}, "path": "/elsewhere"}
        members += [
            (f"{key}.png", files.encode(Image.new("L", (16, 16), 200 * (key % 2) + key))),
            (f"{key}.json", json.dumps(fields).encode()),
        ]
    (shard := tmp_path / "a.tar").write_bytes(files.tar_bytes(members))
    found = scores(unbroken, shard, shard, "eval.label_field=meta.kind", "eval.k=1")
    assert found["knn_top1"] == 100 and list(found["linear_per_class"]) == ["<b>0", "<b>1"]
    assert (
        "has no labels"
        in Job("eval", unbroken, f"eval.train={shard}", f"eval.test={shard}", ranks=2).fails()
    )
    table = embedded(unbroken, shard, tmp_path / "out")
    assert set(table["path"]) == set(table["label"]) == {None}


def test_embed_writes_each_image_once_with_the_models_features(tmp_path, unbroken, photos):
    pack(photos, tmp_path / "shards", 25, None)
    table = embedded(
        unbroken,
        tmp_path / "shards",
        tmp_path / "out",
        "eval.part_size=20",
        "eval.batch_size=7",
        "data.workers=1",
        ranks=3,
    )
    assert sorted(table["path"]) == sorted(
        str(path.relative_to(photos)) for path in photos.rglob("*.png")
    )
    assert table["shard"] == [f"shard-{int(key) // 25:06d}.tar" for key in table["key"]]
    assert table["label"] == [files.CLASSES.index(path[:3]) for path in table["path"]]
    model, preprocess = load_backbone(unbroken)
    expected = model(torch.stack([preprocess(Image.open(photos / path)) for path in table["path"]]))
    torch.testing.assert_close(torch.tensor(table["embedding"]), expected)


def test_embed_goes_on_after_a_kill_but_only_as_it_began(tmp_path, unbroken, shards, photos):
    out, small = tmp_path / "out", ["eval.part_size=1"]
    with Job("embed", unbroken, photos, out, *small):
        wait_until(lambda: len(list(out.glob("part-*"))) > 1)
    (out / "_SUCCESS").unlink(missing_ok=True)
    kept, *_, last = sorted(out.glob("part-*"))
    last.unlink()
    written_at = kept.stat().st_mtime_ns
    train(tmp_path / "other", shards, "seed=1").succeeds()
    assert "other weights" in Job("embed", tmp_path / "other", photos, out, *small).fails()
    assert "not the data" in Job("embed", unbroken, shards, out, *small).fails()
    assert "eval.fit=crop" in Job("embed", unbroken, photos, out, *small, "eval.fit=pad").fails()
    assert embedded(unbroken, photos, out, *small, ranks=2) == embedded(
        unbroken, photos, tmp_path / "whole", *small
    )
    assert kept.stat().st_mtime_ns == written_at and (out / "_SUCCESS").exists()


def test_a_run_that_is_still_training_can_be_used(tmp_path, shards):
    run = tmp_path / "run"
    with train(
        run,
        shards,
        "train.steps=100000",
        "checkpoint.every_steps=1",
        "checkpoint.keep=1",
        "eval.every_epochs=0",
    ) as job:
        wait_until(lambda: status(run).get("checkpoint_step"))
        assert scores(run, shards, shards)["step"] > 0
        assert len(embedded(run, shards, tmp_path / "out")["key"]) == 61
        Job("export", run, tmp_path / "model.safetensors").succeeds()
        assert job.processes[0].is_alive() and "damaged" not in job.stderr
    assert column(run, "step") == list(range(1, len(column(run, "step")) + 1))


def test_health_measures():
    assert effective_rank(gram_matrix(torch.eye(5, 9).repeat(3, 1))) == pytest.approx(5)
    assert effective_rank(gram_matrix(torch.ones(20, 9))) == pytest.approx(1, abs=1e-4)
    first = torch.randn(50, 16, generator=torch.manual_seed(0)) + 0.3
    projections = torch.cat([first, first + 1.2 * torch.randn(50, 16)])
    health = projection_health(projections, Shares((50,), 0), contrastive=True)
    unit = torch.nn.functional.normalize(projections)
    cosines, image = unit @ unit.T, torch.arange(100) % 50
    best = cosines.clone().fill_diagonal_(-1).argmax(1)
    assert {name: value.item() for name, value in health.items()} == pytest.approx(
        {
            "spread": 4 * unit.std(0, correction=0).mean().item(),
            "partner_similarity": cosines.diagonal(50).mean().item(),
            "other_similarity": cosines[image[:, None] != image].mean().item(),
            "partner_top1": 2 * (best[:50] == torch.arange(50, 100)).sum().item(),
        },
        abs=1e-5,
    )
    single = projection_health(first, Shares((50,), 0), contrastive=False, views=1)
    assert {name: value.item() for name, value in single.items()} == pytest.approx(
        {
            "spread": 4 * unit[:50].std(0, correction=0).mean().item(),
            "other_similarity": cosines[:50, :50][~torch.eye(50, dtype=bool)].mean().item(),
        },
        abs=1e-5,
    )
