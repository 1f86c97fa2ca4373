"""Turns a scan's voxels upright, as a radiologist views them, and back.

An affine is `(4, 4)`, and takes a voxel's indices to millimetres towards the patient's right, front
and head, as in NIfTI. Upright axes are slice, row and column.
"""

from itertools import permutations, product
from typing import NamedTuple, Self

import numpy as np

from dist_ssl.data.decoding.stored import UPRIGHT

_RIGHT, _FRONT, _HEAD = range(3)
# For each direction of slicing: the directions that are up and left in an upright slice.
_IN_PLANE = {_HEAD: (_FRONT, _RIGHT), _FRONT: (_HEAD, _RIGHT), _RIGHT: (_HEAD, _FRONT)}
# If one axis has this many times the spacing of the others, the scan was sliced across it.
_THICK = 1.5
# The upright affine of slices that have no place in a patient.
OF_A_STACK = np.array([[0.0, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


class Reorientation(NamedTuple):
    """For each upright axis: the stored axis that it is, and a step of -1 if it is flipped."""

    axes: tuple[int, ...]
    steps: tuple[int, ...]

    @classmethod
    def of(cls, affine: np.ndarray, across: int) -> Self:
        """For slices that follow each other along the stored axis `across`."""
        directions = directions_of(affine)
        wanted = (directions[across], *_IN_PLANE[directions[across]])
        axes = tuple(map(directions.index, wanted))
        signs = [1 if affine[directions[axis], axis] >= 0 else -1 for axis in axes]
        return cls(axes, (signs[0], -signs[1], -signs[2]))

    @property
    def orientation(self) -> int:
        """TIFF's orientation tag for the turn within a slice, if slices are the first axis."""
        turn = (self.axes[1] > self.axes[2], *self.steps[1:])
        return next((number for number, known in UPRIGHT.items() if known[1:] == turn), 1)

    def upright(self, voxels: np.ndarray) -> np.ndarray:
        """Any axes after the first three stay."""
        return np.moveaxis(voxels, self.axes, (0, 1, 2))[self._flips]

    def stored(self, voxels: np.ndarray) -> np.ndarray:
        return np.moveaxis(voxels[self._flips], (0, 1, 2), self.axes)

    def upright_affine(self, affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        to_stored = np.diag([0.0, 0, 0, 1])
        for place, (axis, step) in enumerate(zip(self.axes, self.steps, strict=True)):
            to_stored[axis, place] = step
            to_stored[axis, 3] = shape[axis] - 1 if step < 0 else 0
        return affine @ to_stored

    @property
    def _flips(self) -> tuple[slice, ...]:
        return tuple(slice(None, None, step) for step in self.steps)


def directions_of(affine: np.ndarray) -> tuple[int, ...]:
    """For each of the voxels' axes, the patient's direction that is nearest to it."""
    cosines = np.abs(affine[:3, :3]) / spacing_of(affine)
    return max(permutations(range(3)), key=lambda order: cosines[order, (0, 1, 2)].sum())


def have_one_place(
    first: np.ndarray,
    first_sides: tuple[int, ...],
    second: np.ndarray,
    second_sides: tuple[int, ...],
    *,
    from_centres: bool = False,
) -> bool:
    """Whether the corners of two grids meet, to within a pixel. It holds for a map's affines too.

    `from_centres` is for affines that count from the centre of their first pixel.
    """
    corners = np.array(list(product((0, 1), repeat=len(first_sides))))
    start = -0.5 if from_centres else 0
    places = [
        np.c_[corners * sides + start, np.ones(len(corners))] @ affine.T
        for affine, sides in ((first, first_sides), (second, second_sides))
    ]
    # In the pixels of whichever grid is coarser.
    return any(
        np.abs((places[0] - places[1]) @ np.linalg.pinv(affine).T).max() < 1
        for affine in (first, second)
    )


def spacing_of(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0).clip(min=1e-9)


def axis_of_slices(affine: np.ndarray, shape: tuple[int, ...]) -> int:
    """The axis of a single slice or of thick ones. Otherwise the one from feet to head."""
    if shape[:3].count(1) == 1:
        return shape.index(1)
    _, middle, widest = np.sort(spacing := spacing_of(affine))
    return int(spacing.argmax()) if widest > _THICK * middle else directions_of(affine).index(_HEAD)
