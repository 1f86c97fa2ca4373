"""From scenes and volumes to features and masks, against tiles and slices that were cut by hand."""

import shutil

import nibabel
import numpy as np
import pyarrow.parquet as pq
import pytest
import rasterio
import tifffile
from nibabel.orientations import axcodes2ornt
from PIL import Image

import dist_ssl
from dist_ssl.data.catalogue.pack import pack
from tests.rigs import catalogue, runs
from tests.rigs.jobs import column, wait_for_step
from tests.rigs.runs import TEACHER, TINY
from tests.rigs.scenes import as_viewed, noise, write_scene, write_series, write_volume

QUICK = {"train.batch_size": 8, "train.steps": 8, "train.precision": "fp32", "data.workers": 0}
QUICK |= {"wandb.mode": "disabled", "checkpoint.milestones": 0, "eval.every_epochs": 0}


def blobs(height, width, seed=0):
    """`(H, W, 3)` with no zero, and its mask: where it is bright."""
    coarse = Image.fromarray(noise((height // 12, width // 12), seed=seed, high=255))
    grey = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR)).clip(min=1)
    return np.dstack([grey] * 3), (grey > 128).astype("u1")


def rows_of(folder):
    return pq.read_table(folder).to_pylist()


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    for number in range(2):
        values, mask = blobs(96, 96, number)
        write_scene(folder / f"set/images/{number}.tif", values)
        write_scene(folder / f"set/masks/{number}.tif", 255 * mask)
    own = {"model.init": TEACHER, "views.size": 48, "method.hidden_dim": 8, "data.tile": 48}
    own |= {"run_dir": folder / "run", "data.train": folder / "set"}
    return dist_ssl.train("finetune", QUICK | own).path


def predicted_by_hand(model, images, folder):
    folder.mkdir()
    for number, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{number:03}.png")
    dist_ssl.predict(model, folder, out := folder.with_suffix(".out"), {"data.tile": None})
    masks = np.stack([Image.open(path) for path in sorted(out.glob("_masks/*.png"))])
    assert 0.1 < (masks > 0).mean() < 0.9
    return masks


def test_a_scenes_mask_is_put_together_at_its_place(segmenter, tmp_path):
    values, _ = blobs(280, 130)
    values[:60, :50] = 0
    scene = write_scene(tmp_path / "scene.tif", values, nodata=0, overviews=[2])
    dist_ssl.predict(segmenter, scene, tmp_path / "out", {"eval.part_size": 5})
    rows = rows_of(tmp_path / "out")
    assert len(rows) == 6 * 3 - 1 and {row["mask"] for row in rows} == {"_masks/scene.tif"}
    tiles = [values[row["y"] :, row["x"] :][:48, :48] for row in rows]
    with rasterio.open(tmp_path / "out/_masks/scene.tif") as file, rasterio.open(scene) as source:
        assert (file.crs, file.transform, file.shape) == (
            source.crs,
            source.transform,
            source.shape,
        )
        whole, no_data = file.read(1), file.nodata
    expected, nearest = np.full(whole.shape, no_data), np.full(whole.shape, np.inf)
    from_centre = np.hypot(*np.mgrid[:48, :48] - 23.5)
    for row, mask in zip(rows, predicted_by_hand(segmenter, tiles, tmp_path / "hand"), strict=True):
        window = np.s_[row["y"] : row["y"] + 48, row["x"] : row["x"] + 48]
        np.copyto(expected[window], mask, where=from_centre < nearest[window])
        nearest[window] = np.minimum(nearest[window], from_centre)
    expected[:60, :50] = no_data
    assert no_data == 254 and (whole == expected).all()

    dist_ssl.predict(segmenter, scene, tmp_path / "half", {"data.tile_level": 1})
    with rasterio.open(tmp_path / "half/_masks/scene.tif") as file:
        assert file.shape == (140, 65) and file.bounds == source.bounds and file.crs == source.crs


def test_a_volumes_mask_lies_on_its_voxels(segmenter, tmp_path):
    voxels = np.stack([blobs(36, 48, seed)[0][..., 0] for seed in range(5)], axis=2)
    slices, affine = as_viewed(voxels), np.diag([0.5, 2, 3, 1])
    affine[:2, 3] = 20 - 0.5 * 35, 30 - 2 * 47
    stored = nibabel.Nifti1Image(voxels, np.eye(4)).as_reoriented(axcodes2ornt("SLP"))
    stored.header["descrip"] = b"Doe^Jane"
    (tmp_path / "set").mkdir()
    nibabel.save(stored, tmp_path / "set/a.nii.gz")
    write_series(tmp_path / "set/b", slices)
    write_series(tmp_path / "set/gap", slices[[0, 1, 3, 4]], "1.2.4", heights=[0, 3, 9, 12])
    tifffile.imwrite(tmp_path / "set/c.tif", slices, metadata={"axes": "ZYX"})
    dist_ssl.predict(segmenter, tmp_path / "set", tmp_path / "out", {"data.tile": None})
    expected = predicted_by_hand(segmenter, slices, tmp_path / "hand")
    for name, place in {"a": np.eye(4), "b": affine, "gap": affine, "c": None}.items():
        mask = nibabel.as_closest_canonical(nibabel.load(tmp_path / f"out/_masks/{name}.nii.gz"))
        kept = [0, 1, 3, 4] if name == "gap" else range(5)
        assert (as_viewed(np.asarray(mask.dataobj))[kept] == expected[kept]).all()
        assert place is None or np.allclose(mask.affine, place)
    mask = nibabel.load(tmp_path / "out/_masks/a.nii.gz")
    assert mask.shape == stored.shape and (mask.affine == stored.affine).all()
    assert b"Doe" not in mask.to_bytes()


def test_features_and_their_map(segmenter, tmp_path):
    values, _ = blobs(96, 144)
    values[48:, :48], values[:48, 96:] = values[:48, :48], 0
    scene = write_scene(tmp_path / "scene.tif", values, nodata=0)
    dist_ssl.embed(segmenter, scene, tmp_path / "out", {"eval.maps": tmp_path / "maps"})
    pack(scene, tmp_path / "shards", 9, None, settings=catalogue.settings(tile=48))
    dist_ssl.embed(segmenter, tmp_path / "shards", tmp_path / "packed")
    rows = rows_of(tmp_path / "out")
    packed = sorted(rows_of(tmp_path / "packed"), key=lambda row: (row["y"], row["x"]))
    model, preprocess = dist_ssl.load_backbone(segmenter)
    with rasterio.open(tmp_path / "maps/scene.features.tif") as file:
        colours = file.read().transpose(1, 2, 0)
        for row, other in zip(rows, packed, strict=True):
            tile = preprocess(values[row["y"] :, row["x"] :][:48, :48])
            for features in (row["embedding"], other["embedding"]):
                np.testing.assert_allclose(features, model(tile[None])[0].detach(), atol=1e-5)
            assert file.xy(row["y"] // 48, row["x"] // 48) == (other["map_x"], other["map_y"])
    (nearest,) = dist_ssl.search(segmenter, tmp_path / "out", image=values[48:, 96:], top=1)
    assert str(nearest.image) == "scene.tif (x96_y48)"
    assert colours[..., 3].tolist() == [[255, 255, 0], [255, 255, 255]]
    assert (colours[0, 0] == colours[1, 0]).all() and (colours[0, 0] != colours[0, 1]).any()
    with pytest.raises(dist_ssl.UserError, match=r"eval\.maps would have no effect"):
        dist_ssl.embed(
            segmenter, tmp_path / "shards", tmp_path / "no", {"eval.maps": tmp_path / "m"}
        )
    with pytest.raises(dist_ssl.UserError, match="not the data that the work began with"):
        dist_ssl.embed(segmenter, scene, tmp_path / "out", {"data.tile_stride": 40})


def test_slices_of_one_volume_do_not_vouch_for_each_other(tmp_path):
    """Labels are given by chance, and only a volume's own slices look alike."""
    for number in range(12):
        voxels = noise((4, 4, 1), seed=number).repeat(4, 0).repeat(4, 1) + noise(
            (16, 16, 6), high=4
        )
        write_volume(tmp_path / f"set/{number % 2}/{number}.nii", voxels)
    model = shutil.copytree(TEACHER, tmp_path / "run")
    scores = dist_ssl.evaluate(
        model, {"eval.train": tmp_path / "set", "eval.test": None, "eval.k": 1}
    )
    assert scores["knn_top1"] < 80 and scores["linear_top1"] < 80


def test_a_run_on_neighbours_is_the_same_on_any_layout_and_after_a_kill(tmp_path):
    values = noise((100, 120, 1), "i2", high=3000)
    values[:40, :60] = 0
    write_scene(tmp_path / "set/scene.tif", values, nodata=0, compress="deflate", tiled=True)
    write_volume(tmp_path / "set/volume.nii.gz", noise((30, 20, 6), "f4"))
    write_series(tmp_path / "set/series", noise((5, 20, 20), "i2"))
    own = ["data.tile=20", "data.pairs=true", "data.value_range=per_file", "train.precision=fp64"]
    own += [
        "train.steps=12",
        "eval.every_epochs=0",
        "log.pictures=false",
        "checkpoint.every_steps=2",
    ]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    dist_ssl.train(TINY, [f"run_dir={whole}", f"data.train={tmp_path / 'set'}", *own])
    pause = ["data.workers=1", "train.stop_at_step=9"]  # So it cannot end before the kill.
    with runs.train(broken, tmp_path / "set", *own, *pause) as job:
        wait_for_step(broken, 3)
        job.kill()
    (tmp_path / "set").rename(tmp_path / "moved")
    runs.train(broken, tmp_path / "moved", *own, ranks=2).succeeds()
    assert column(broken, "sample_keys") == column(whole, "sample_keys")
    runs.assert_same_state(whole, broken, 1e-8)
