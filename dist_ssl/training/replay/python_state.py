"""What a network keeps in Python, outside its tensors. A replay would never move it on."""

import inspect
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import numpy as np
from torch import Tensor, nn

_LIBRARIES = {"dist_ssl", "torch", "torchvision", "timm", "transformers", "numpy"}
_LIBRARIES |= sys.stdlib_module_names
_MOST_ITEMS, _MOST_DEPTH = 1000, 4
# What every module has, but for its tensors.
_BOOKKEEPING = vars(nn.Module()).keys() - {"_parameters", "_buffers"}


class _Same:
    """Equal only for one and the same object, which it keeps alive."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


def attributes(network: nn.Module) -> dict[str, Any]:
    """Of all its layers, by name, in a form that can be compared later."""
    return {
        f"{type(layer).__name__}.{key} in {name}" if name else f"{type(layer).__name__}.{key}": (
            _snapshot(value)
        )
        for name, layer in network.named_modules()
        for key, value in _own_attributes(layer)
    }


def python_state(network: nn.Module) -> dict[str, Any]:
    """Also the class attributes, globals and closures that a user's code in it names."""
    state = attributes(network)
    classes = {kind for layer in network.modules() for kind in type(layer).__mro__}
    seen: set[FunctionType] = set()
    for kind in filter(_is_users, classes):
        for key, value in vars(kind).items():
            state |= _reachable(f"{kind.__name__}.{key}", value, seen)
    if seen:
        state["the generator of the module random"] = random.getstate()
        state["the generator of numpy"] = pickle.dumps(np.random.get_state())
    return state


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    absent = object()
    changed = (key for key in before | after if before.get(key, absent) != after.get(key, absent))
    return next(changed, None)


def _own_attributes(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    for key, value in vars(layer).items():
        if key in ("_parameters", "_buffers"):
            yield from value.items()
        elif key not in _BOOKKEEPING:
            yield key, value


def _is_users(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] not in _LIBRARIES


def _reachable(name: str, value: Any, seen: set[FunctionType]) -> dict[str, Any]:
    value = getattr(value, "__func__", value)
    if not isinstance(value, FunctionType):
        return {} if "__" in name else {name: _snapshot(value)}
    state: dict[str, Any] = {}
    if _is_users(value := inspect.unwrap(value)) and value not in seen:
        seen.add(value)
        names = {*_names_in(value.__code__)} & value.__globals__.keys()
        outer = {key: value.__globals__[key] for key in names}
        for key, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                outer[key] = cell.cell_contents
        for key, item in outer.items():
            state |= _reachable(f"{key} of {value.__name__}", item, seen)
    return state


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _snapshot(value: Any, depth: int = 0) -> Any:
    if value is None or isinstance(value, bool | int | float | str | bytes):
        return repr(value)
    is_ours = type(value).__module__.startswith("dist_ssl.")
    is_opaque = is_ours or isinstance(value, Tensor | nn.Module | partial | type)
    if is_opaque or inspect.ismodule(value) or inspect.isroutine(value) or depth > _MOST_DEPTH:
        return _Same(value)
    if isinstance(value, np.ndarray):
        return value.shape, value.flat[:_MOST_ITEMS].tobytes()
    if isinstance(value, Mapping | list | tuple | set | deque):
        items = islice(value.items() if isinstance(value, Mapping) else value, _MOST_ITEMS)
        return len(value), [_snapshot(item, depth + 1) for item in items]
    if isinstance(value, GeneratorType):
        return _snapshot(inspect.getgeneratorlocals(value), depth + 1)
    if hasattr(value, "__dict__") and not isinstance(value, random.Random):
        return _snapshot(vars(value), depth + 1)
    with suppress(Exception):  # Counters, iterators and generators show their place this way.
        return pickle.dumps(value)
    return _Same(value)
