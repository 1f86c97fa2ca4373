"""The order and the place of DICOM slices: the files of a series, or the frames of one file."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

import numpy as np

from dist_ssl.data.decoding import dicom
from dist_ssl.data.decoding.anatomy import Reorientation
from dist_ssl.data.decoding.limits import BadImage, check_size
from dist_ssl.data.decoding.stored import Decoded, upright, upright_size
from dist_ssl.files import digest_of

# DICOM counts towards the patient's left and back, and NIfTI towards the right and the front.
_TO_NIFTI = np.array([-1, -1, 1])
_AXIAL = (1, 0, 0, 0, 1, 0)
_BYTES_OF_THE_FILE_HEADER, _MOST_FRAMES = 2048, 10**6
# Slices count as evenly spaced if none is further than this share of a step from its place.
_UNEVEN, _MOST_STEPS_TO_A_SLICE = 0.1, 16

Vector = tuple[float, ...]


class Header(NamedTuple):
    """What we keep of a file's header. `series` is a digest, so nothing names a patient."""

    size: tuple[int, int]
    series: str | None
    # Whether it is a slice of a body, and not a picture such as an X-ray.
    is_slice: bool
    # The directions along a row and down a column, and the millimetres between rows and columns.
    axes: Vector
    spacing: Vector
    # For each frame: its first pixel's place.
    positions: list[Vector | None]
    number: float


class Stack(NamedTuple):
    """Slices put together as a volume."""

    # The slices' numbers, in anatomical order. A repeated scan has the `depth` slices of one time
    # or echo, and then those of the next.
    order: list[int]
    depth: int
    # TIFF's number for the turn that makes a slice upright, and its size then.
    orientation: int
    size: tuple[int, int]
    affine: np.ndarray
    # Each slice's place in steps of `affine`, if they are not evenly spaced.
    steps: list[float] | None


def read_header(stream: IO[bytes], size: int) -> Header:
    with dicom.without_header_text():
        is_deflated = dicom.DEFLATED in stream.read(_BYTES_OF_THE_FILE_HEADER)
        stream.seek(0)
        if is_deflated:
            check_size(size)
            dicom.check_inflated_size(content := stream.read())
            stream = io.BytesIO(content)
        return _header_of(dicom.with_pydicom(stream, stop_before_pixels=True))


def read_frames(content: bytes) -> Iterator[Decoded]:
    """Upright, and in their true order."""
    file = dicom.read_file(content)
    with dicom.without_header_text():
        stack = arrange([_header_of(file)])
    for frame in stack.order:
        image = dicom.Dicom(file, frame=frame)
        yield Decoded(upright(image.values(), stack.orientation), image.stored)


def arrange(headers: Sequence[Header]) -> Stack:
    """Stack files of one size and direction: by position, or else by instance number."""
    first = headers[0]
    along, down = np.reshape(first.axes, (2, 3)) * _TO_NIFTI
    affine = np.eye(4)
    affine[:3, :3] = np.c_[np.cross(along, down), down * first.spacing[0], along * first.spacing[1]]
    turn = Reorientation.of(affine, 0)
    affine[:3, 0] *= turn.steps[0]
    numbers = [header.number for header in headers for _ in header.positions]
    order = sorted(range(len(numbers)), key=numbers.__getitem__)
    positions = [position for header in headers for position in header.positions]
    depth, steps = len(order), None
    if None not in positions:
        places = np.array(positions) * _TO_NIFTI
        heights = (places @ affine[:3, 0]).round(2)
        order, depth = _by_height(order, heights.tolist())
        affine[:3, 3] = places[order[0]]
        if np.ptp(heights) > 0:
            count, steps = _in_steps(heights[order[:depth]])
            affine[:3, 0] = (places[order[depth - 1]] - places[order[0]]) / count
    width, height = first.size
    affine = turn._replace(steps=(1, *turn.steps[1:])).upright_affine(affine, (1, height, width))
    size = upright_size(first.size, turn.orientation)
    return Stack(order, depth, turn.orientation, size, affine, steps)


def _by_height(order: list[int], heights: list[float]) -> tuple[list[int], int]:
    """`Stack.order` and `Stack.depth`."""
    seen: Counter[float] = Counter()
    times = {}
    for place in order:
        times[place] = seen[heights[place]]
        seen[heights[place]] += 1
    is_regular = len(seen) > 1 and len(set(seen.values())) == 1
    if is_regular:
        return sorted(order, key=lambda place: (times[place], heights[place])), len(seen)
    return sorted(order, key=heights.__getitem__), len(order)


def _in_steps(heights: np.ndarray) -> tuple[int, list[float] | None]:
    """How many even steps lead from the first of these to the last, and `Stack.steps`."""
    shares = (heights - heights[0]) / np.ptp(heights)
    count = len(heights) - 1
    if np.abs(shares * count - np.arange(count + 1)).max() <= _UNEVEN:
        return count, None
    count = min(round(1 / np.median(np.diff(np.unique(shares)))), _MOST_STEPS_TO_A_SLICE * count)
    return count, (shares * count).tolist()


def _header_of(file: Any) -> Header:
    frames = dicom.count_frames(file)
    if not 0 < frames <= _MOST_FRAMES:
        raise BadImage("its DICOM header is damaged")

    def numbers(frame: int, sequence: str, name: str, count: int) -> Vector | None:
        with suppress(TypeError, ValueError):  # Viewers pass over a field that is broken.
            found = np.array(dicom.of_frame(file, frame, sequence).get(name), float).ravel()
            if len(found) == count and np.isfinite(found).all():
                return tuple(found.tolist())
        return None

    axes = numbers(0, "PlaneOrientationSequence", "ImageOrientationPatient", 6)
    if axes and np.linalg.norm(np.cross(axes[:3], axes[3:])) < 0.5:
        axes = None
    spacing = numbers(0, "PixelMeasuresSequence", "PixelSpacing", 2)
    positions = [
        numbers(frame, "PlanePositionSequence", "ImagePositionPatient", 3)
        for frame in range(frames)
    ]
    # A dose gives one position, and each frame's distance from it.
    if (offsets := numbers(0, "", "GridFrameOffsetVector", frames)) and axes and positions[0]:
        moves = np.outer(np.subtract(offsets, offsets[0]), np.cross(axes[:3], axes[3:]))
        positions = list(map(tuple, (positions[0] + moves).tolist()))
    series = file.get("SeriesInstanceUID")
    return Header(
        size=(int(file.Columns), int(file.Rows)),
        series=digest_of(str(series)) if series else None,
        is_slice=positions[0] is not None or file.get("Modality") in dicom.MEASURING,
        axes=axes or _AXIAL,
        spacing=spacing if spacing and min(spacing) > 0 else (1, 1),
        positions=positions,
        number=(numbers(0, "", "InstanceNumber", 1) or (0,))[0],
    )
