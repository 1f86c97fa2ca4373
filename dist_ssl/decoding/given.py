"""Images as a user's program hands them over: Pillow images, arrays, paths or encoded bytes."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dist_ssl.decoding.images import Box, Photo, check_size
from dist_ssl.errors import UserError

Given = Image.Image | np.ndarray | str | os.PathLike[str] | bytes


class Decoded:
    """An `(H, W, 1 or 3)` uint8 array that stands where a Photo does."""

    def __init__(self, array: np.ndarray) -> None:
        self._array = array
        self.size = (array.shape[1], array.shape[0])

    def array(self, reduction: float = 1.0, needed: Box | None = None) -> np.ndarray:
        return self._array if self._array.shape[2] == 3 else self._array.repeat(3, axis=2)


def open_given(image: Any, name: str) -> Photo | Decoded:
    """Raises UserError, with `name`, for what is no kind of image, and else as Photo does."""
    if isinstance(image, np.ndarray):
        return Decoded(_checked(image, name))
    if isinstance(image, Image.Image):
        return Photo(image)
    if isinstance(image, bytes | bytearray | memoryview):
        return Photo(bytes(image))
    if isinstance(image, str | os.PathLike):
        return Photo(_read(Path(image), name))
    is_tensor = type(image).__module__.startswith("torch")
    raise UserError(
        f"{name} is a {type(image).__name__}. An image is a Pillow image, an (H, W, C) uint8 "
        "array, a path or encoded bytes."
        + is_tensor
        * " Leave out ToTensor and Normalize, or give tensor.permute(1, 2, 0).numpy()."
    )


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype != np.uint8:
        raise UserError(
            f"{name} is an array of {array.dtype}, and only uint8 is taken. Scale its values to "
            "0 to 255, by one rule for all images, and convert it with astype(np.uint8)."
        )
    if not (array.size and array.ndim in (2, 3) and array.shape[2:] in ((), (1,), (3,))):
        raise UserError(
            f"{name} is an array of shape {array.shape}. It must be (H, W), (H, W, 1) or "
            "(H, W, 3), with the channels last. Give one with transparency as a Pillow image."
        )
    return np.asarray(array if array.ndim == 3 else array[:, :, None])


def _read(path: Path, name: str) -> bytes:
    if not os.path.isfile(path):
        raise UserError(f"{name} is the path {str(path)[:500]!r}, and no file is there.")
    try:
        check_size(path.stat().st_size)
        return path.read_bytes()
    except PermissionError as error:
        raise UserError(f"{name} is the path {path}: {error.strerror}.") from None
