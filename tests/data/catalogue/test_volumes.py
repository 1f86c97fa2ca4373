"""Slices of NIfTI files, DICOM series and frames, and TIFF stacks."""

import os

import nibabel
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from nibabel.orientations import axcodes2ornt
from pydicom import Dataset

from dist_ssl.data.catalogue.pack import pack
from dist_ssl.data.catalogue.selection import Selection
from dist_ssl.data.decoding.anatomy import Reorientation
from dist_ssl.data.decoding.images import OtherFormat
from dist_ssl.errors import UserError
from tests.rigs import catalogue, scenes
from tests.rigs.scenes import as_viewed, noise, write_dicom, write_series, write_volume

VOXELS = noise((10, 12, 7), "i2", high=900)
SLICES = np.ascontiguousarray(as_viewed(VOXELS))
# Where `write_series` puts those voxels.
AFFINE = np.array([[0.5, 0, 0, 15.5], [0, 2, 0, 8], [0, 0, 3, 0], [0, 0, 0, 1]])


def stacked(source, **data):
    return np.stack(scenes.values(source, **data))


@settings(max_examples=48, derandomize=True, deadline=None)
@given(st.permutations(range(3)), st.tuples(*[st.sampled_from([1, -1])] * 3))
def test_any_way_of_storing_a_volume_turns_upright_and_back(axes, steps):
    image = nibabel.Nifti1Image(VOXELS, AFFINE).as_reoriented(np.c_[axes, steps])
    stored = np.asarray(image.dataobj)
    turn = Reorientation.of(image.affine, axes[2])
    assert (turn.upright(stored) == SLICES).all() and (turn.stored(SLICES) == stored).all()
    first_pixel = turn.upright_affine(image.affine, stored.shape)[:, 3]
    assert first_pixel == pytest.approx(AFFINE @ [9, 11, 0, 1])


def test_nifti_files_as_programs_save_them(tmp_path):
    image = nibabel.Nifti1Image(VOXELS, np.eye(4))
    nibabel.save(image.as_reoriented(axcodes2ornt("PIL")), tmp_path / "turned.nii")
    nibabel.save(nibabel.Nifti2Image(VOXELS.astype(">f8"), np.eye(4)), tmp_path / "two.nii.gz")
    for name in ("turned.nii", "two.nii.gz"):
        assert (stacked(tmp_path / name)[..., 0] == SLICES).all()
    image.header.set_slope_inter(0.5, -3)
    nibabel.save(image, tmp_path / "scaled.nii.gz")
    assert (stacked(tmp_path / "scaled.nii.gz")[..., 0] == SLICES * 0.5 - 3).all()
    contrasts = write_volume(tmp_path / "contrasts.nii", np.stack([VOXELS, -VOXELS], 3))
    assert (stacked(contrasts) == np.stack([SLICES, -SLICES], 3)).all()
    times = write_volume(tmp_path / "times.nii.gz", VOXELS[..., None] + np.arange(20, dtype="i2"))
    assert (stacked(times)[-7:, ..., 0] == SLICES + 19).all()
    thick = write_volume(tmp_path / "sagittal.nii", VOXELS, np.diag([5, 1, 1, 1]))
    assert (stacked(thick)[3, ..., 0] == VOXELS[3, ::-1, ::-1].T).all()
    tiles = scenes.pieces(tmp_path / "turned.nii", tile=10)
    assert [piece.key(piece.place) for piece in tiles[:3]] == [
        "turned_slice0_x0_y0",
        "turned_slice0_x0_y2",
        "turned_slice1_x0_y0",
    ]


def test_a_damaged_volume_is_bad_and_a_damaged_copy_is_made_again(tmp_path):
    content = write_volume(tmp_path / "set/good.nii.gz", VOXELS).read_bytes()
    (tmp_path / "set/cut.nii.gz").write_bytes(content[:-200])
    (tmp_path / "set/none.nii").write_bytes(b"no volume")
    data = {"cache_dir": str(tmp_path / "cache")}
    found = scenes.as_read(catalogue.dataset(tmp_path / "set"), **data)
    assert {path for path, _ in found} == {"good.nii.gz"} and len(found) == 7
    for copy in (tmp_path / "cache").glob("*.shard"):
        with copy.open("r+b") as file:
            file.write(bytes(50))
    np.testing.assert_equal(scenes.as_read(catalogue.dataset(tmp_path / "set"), **data), found)


def test_a_series_is_in_its_true_order_and_upright(tmp_path):
    write_series(tmp_path / "set", SLICES, ending="")
    write_series(
        tmp_path / "set/prone", SLICES[:, ::-1, ::-1].copy(), "1.2.4", axes=(-1, 0, 0, 0, -1, 0)
    )
    write_dicom(tmp_path / "set/scout.dcm", SLICES[0, :4].copy())
    *slices, scout = scenes.values(tmp_path / "set")
    assert (np.stack(slices)[..., 0] == np.concatenate([SLICES, SLICES])).all() and len(scout) == 4
    places = [piece.place for piece in scenes.pieces(tmp_path / "set")]
    assert [place.slice for place in places] == [*range(7), *range(7), None]
    assert places[0].group == places[6].group == places[-1].group != places[7].group


def test_frames_follow_their_own_positions_and_rescales(tmp_path):
    order, groups = [3, 0, 6, 1, 5, 2, 4], []
    for number in order:
        group, position, rescale = Dataset(), Dataset(), Dataset()
        position.ImagePositionPatient, rescale.RescaleSlope = [0, 0, number], number + 1
        group.PlanePositionSequence, group.PixelValueTransformationSequence = [position], [rescale]
        groups.append(group)
    path = write_dicom(tmp_path / "a.dcm", SLICES[order], PerFrameFunctionalGroupsSequence=groups)
    assert (stacked(path)[..., 0] == SLICES * np.arange(1, 8)[:, None, None]).all()
    assert (stacked(write_dicom(tmp_path / "cine.dcm", SLICES))[..., 0] == SLICES).all()


def test_stacks(tmp_path):
    planes, grey = noise((2, 18, 3, 20, 24), "u2"), {"photometric": "minisblack"}
    slices = planes.transpose(0, 1, 3, 4, 2).reshape(36, 20, 24, 3)
    tifffile.imwrite(tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "TZCYX"})
    tifffile.imwrite(
        tmp_path / "b.tif", planes, imagej=True, truncate=True, metadata={"axes": "TZCYX"}
    )
    other_order = {"metadata": {"axes": "CZTYX"}, "compression": "zlib", "tile": (16, 16)}
    tifffile.imwrite(tmp_path / "c.ome.tif", planes.transpose(2, 1, 0, 3, 4), **other_order, **grey)
    tifffile.imwrite(tmp_path / "d.tif", slices, photometric="rgb")
    for path in tmp_path.iterdir():
        assert (stacked(path) == slices).all(), path
    tifffile.imwrite(tmp_path / "e.tif", slices[..., 0], metadata=None, **grey)
    assert (stacked(tmp_path / "e.tif") == slices[..., :1]).all()
    as_colours = {"photometric": "rgb", "planarconfig": "separate", "metadata": {"axes": "ZYX"}}
    tifffile.imwrite(tmp_path / "f.tif", slices[:3, ..., 0], **as_colours)
    assert (stacked(tmp_path / "f.tif") == slices[:3, ..., :1]).all()
    opened = catalogue.dataset(tmp_path / "a.tif", pairs=True)
    partners = [
        [other.slice for other in others] for _, others in opened.samples(np.array([0, 5, 17, 18]))
    ]
    assert partners == [[1], [4, 6], [16], [19]]


def test_each_volume_is_scaled_by_its_own_values(tmp_path):
    fading = (VOXELS * np.linspace(0.1, 1, 7)).astype("i2")
    write_volume(tmp_path / "set/dim.nii.gz", fading)
    write_volume(tmp_path / "set/bright.nii.gz", fading * np.float32(400))
    write_series(tmp_path / "set/series", np.ascontiguousarray(as_viewed(fading) * np.int16(8)))
    found = scenes.as_read(catalogue.dataset(tmp_path / "set"))
    bright, dim, series = np.reshape([view for view, _ in found.values()], (3, 7, -1))
    np.testing.assert_allclose(bright, dim, atol=1e-5)
    np.testing.assert_allclose(series, dim, atol=1e-5)
    assert dim[0].max() < 0.11 and dim[-1].max() > 0.9
    pack(tmp_path / "set", tmp_path / "shards", 9, None)
    np.testing.assert_equal(scenes.as_read(catalogue.dataset(tmp_path / "shards")), found)
    # A model of version 0.3.0 knows only slices that fill their range.
    former = scenes.as_read(catalogue.dataset(tmp_path / "set/series"), rules=3)
    assert all(view.max() > 0.9 for view, _ in former.values())


def test_masks_are_cut_with_their_volumes_however_they_are_stored(tmp_path):
    mask = nibabel.Nifti1Image((VOXELS % 3).astype("f4"), AFFINE)
    write_volume(tmp_path / "images/a.nii.gz", VOXELS, AFFINE)
    write_series(tmp_path / "images/b", SLICES)
    (tmp_path / "labels").mkdir()
    nibabel.save(mask, tmp_path / "labels/b.nii")
    nibabel.save(mask.as_reoriented(axcodes2ornt("SLP")), tmp_path / "labels/a.nii.gz")
    reader = scenes.reader()
    pieces = scenes.pieces(tmp_path, tile=8)
    assert len(pieces) == 2 * 7 * 4
    for piece in pieces:
        assert (reader.mask(piece).codes == reader.photo(piece).values()[..., 0] % 3).all()
    write_volume(tmp_path / "labels/b.nii", VOXELS, np.diag([-1, 1, 1, 1]) @ AFFINE)
    with pytest.raises(OtherFormat, match="different places in the patient"):
        reader.mask(scenes.pieces(tmp_path)[-1])


def test_a_series_stays_on_one_side_even_across_classes(tmp_path):
    for number in range(10):
        for view in ("front", "side"):
            picture = noise((8, 8), "u2", seed=number + 99 * len(view))
            write_dicom(tmp_path / f"{view}/{number}.dcm", picture, f"1.{number}", Modality="DX")
    opened = catalogue.dataset(tmp_path, groups=False)
    front, side = scenes.held_out(opened).reshape(2, 10)
    assert front.sum() == 2 and (front == side).all()
    assert len(catalogue.dataset(tmp_path, pairs=True)) == 2


def test_earlier_releases_keep_their_samples(tmp_path):
    write_series(tmp_path, SLICES)
    tifffile.imwrite(tmp_path / "stack.tif", SLICES, metadata={"axes": "ZYX"})
    write_volume(tmp_path / "volume.nii", VOXELS)
    begun = catalogue.dataset(tmp_path)
    begun.shards[0].selection = Selection(rules=3)
    resumed = catalogue.dataset(tmp_path, resuming=begun)
    paths = [sample.path for sample in resumed.samples(np.arange(len(resumed)))]
    assert len(begun) == 21 and paths == sorted(set(os.listdir(tmp_path)) - {"volume.nii"})
    with pytest.raises(UserError, match="no pyramid"):
        catalogue.dataset(tmp_path, tile=4, tile_level=1)
