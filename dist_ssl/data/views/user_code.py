"""Runs a user's transform or data set, with the usual random generators seeded for each call."""

import pkgutil
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np

from dist_ssl.errors import UserError
from dist_ssl.plugins import searching_working_folder

Transform = Callable[[np.ndarray], np.ndarray]


def resolve_transform(setting: str | Transform | None) -> Transform | None:
    """`views.transform` to a function. `module:function` is imported."""
    if not isinstance(setting, str):
        return setting
    if "<" in setting:
        raise UserError(
            f"views.transform was given from Python, as {setting}, and cannot be imported. "
            "Pass it to dist_ssl.train again."
        )
    try:
        with searching_working_folder():
            found = pkgutil.resolve_name(setting)
    except Exception as error:
        raise UserError(
            f"views.transform: cannot load {setting} ({error!r}). "
            "The module must be installed, on PYTHONPATH or in the working folder."
        ) from None
    if isinstance(found, type) or not callable(found):
        raise UserError(
            f"views.transform: {setting} must be a function, or an object that can be called, "
            "from an (H, W, C) array to the like."
        )
    return found


@cache
def _torch_generator() -> Any:
    # Even if the user's code has not imported it yet: it may do so in its first call.
    import torch

    return torch.default_generator


@contextmanager
def kept_generators() -> Iterator[None]:
    """Put the generators back afterwards. They are the process's, so meanwhile no other thread
    may draw from them.
    """
    states = random.getstate(), np.random.get_state(legacy=False), _torch_generator().get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        _torch_generator().set_state(states[2])


def call_seeded(name: str, function: Callable[[Any], Any], argument: Any, seed: int) -> Any:
    """`seed` has 64 bits. An exception becomes a UserError with the user's traceback."""
    random.seed(seed)
    # torch takes the low half. From the same seed, the two would draw alike.
    np.random.seed(seed >> 32)
    _torch_generator().manual_seed(seed)
    try:
        return function(argument)
    except MemoryError:
        raise
    except (Exception, SystemExit) as error:
        theirs = error.__traceback__ and error.__traceback__.tb_next
        lines = traceback.format_exception(type(error), error, theirs)
        raise UserError(f"{name} raised an exception:\n{''.join(lines).rstrip()}") from None


def apply_transform(transform: Transform, view: np.ndarray, seed: int) -> np.ndarray:
    """The transform gets an array of its own, which it may change."""
    result = call_seeded("views.transform", transform, view.copy(), seed)
    if not isinstance(result, np.ndarray):
        got = f"a {type(result).__name__}"
    elif result.shape != view.shape or result.dtype != view.dtype:
        got = f"a {result.dtype} array of shape {result.shape}"
    else:
        # It may hand out the same buffer for the next view.
        return result.copy()
    raise UserError(
        f"views.transform returned {got}. It must return a numpy array like the one that it "
        f"gets: {view.dtype}, of shape {view.shape}."
    )
