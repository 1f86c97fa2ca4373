"""Settings as nested dicts, before they are validated."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dist_ssl.config import text
from dist_ssl.config.schema import SECTIONS
from dist_ssl.errors import UserError

Tree = dict[str, Any]
# `key=value` texts from a command line, or dotted keys with Python values.
Overrides = Sequence[str] | Mapping[str, Any]


def merge(*layers: Tree) -> Tree:
    """Later layers win. An empty section changes nothing, and empty `args` clear those before."""
    merged: Tree = {}
    for layer in layers:
        empty = [name for name in SECTIONS if layer.get(name) is None]
        merged = _merge(merged, {key: value for key, value in layer.items() if key not in empty})
    return merged


def _merge(under: Tree, over: Tree) -> Tree:
    merged = dict(under)
    for key, value in over.items():
        both_nest = isinstance(value, dict) and isinstance(under.get(key), dict)
        clears = key == "args" and not value
        merged[key] = _merge(under[key], value) if both_nest and not clears else value
    return merged


def dotted(tree: Tree) -> dict[str, Any]:
    """Each section's settings under keys such as `optim.lr`. Their values stay whole."""
    flat = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat.update({f"{name}.{key}": item for key, item in value.items()})
        else:
            flat[name] = value
    return flat


def of_overrides(overrides: Overrides) -> list[Tree]:
    """One layer for each."""
    if isinstance(overrides, Mapping):
        return [_nest(str(key), from_python(value)) for key, value in overrides.items()]
    return [_nest(*pair) for pair in _read(overrides)]


def given_keys(overrides: Overrides) -> list[str]:
    """Dotted, however the overrides nest them."""
    return list(dotted(merge(*of_overrides(overrides))))


def followed_by(overrides: Overrides, more: Mapping[str, Any]) -> dict[str, Any]:
    """Both as one, in their order. Of two values for one key, the later stays."""
    pairs = overrides.items() if isinstance(overrides, Mapping) else _read(overrides)
    joined: dict[str, Any] = {}
    for key, value in (*pairs, *more.items()):
        joined.pop(key, None)
        joined[key] = value
    return joined


def _read(overrides: Sequence[str]) -> list[tuple[str, Any]]:
    if isinstance(overrides, str) or not all(isinstance(item, str) for item in overrides):
        raise UserError('Overrides are a dict of dotted keys, such as {"optim.lr": 1e-3}.')
    return list(map(text.read_override, overrides))


def _nest(key: str, value: Any) -> Tree:
    for part in reversed(key.split(".")):
        value = {part: value}
    return value


def from_python(value: Any) -> Any:
    """In the types that a saved config gives back, so that a resume sees the same values."""
    if isinstance(value, Mapping):
        return {str(key): from_python(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return list(map(from_python, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    # numpy's and torch's numbers and arrays.
    return value.tolist() if hasattr(value, "tolist") and not callable(value) else value
