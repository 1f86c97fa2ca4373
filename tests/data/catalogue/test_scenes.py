"""Tiles of scenes and slides, against the same windows as rasterio and NumPy cut them."""

import json
import shutil

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dist_ssl.data.catalogue.overview import overview
from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.catalogue.pieces import Tiling
from dist_ssl.data.decoding import blank, limits
from dist_ssl.data.decoding.images import BadImage, OtherFormat, Photo
from dist_ssl.data.loading.order import Order
from dist_ssl.errors import UserError
from tests.rigs import catalogue, scenes
from tests.rigs.scenes import noise, write_scene
from tests.rigs.servers import FileServer

TILED = {"tiled": True, "blockxsize": 32, "blockysize": 48}
LAYOUTS = {
    "strips": {},
    "packed-strips": {"compress": "lzw", "blockysize": 5},
    "planar-strips": {"interleave": "band", "ENDIANNESS": "BIG"},
    "tiles": TILED,
    "packed-tiles": TILED | {"compress": "deflate", "predictor": 2, "BIGTIFF": "YES"},
    "planar-tiles": TILED | {"compress": "zstd", "interleave": "band"},
}


def assert_are_windows(source, whole, **data):
    pieces, found = scenes.pieces(source, **data), scenes.values(source, **data)
    assert pieces
    for piece, values in zip(pieces, found, strict=True):
        left, top, right, bottom = piece.box
        np.testing.assert_array_equal(values, whole[top:bottom, left:right])
    return pieces


def corners(source, **data):
    return {piece.box[:2] for piece in scenes.pieces(source, **data)}


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(1, 200), st.integers(1, 64), st.integers(1, 64))
def test_tiles_cover_a_side_and_stay_within_it(length, side, stride):
    starts, ends = Tiling(side, min(stride, side)).spans(length)
    assert (starts[0], ends[-1]) == (0, length)
    assert (ends - starts == min(side, length)).all()
    assert (starts[1:] <= ends[:-1]).all() and (np.diff(starts) > 0).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_tiles_are_rasterios_windows_at_its_places(tmp_path, layout):
    whole = noise((110, 150, 5), "u2", high=9000)
    path = write_scene(tmp_path / "scene.tif", whole, **LAYOUTS[layout])
    pieces = assert_are_windows(path, whole, tile=40, tile_stride=36)
    assert len(pieces) == 3 * 5 and pieces[-1].box == (110, 70, 150, 110)
    with rasterio.open(path) as file:
        for place in (piece.place for piece in pieces):
            centre = file.xy(place.y + 20, place.x + 20, offset="ul")
            assert (place.map_x, place.map_y) == pytest.approx(centre, abs=1e-6)


def test_wide_strips_are_decoded_once_into_the_cache(tmp_path):
    whole, data = noise((100, 3000, 2), "u2"), {"tile": 70, "cache_dir": str(tmp_path / "cache")}
    assert_are_windows(write_scene(tmp_path / "scene.tif", whole, compress="lzw"), whole, **data)
    assert len(list(tmp_path.glob("cache/*.shard"))) == 2


@pytest.mark.parametrize("point", ["Area", "Point"])
def test_a_level_of_a_turned_scene(tmp_path, point):
    turned = scenes.TRANSFORM @ rasterio.Affine.rotation(20)
    options = {"overviews": [2, 4], "tags": {"AREA_OR_POINT": point}, **TILED}
    path = write_scene(tmp_path / "scene.tif", noise((201, 263, 3)), turned, **options)
    with rasterio.open(path, overview_level=1) as file:
        last = assert_are_windows(path, file.read().transpose(1, 2, 0), tile=20, tile_level=2)[-1]
        place = last.place
        centre = file.xy(place.y + 10, place.x + 10, offset="ul")
        assert (place.map_x, place.map_y) == pytest.approx(centre, abs=1e-6)
    with pytest.raises(UserError, match=r"has no level 3 \(data.tile_level\).*66 x 51"):
        scenes.pieces(path, tile=20, tile_level=3)


def test_a_tile_means_what_the_whole_file_does(tmp_path):
    grey, colours = noise((50, 70)), noise((3, 256), "u2", high=255) * 257
    for number, options in enumerate(
        [
            {"photometric": "miniswhite"},
            {"photometric": "palette", "colormap": colours},
            *({"extratags": [(274, "H", 1, turn, True)]} for turn in range(2, 9)),
            {"extratags": [(42112, "s", 0, '<Item sample="0" role="scale">0.5</Item>', True)]},
        ]
    ):
        tifffile.imwrite(path := tmp_path / f"{number}.tif", grey, tile=(16, 16), **options)
        assert_are_windows(path, Photo(path.read_bytes()).values(), tile=24)
    Image.fromarray(photo := noise((50, 70, 3))).save(tmp_path / "photo.png")
    assert_are_windows(tmp_path / "photo.png", photo, tile=24)


def test_channels_of_an_ome_pyramid(tmp_path):
    planes = noise((5, 96, 128), "u2")
    options = {"tile": (32, 32), "photometric": "minisblack", "compression": "zlib"}
    with tifffile.TiffWriter(path := tmp_path / "cells.ome.tif", bigtiff=True) as file:
        file.write(planes, subifds=1, metadata={"axes": "CYX"}, **options)
        file.write(planes[:, ::2, ::2], subfiletype=1, **options)
    assert_are_windows(path, planes.transpose(1, 2, 0), tile=40)
    assert_are_windows(path, planes.transpose(1, 2, 0)[::2, ::2], tile=40, tile_level=1)


def test_levels_of_one_page_and_in_wide_steps(tmp_path):
    whole = noise((256, 320, 3))
    with tifffile.TiffWriter(slide := tmp_path / "slide.ome.tif") as file:
        file.write(whole, subifds=1, tile=(32, 32))
        file.write(whole[::2, ::2], subfiletype=1, tile=(32, 32))
    assert_are_windows(slide, whole[::2, ::2], tile=40, tile_level=1)
    scene = write_scene(tmp_path / "scene.tif", whole, overviews=[8, 16])
    assert scenes.pieces(scene, tile=40, tile_level=2)[0].box == (0, 0, 20, 16)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("layout", [*LAYOUTS, "sparse", "mask", "alpha", "nan", "named"])
def test_only_tiles_with_no_data_at_all_are_left_out(tmp_path, monkeypatch, layout, is_large):
    if is_large:
        monkeypatch.setattr(blank, "_PIXELS_SEEN_WHOLE", 0)
    whole, data = noise((240, 200, 3)), {"tile": 40}
    whole[:130, :100] = 0
    whole[41, 79] = 7
    is_data, packed = whole.any(axis=2), LAYOUTS["packed-tiles"]
    options = {"nodata": 0, **LAYOUTS.get(layout, packed), "sparse_ok": layout == "sparse"}
    if layout in ("mask", "alpha", "nan", "named"):
        del options["nodata"]
    if layout == "alpha":
        whole, options = np.dstack([whole, is_data * np.uint8(255)]), options | {"alpha": "yes"}
    if layout == "nan":
        whole = np.where(whole, whole, np.nan).astype("f4")
    path = write_scene(tmp_path / "scene.tif", whole, **options)
    if layout == "mask":
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True), rasterio.open(path, "r+") as file:
            file.write_mask(is_data)
    if layout == "named":
        assert len(corners(path, **data)) == 30
        data["no_data"] = [0]
    everywhere = corners(path, keep_blank=True, **data)
    assert everywhere - corners(path, **data) == {(0, 0), (40, 0), (0, 40), (0, 80), (40, 80)}
    assert "left out 5 blank tiles" in overview(catalogue.dataset(path, **data), [])[0]


def test_glass_is_left_out_of_a_slide_but_not_snow_out_of_a_map(tmp_path):
    whole = 232 + noise((256, 320, 3), high=16)
    whole[70:120, 130:250] = (225, 160, 205)
    whole[200:212, 20:32] = (90, 50, 140)
    tissue = {(128, 64), (192, 64), (0, 192)}
    slide = scenes.write_slide(tmp_path / "slide.svs", whole, compression="zlib")
    assert corners(slide, tile=64) == tissue
    assert_are_windows(slide, whole, tile=64)
    assert_are_windows(slide, whole[::4, ::4], tile=16, tile_level=1)
    assert (
        corners(scenes.write_slide(tmp_path / "a.svs", whole, compression="jpeg"), tile=64)
        == tissue
    )
    tifffile.imwrite(tmp_path / "flat.tif", whole)
    assert corners(tmp_path / "flat.tif", tile=64) == tissue
    assert len(corners(write_scene(tmp_path / "snow.tif", whole), tile=64)) == 20
    tifffile.imwrite(tmp_path / "glass.tif", whole[:64])
    with pytest.raises(UserError, match=r"All 5 tiles .* are blank.*data.keep_blank=true"):
        corners(tmp_path / "glass.tif", tile=64)
    with pytest.raises(UserError, match=r"slide.svs is a slide.*set data.tile"):
        corners(slide)


def test_a_file_past_the_limit_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_PIXELS", 5000)
    monkeypatch.setattr("dist_ssl.data.decoding.scene.MOST_PIXELS", 5000)
    path = write_scene(tmp_path / "scene.tif", whole := noise((100, 100, 2)))
    with pytest.raises(UserError, match=r"past the limit for one image.*set data.tile"):
        catalogue.dataset(tmp_path)
    with pytest.raises(BadImage, match=r"data.tile"):
        Photo(path.read_bytes()).values()
    assert_are_windows(tmp_path, whole, tile=50)


def test_damaged_and_changed_scenes(tmp_path):
    whole = noise((96, 96, 3))
    good = write_scene(tmp_path / "good.tif", whole, nodata=0, **LAYOUTS["packed-tiles"])
    content = bytearray(good.read_bytes())
    (tmp_path / "cut.tif").write_bytes(content[:-2000])
    start = tifffile.TiffFile(good).pages.first.dataoffsets[0]
    content[start : start + 99] = bytes(99)
    (tmp_path / "spoilt.tif").write_bytes(content)
    faults = [meta.fault for meta in catalogue.metadata(catalogue.dataset(tmp_path, tile=48))]
    cut, spoilt = filter(None, faults)
    assert len(faults) == 9 and "truncated" in cut and "spoilt.tif (x 0, y 0)" in spoilt
    begun = catalogue.dataset(good, tile=48)
    write_scene(good, whole[::-1])
    with pytest.raises(UserError, match="was changed or removed"):
        catalogue.metadata(begun)
    assert catalogue.dataset(good, tile=48).shards[0].digest != begun.shards[0].digest


def test_range_requests_read_only_the_tiles_that_are_asked_for(tmp_path):
    whole = noise((1536, 1536, 3))
    path = write_scene(tmp_path / "scene.tif", whole, tiled=True, compress="packbits")
    with scenes.RangeServer(tmp_path) as server:
        remote = catalogue.dataset(f"{server.url}/scene.tif?token=secret", tile=200)
        assert remote.shards[0].digest == catalogue.dataset(path, tile=200).shards[0].digest
        assert "secret" not in json.dumps([remote.record(), overview(remote, [])])
        server.faults = [503]
        (piece,) = remote.samples(np.array([8]))
        np.testing.assert_array_equal(scenes.reader().photo(piece).values(), whole[200:400, :200])
        assert server.sent < path.stat().st_size / 8
        write_scene(path, whole[:99])
        with pytest.raises(UserError, match="was changed or removed"):
            catalogue.metadata(remote)
        with pytest.raises(UserError, match=r"lost.tif is not there"):
            catalogue.dataset(f"{server.url}/lost.tif", tile=200)
    with FileServer(tmp_path) as server, pytest.raises(UserError, match="no range requests"):
        catalogue.dataset(f"{server.url}/scene.tif", tile=200, retries=0)


@pytest.fixture
def masked(tmp_path):
    """Five scenes. A pixel's class can be told from its first band."""
    for number in range(5):
        whole = noise((64, 96, 4), "u2", number, high=1000 * (number + 1))
        write_scene(tmp_path / f"set/images/{number}.tif", whole, overviews=[2])
        write_scene(tmp_path / f"set/masks/{number}.tif", (whole[..., 0] % 3).astype("u1"), **TILED)
    return tmp_path / "set"


def test_masks_are_cut_with_their_scenes(masked):
    reader = scenes.reader()
    with rasterio.open(masked / "masks/4.tif") as file:
        classes = file.read(1)
    Image.fromarray(classes).save(masked / "masks/4.png")
    (masked / "masks/4.tif").unlink()
    for source in (masked, masked / "images/[12].tif", masked / "images/4.tif"):
        for piece in scenes.pieces(source, tile=40):
            assert (reader.mask(piece).codes == reader.photo(piece).values()[..., 0] % 3).all()
    halved = scenes.pieces(masked, tile=32, tile_level=1)[-1]
    assert (reader.mask(halved).codes == classes[1::2, 33::2]).all()
    write_scene(
        masked / "masks/0.tif", classes, scenes.TRANSFORM @ rasterio.Affine.translation(5, 0)
    )
    write_scene(masked / "masks/1.tif", classes[:, :60])
    pieces = scenes.pieces(masked, tile=96)
    with pytest.raises(OtherFormat, match="different places on the map"):
        reader.mask(pieces[0])
    with pytest.raises(OtherFormat, match="96 x 64 px and its mask 1 of 60 x 64"):
        reader.mask(pieces[1])


def test_scenes_volumes_and_masks_in_a_bucket(masked, s3):
    scenes.write_volume(masked / "images/head.nii.gz", voxels := noise((20, 20, 3)))
    scenes.write_volume(masked / "masks/head.nii.gz", voxels % 3)
    scenes.write_series(masked / "images/series", noise((3, 20, 20), "i2"))
    s3.upload(masked, "set")
    local, remote = (catalogue.dataset(place, tile=64) for place in (masked, "s3://bucket/set"))
    assert remote.shards[0].digest == local.shards[0].digest
    np.testing.assert_equal(scenes.as_read(remote), scenes.as_read(local))
    assert len(catalogue.dataset("s3://bucket/set/images/*.tif", tile=64)) == 10


def test_batches_mix_scenes_and_a_held_out_set_splits_none(masked):
    shutil.copy(masked / "images/0.tif", masked / "images/copy.tif")
    opened = catalogue.dataset(masked, tile=32)
    paths = np.array([piece.file.path for piece in scenes.pieces(masked, tile=32)])
    assert len(set(paths[Order(opened.counts, 0, 12, 1).indices(0, range(12))])) > 3
    held = scenes.held_out(opened)
    assert held.any() and not set(paths[held]) & set(paths[~held])
    assert held[0] == held[-1]


def test_partners_share_an_edge(tmp_path):
    whole = noise((60, 80, 1))
    whole[20:40, 20:40] = 0
    opened = catalogue.dataset(
        write_scene(tmp_path / "a.tif", whole, nodata=0), tile=20, pairs=True
    )
    samples = opened.samples(np.arange(len(opened)))
    found = {first.box[:2]: {other.box[:2] for other in others} for first, others in samples}
    assert len(found) == 11
    for (x, y), others in found.items():
        assert others == {(x - 20, y), (x + 20, y), (x, y - 20), (x, y + 20)} & found.keys()


def test_pack_keeps_pixels_places_masks_and_sides(masked, tmp_path):
    data = {"tile": 32, "value_range": "per_file"}
    pack(masked, tmp_path / "shards", 12, None, settings=catalogue.settings(**data))
    packed, direct = catalogue.dataset(tmp_path / "shards"), catalogue.dataset(masked, **data)
    found, expected = (scenes.as_read(opened, **data) for opened in (packed, direct))
    assert len(found) == 30 and found.keys() == expected.keys() and list(found) != list(expected)
    np.testing.assert_equal(found, expected)
    assert scenes.held_out(packed).sum() == 6
    with pytest.raises(OtherFormat, match=r"larger than data.tile"):
        scenes.as_read(packed, tile=16)
    pack(
        masked / "images",
        tmp_path / "groups",
        99,
        None,
        groups=True,
        settings=catalogue.settings(tile=32),
    )
    assert len(catalogue.dataset(tmp_path / "groups", pairs=True)) == 5 * 2
