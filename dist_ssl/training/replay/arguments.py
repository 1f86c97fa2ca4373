"""An operation's arguments and results: values in lists, tuples and dicts.

torch's pytrees do the same, and make an audited step half again as slow.
"""

from collections.abc import Callable
from typing import Any


def leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list | tuple):
        return [value]
    return [leaf for item in value for leaf in leaves(item)]


def replaced(kind: type, replace: Callable[[Any], Any], value: Any) -> Any:
    """A copy of `value`, with `replace(leaf)` for each leaf of that kind."""
    if isinstance(value, kind):
        return replace(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(kind, replace, item) for item in value])
    if type(value) is dict:
        return {key: replaced(kind, replace, item) for key, item in value.items()}
    return value
