"""Sensor images from files to features: one pixel format, found once and repeated."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors
import tifffile
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

import dist_ssl
from dist_ssl import UserError, load_backbone
from dist_ssl.config.loading import load_config
from dist_ssl.data.loading.order import Order
from dist_ssl.data.loading.own_data import OwnData
from dist_ssl.data.loading.pixel_survey import find_pixels
from dist_ssl.data.loading.sampling import spread_indices, spread_shards
from tests.rigs.jobs import Job
from tests.rigs.pixels import scenes
from tests.rigs.runs import TINY

QUICK = {"train.steps": 2, "train.batch_size": 8, "eval.every_epochs": 0}


def write_tiles(folder, images, **options):
    folder.mkdir(exist_ok=True)
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    for number, image in enumerate(images):
        tifffile.imwrite(folder / f"{number:02d}.tif", image, **options)
    return folder


def found_in(images, settings=None):
    dataset = OwnData(list(images))
    return find_pixels(dataset, Order(dataset.counts, 0, 4, 4), load_config(TINY, settings or {}))


def train(tmp_path, data, name="run", settings=None, **given):
    settings = QUICK | {"run_dir": tmp_path / name, "data.train": data} | (settings or {})
    return dist_ssl.train(TINY, settings, **given)


def embedded(run, data, out):
    dist_ssl.embed(run, data, out)
    rows = pq.read_table(out).to_pylist()
    return {row["path"]: torch.tensor(row["embedding"]) for row in rows}


def test_tiles_go_through_pack_two_ranks_embed_and_export(tmp_path):
    images = scenes(6)
    tiles, shards = write_tiles(tmp_path / "tiles", images), tmp_path / "shards"
    Job("pack", tiles, shards).succeeds()
    settings = {"train.precision": "fp64", "eval.every_epochs": 1, "data.workers": 1}
    words = [f"{key}={value}" for key, value in (QUICK | settings).items()]
    run = tmp_path / "two"
    job = Job("train", TINY, f"data.train={shards}", f"run_dir={run}", *words, ranks=2).succeeds()
    assert "Pixels: 6 channels of uint16; range " in job.stderr
    assert "Drawing" not in job.stderr
    for name in ("pairs.jpg", "neighbours-00000002.jpg"):
        assert np.asarray(Image.open(run / "pictures" / name))[:96].std() > 30

    settings["data.workers"] = 0
    train(tmp_path, shards, "one", settings | {"train.stop_at_step": 1})
    one = train(tmp_path, shards, "one", settings)
    (ours, preprocess), (theirs, other) = load_backbone(run), load_backbone(one)
    assert preprocess == other
    assert_close(ours.state_dict(), theirs.state_dict())

    features = embedded(run, shards, tmp_path / "vectors")["03.tif"]
    file = dist_ssl.export(run, tmp_path / "backbone.safetensors")
    model, preprocess = load_backbone(file)
    with safetensors.safe_open(file, "pt") as opened:
        meta = json.loads(opened.metadata()["dist_ssl"])
    assert meta["version"] == 4 and ".tif" not in json.dumps(meta)
    image = torch.from_numpy(images[3].astype("float32")).permute(2, 0, 1)[None]
    image = F.interpolate(image, meta["resize_short_side"], mode="bilinear", antialias=True)
    low, high = torch.tensor(meta["pixels"]["ranges"]).T[..., None, None]
    mean, std = (torch.tensor(meta[key])[:, None, None] for key in ("mean", "std"))
    image = (((image.round() - low) / (high - low)).clamp(*meta["pixels"]["limits"]) - mean) / std
    for given in (image, preprocess(tiles / "03.tif")[None], preprocess(images[3])[None]):
        assert_close(model(given)[0], features, atol=1e-4, rtol=1e-4)

    odd = write_tiles(tmp_path / "odd", scenes(5, count=1))
    with pytest.raises(UserError, match=r"odd/00.tif has 5 channel.* in shard-.* has 6 channel"):
        dist_ssl.embed(run, odd, tmp_path / "odd-vectors")
    with pytest.raises(UserError, match=r"data\.bands is fixed"):
        dist_ssl.embed(run, shards, tmp_path / "other", {"data.bands": [0]})
    darker = write_tiles(tmp_path / "darker", images // 2)
    again = train(tmp_path, darker, "again", {"model.init": file})
    assert load_backbone(again)[1] == preprocess


def test_a_run_on_dicom_slices_exports_to_onnx_with_one_channel(tmp_path):
    from pydicom.dataset import Dataset, FileMetaDataset
    from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian

    onnxruntime = pytest.importorskip("onnxruntime")
    (folder := tmp_path / "scans").mkdir()
    for number, image in enumerate(scenes(1, 0, 2500, count=8)):
        scan = Dataset()
        scan.file_meta = FileMetaDataset()
        scan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        scan.SOPClassUID, scan.PatientName = CTImageStorage, "Hidden^Name"
        scan.set_pixel_data(image[..., 0], "MONOCHROME2", 12)
        if number % 2:
            scan.RescaleSlope, scan.RescaleIntercept = 1, -1024
        scan.save_as(folder / f"{number}.dcm", enforce_file_format=True)
    run = train(tmp_path, folder, settings={"eval.every_epochs": 1})
    assert not any(b"Hidden" in file.read_bytes() for file in run.path.rglob("*") if file.is_file())
    preprocess = load_backbone(run)[1]
    assert preprocess.spec.pixels.ranges == (pytest.approx((-1024, 2500), abs=120),)
    session = onnxruntime.InferenceSession(dist_ssl.export(run, tmp_path / "backbone.onnx"))
    (features,) = session.run(None, {"images": preprocess(folder / "2.dcm")[None].numpy()})
    expected = embedded(run, folder, tmp_path / "vectors")["2.dcm"]
    assert_close(torch.from_numpy(features[0]), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("low", "high", "dtype", "marker"),
    [
        (1000, 2023, "uint16", 0),
        (200, 3800, "int16", -9999),
        (-1000, 2000, "int32", -32768),
        (-25, -2, "float32", np.nan),
        (-3, 3, "float64", -1.7e308),
        (0.02, 0.4, "float32", -3.4e38),
    ],
)
def test_the_range_gives_full_contrast_whatever_the_gaps_and_hot_pixels(low, high, dtype, marker):
    images = scenes(5, low, high, dtype)
    images[::2, :12] = marker
    images[1, 0, :3] = np.array([20, 25, 30])[:, None] * (high - low) // 4 + 5
    pixels, mean, std = found_in(images)
    assert_close(
        np.array(pixels.ranges), np.array([[low, high]] * 5, float), rtol=0, atol=(high - low) / 25
    )
    assert mean == pytest.approx([0.5] * 5, abs=0.06) and std == pytest.approx([0.27] * 5, abs=0.03)


def test_gaps_reach_neither_a_transform_nor_the_loss(tmp_path):
    images, seen = scenes(2, -25, -2, "float32"), []
    images[:, :4], images[:, 10, 10], images[0, 20, 20], images[3] = -9999, np.inf, np.nan, np.nan

    def transform(view):
        seen.append(view)
        return view

    run = train(tmp_path, None, settings={"views.transform": transform}, dataset=list(images))
    assert np.isfinite([row["loss"] for row in run.metrics]).all()
    seen = np.array(seen)
    assert seen.dtype == np.float32 and seen.shape[1:] == (16, 16, 2)
    assert seen.min() > -25.1 and seen.max() < -1.9


def test_three_channels_are_colour_if_they_share_a_scale():
    images = scenes(3, 0, 4095)
    pixels = found_in(images).pixels
    assert pixels.colour and len(set(pixels.ranges)) == 1
    assert not found_in(images, {"views.colour": False}).pixels.colour
    assert not found_in(images // np.array([1, 1, 50], "uint16")).pixels.colour
    one_scale = {"data.value_range": [0, 4095]}
    assert found_in([*images[:4], *scenes(1)], one_scale).pixels.channels == 3
    assert found_in([*scenes(3, 0, 255, "uint8"), *scenes(1, 0, 255, "uint8")]).pixels.photos


def test_the_fourth_band_is_a_channel_unless_it_behaves_like_transparency(tmp_path):
    images = scenes(4, 0, 255, "uint8")
    tagged = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
    infrared = sorted(write_tiles(tmp_path / "infrared", images, **tagged).iterdir())
    assert found_in(infrared).pixels.channels == 4
    images[..., 3] = 255 * (images[..., 3] > 60)
    cut_out = write_tiles(tmp_path / "cut-out", images, **tagged)
    preprocess = load_backbone(train(tmp_path, cut_out))[1]
    assert preprocess.spec.pixels.photos
    with pytest.raises(UserError, match="has 4 channel"):
        preprocess(infrared[0])


def test_settings_override_what_is_found():
    settings = {"data.bands": [4, 0], "data.value_range": [[0, 4000], [0, 8000]]}
    pixels, mean, _ = found_in(scenes(6) // np.array([1, 1, 1, 1, 4, 1], "uint16"), settings)
    assert pixels.ranges == ((0, 4000), (0, 8000)) and pixels.limits == (0, 1)
    assert mean == pytest.approx((0.125, 0.25), abs=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data.bands": [6]}, "has 6 channel.* and so no 6"),
        ({"data.value_range": [[0, 1], [0, 2]]}, "has 2 pair"),
        ({"data.value_range": [5, 5]}, "low must be less than high"),
        ({"views.mean": [0, 0, 0]}, "views.mean has 3 value"),
        ({"views.colour": True}, "choose red, green and blue"),
        (
            {"model.backbone": "tests.rigs.plugins:Small"},
            "views of 6 channels .* Build it for that many",
        ),
    ],
)
def test_settings_that_do_not_suit_the_channels_are_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path, None, settings=settings, dataset=list(scenes(6)))


@pytest.mark.parametrize("odd", [scenes(4, count=1), scenes(6, 0, 1, "float32", 1)])
def test_images_that_disagree_are_named(odd):
    with pytest.raises(UserError, match=r"dataset\[16\] has .*, and dataset\[\d+\] has 6 channel"):
        found_in([*scenes(6), *odd])


def test_a_deep_image_among_photos_stops_the_run_until_it_is_taken_as_a_photo(tmp_path):
    folder = write_tiles(tmp_path / "photos", scenes(3, 0, 255, "uint8", 96), photometric="rgb")
    dataset = OwnData([np.zeros((1, 1), "uint8")] * 96)
    unseen = min({*range(96)} - {*spread_indices(dataset, spread_shards(dataset, 16), 16)})
    tifffile.imwrite(folder / f"{unseen:02d}.tif", scenes(1, count=1)[0, ..., 0])
    settings = {"train.steps": 3, "train.batch_size": 32}
    with pytest.raises(UserError, match=rf"{unseen:02d}.tif has 1 .*\.tif has 8-bit.*as_photos"):
        train(tmp_path, folder, settings=settings)
    assert train(tmp_path, folder, settings=settings | {"data.as_photos": True}).step == 3
