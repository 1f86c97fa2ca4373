"""Images as a user's program hands them over: Pillow images, arrays, paths or encoded bytes."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dist_ssl.data.decoding.images import Photo
from dist_ssl.data.decoding.limits import BadImage, check_size, check_values
from dist_ssl.data.decoding.npy import channel_axis
from dist_ssl.errors import UserError

Given = Image.Image | np.ndarray | str | os.PathLike[str] | bytes


def open_given(image: Any, name: str, former: bool = False) -> Photo:
    """Raises UserError, with `name`, if it is no kind of image. Otherwise raises as Photo does."""
    if isinstance(image, np.ndarray):
        return Photo(_checked(image, name), former)
    if isinstance(image, Image.Image):
        return Photo(image, former)
    if isinstance(image, bytes | bytearray | memoryview):
        return Photo(bytes(image), former)
    if isinstance(image, str | os.PathLike):
        return Photo(_read(Path(image), name), former)
    message = (
        f"{name} is a {type(image).__name__}. An image is a Pillow image, an (H, W, C) "
        "array, a path or encoded bytes."
    )
    if type(image).__module__.startswith("torch"):
        message += " Leave out ToTensor and Normalize, or give tensor.permute(1, 2, 0).numpy()."
    raise UserError(message)


def _checked(array: np.ndarray, name: str) -> np.ndarray:
    has_channels_first = array.ndim == 3 and array.shape[2] > 4 and channel_axis(array.shape) == 0
    if not array.size or array.ndim not in (2, 3) or has_channels_first:
        raise UserError(
            f"{name} is an array of shape {array.shape}. It must be (H, W) or (H, W, C), with the "
            "channels last."
        )
    array = np.atleast_3d(np.asarray(array))
    try:
        check_values((1, 1), array.shape[2], array.dtype)
    except BadImage as reason:
        raise UserError(f"{name} is an array that cannot be an image: {reason}.") from None
    return array


def _read(path: Path, name: str) -> bytes:
    if not os.path.isfile(path):
        raise UserError(f"{name} is the path {str(path)[:500]!r}, and no file is there.")
    try:
        check_size(path.stat().st_size, is_own_file=True)
        return path.read_bytes()
    except PermissionError as error:
        raise UserError(f"{name} is the path {path}: {error.strerror}.") from None
