"""What version 0.2.0 began keeps its pixels, samples and labels, though they now read otherwise.

That version wrote all of `stored/` but the data. Never make any of it again.

- `images.tar.xz` has a folder for each kind of file that new runs read in another way.
  `inputs.npz` holds each one's saved spec, and what its preprocessing gave for each file.
- `data.tar.xz` has folders, tables and shards whose samples or labels new runs read in another
  way. Each of `runs/` is paused at step 3, beside its metrics and weights when left unbroken.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from torch.testing import assert_close

import dist_ssl
from dist_ssl import UserError, load_backbone
from dist_ssl.evaluation.trained.opening import Preprocess
from dist_ssl.models.weights import spec_from_json
from tests.rigs.pixels import checked
from tests.rigs.plugins import Small

STORED = Path(__file__).with_name("stored")


def unpacked(name, folder):
    with tarfile.open(STORED / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def outcomes(preprocess, files):
    """NaN for a file that is refused."""
    inputs = np.full((len(files), preprocess.spec.pixels.channels, 8, 8), np.nan, "f4")
    for number, path in enumerate(files):
        try:
            inputs[number] = preprocess(path)
        except UserError:
            continue
    return inputs


def test_stored_pixel_formats_give_the_pixels_that_they_gave(tmp_path):
    stored = np.load(STORED / "inputs.npz")
    kinds = sorted(unpacked("images.tar.xz", tmp_path).iterdir())
    assert len(kinds) == len(stored) / 2
    for kind in kinds:
        files, expected = sorted(kind.iterdir()), stored[kind.name]
        spec = spec_from_json(json.loads(str(stored[f"{kind.name}.spec"])))
        # The second time, it has been saved again by today's code.
        for _ in range(2):
            found = outcomes(Preprocess(spec, "crop"), files)
            np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=kind.name)
            spec = spec_from_json(json.loads(json.dumps(spec.saved())))
        settings = {"views.size": 8, "data.as_photos": spec.pixels.takes_any}
        try:
            today = outcomes(checked(files, settings), files)
        except UserError:
            continue
        assert today.shape != expected.shape or not np.allclose(today, expected, atol=0.01), kind


def own_data(root):
    files = sorted((root / "numbers").rglob("*.tif"))
    return [(path.read_bytes(), path.parent.name) for path in files]


def places(name, root):
    """The settings that name a run's data, and its `dataset`."""
    if name == "python":
        return {}, own_data(root)
    sources = [
        root / name for name in ("numbers", "table/list.csv", "batches", "hub", "fields.tar")
    ]
    return {"data.train": sources, "eval.train": root / "numbers"}, None


@pytest.mark.parametrize("name", ["files", "python"])
def test_a_stored_run_goes_on_with_its_samples_labels_and_scores(tmp_path, name, capsys):
    root = unpacked("data.tar.xz", tmp_path / "data")
    stored = shutil.copytree(STORED / "runs" / name, tmp_path / "stored")
    settings, dataset = places(name, root)
    settings |= {"run_dir": stored / "run", "data.cache_dir": tmp_path / "cache"}
    # The second launch starts from today's record.
    for pause in (4, None):
        settings["train.stop_at_step"] = pause
        run = dist_ssl.train(stored / "run/config.yaml", settings, dataset=dataset)
    assert "afresh" not in capsys.readouterr().err
    unbroken = list(map(json.loads, (stored / "unbroken.jsonl").read_text().splitlines()))
    for key in ("keys", "knn_top1", "knn_error"):
        ours, theirs = (
            [row[key] for row in metrics if key in row] for metrics in (run.metrics, unbroken)
        )
        assert ours == theirs
    ours, theirs = (
        load_backbone(model, backbone=Small().double())[0].state_dict()
        for model in (run, stored / "final.safetensors")
    )
    assert_close(ours, theirs, rtol=0, atol=1e-8)


def test_a_stored_embedding_folder_is_finished_with_its_labels(tmp_path):
    root = unpacked("data.tar.xz", tmp_path / "data")
    vectors = shutil.copytree(STORED / "vectors", tmp_path / "vectors")
    dist_ssl.embed(STORED / "runs/files/run", root / "batches", vectors, {"eval.part_size": 3})
    ours, theirs = (pq.read_table(path).to_pydict() for path in (vectors, STORED / "whole.parquet"))
    np.testing.assert_allclose(ours.pop("embedding"), theirs.pop("embedding"), atol=1e-6)
    assert ours == theirs and set(ours["class_name"]) == {"train", "val"}
