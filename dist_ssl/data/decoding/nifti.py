"""NIfTI volumes through nibabel, as upright slices."""

import gzip
import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from dist_ssl.data.decoding.anatomy import Reorientation, axis_of_slices, directions_of
from dist_ssl.data.decoding.limits import (
    MOST_DECODED_BYTES,
    BadImage,
    check_values,
    faults_as_bad_image,
    without_log,
)
from dist_ssl.data.decoding.stored import Decoded, as_native, of_numbers

ENDINGS = (".nii", ".nii.gz")
_GZIP = b"\x1f\x8b"
# A file begins with the length of its header, in either byte order.
_START_OF_VERSION_2 = ((540).to_bytes(4, "little"), (540).to_bytes(4, "big"))
# A longer fourth axis is time, and a shorter one holds contrasts or components.
_MOST_CHANNELS = 16


class Nifti:
    """A volume's header. `direction` is the patient's axis to slice along, if not the usual."""

    def __init__(self, file: IO[bytes], direction: int | None = None) -> None:
        import nibabel  # Late, so that workers on photos start without it.

        with without_log("nibabel.global"), faults_as_bad_image("its NIfTI header is damaged"):
            file.seek(0)
            is_packed = file.read(2) == _GZIP
            file.seek(0)
            stream: Any = gzip.GzipFile(fileobj=file) if is_packed else file
            length = stream.read(4)
            kind = nibabel.Nifti2Image if length in _START_OF_VERSION_2 else nibabel.Nifti1Image
            self._image = image = kind.from_file_map(
                {"image": nibabel.FileHolder(fileobj=stream)}, mmap=False
            )
            shape = (*image.shape, 1, 1, 1)
            affine = image.affine if np.isfinite(image.affine).all() else np.eye(4)
            is_timed = shape[3] > _MOST_CHANNELS
            self._times = shape[3] if is_timed else 1
            self._shape = (*shape[:3], math.prod(shape[4 if is_timed else 3 :]))
            across = axis_of_slices(affine, shape)
            if direction is not None:
                across = directions_of(affine).index(direction)
            self._turn = Reorientation.of(affine, across)
        self.depth, height, width = (shape[axis] for axis in self._turn.axes)
        self.size, self.slices = (width, height), self.depth * self._times
        self.affine = self._turn.upright_affine(affine, shape)
        dtype = image.get_data_dtype()
        check_values(self.size, self._shape[3], dtype[0] if dtype.names else dtype)
        if not self.slices:
            raise BadImage("it has no pixels")
        if math.prod(self._shape) * dtype.itemsize > MOST_DECODED_BYTES:
            raise BadImage("it is over 2 GB when decoded, which is the limit for a volume")

    def read_slices(self) -> Iterator[Decoded]:
        """All slices in the scanner's units: those of the first time, then of the next."""
        from nibabel.volumeutils import array_from_file

        proxy = self._image.dataobj
        volume_bytes = math.prod(self._shape) * proxy.dtype.itemsize
        if self._times > 1 and self._shape[3] > 1:
            raise BadImage("it has both times and components. Save one component to a file")
        for time in range(self._times):
            with faults_as_bad_image("it is truncated or damaged"):
                start = proxy.offset + time * volume_bytes
                raw = array_from_file(self._shape, proxy.dtype, proxy.file_like, start, mmap=False)
            for plane in self._turn.upright(raw):
                values = _in_units(np.ascontiguousarray(plane), proxy.slope, proxy.inter)
                stored = of_numbers(values.shape[2], values.dtype)
                yield Decoded(values, stored._replace(is_scan=not stored.is_photo))

    def file_of(self, labels: np.ndarray) -> bytes:
        """A `.nii.gz` file on this volume's grid, from upright `(slices, H, W)` values."""
        volumes = np.stack(np.split(labels, self._times), axis=3)
        voxels = self._turn.stored(volumes if self._times > 1 else volumes[..., 0])
        if len(self._image.shape) == 2:
            voxels = voxels[..., 0]
        # Only the place is copied, since the rest of a header may name a patient.
        source = self._image.header
        image = type(self._image)(voxels, self._image.affine, dtype=voxels.dtype)
        image.set_qform(*source.get_qform(coded=True))
        image.set_sform(*source.get_sform(coded=True))
        image.header["pixdim"][: voxels.ndim + 1] = source["pixdim"][: voxels.ndim + 1]
        image.header["xyzt_units"] = source["xyzt_units"]
        return _packed(image)


def file_of(labels: np.ndarray, affine: np.ndarray) -> bytes:
    """A `.nii.gz` file, from upright `(slices, H, W)` or `(slices, H, W, times)` values."""
    import nibabel

    voxels = labels.swapaxes(0, 2)
    return _packed(nibabel.Nifti1Image(voxels, affine[:, [2, 1, 0, 3]], dtype=voxels.dtype))


def _packed(image: Any) -> bytes:
    return gzip.compress(image.to_bytes(), compresslevel=1, mtime=0)


def _in_units(plane: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if plane.dtype.names:  # Red, green and blue.
        return plane.view(np.uint8)[..., :3]
    if (slope, intercept) != (1, 0) or plane.dtype.itemsize == 8:
        return (plane * np.float64(slope) + intercept).astype(np.float32)
    return as_native(plane)
